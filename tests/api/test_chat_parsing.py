"""Reasoning, content and tool calls, in every format and dialect, however the tokens are grouped into steps."""

import functools
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdspec.text.tools.registry import FORMATS
from tests.support.calls import deepseek_v3, deepseek_v31, kimi
from tests.support.dialects import CHAT, DIALECTS, RESPONSES, Reply, tool
from tests.support.scripted import MARKERS, SPECIAL_MARKERS, VOCAB, Scripted

server_for = functools.cache(Scripted)

TOOLS = [tool("f", {"x": {"type": "string"}, "n": {"type": "integer"}}), tool("g")]
ARGUMENTS = '{"x": "}\\"é\\n<", "n": 7}'
F = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
G = '{"arguments": {}, "name": "g"}'
XML_F = '<function=f>\n<parameter=x>\n}"é\n<\n</parameter>\n<parameter=n>\n7\n</parameter>\n</function>'
GLM_F = 'f\n<arg_key>x</arg_key>\n<arg_value>}"é\n<</arg_value>\n<arg_key>n</arg_key><arg_value>7</arg_value>\n'
BOTH = [["f", ARGUMENTS], ["g", "{}"]]
CALLS = [
    ("hermes", f"So:<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>"),
    ("llama3", f"So:<|python_tag|>{F.replace('arguments', 'parameters')}; {G}"),
    ("llama3", f"{F}; {G}"),
    ("mistral", f"So:[TOOL_CALLS] [{F}, {G}]"),
    ("mistral", f"So:[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{{}}"),
    ("qwen3_coder", f"So:<tool_call>\n{XML_F}\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>"),
    ("deepseekv3", f"So:{deepseek_v3(*BOTH)}"),
    ("deepseekv31", f"So:{deepseek_v31(*BOTH)}"),
    ("glm45", f"So:<tool_call>{GLM_F}</tool_call>\n<tool_call>g</tool_call>"),
    ("granite", f"So:<|tool_call|>[{F}, {G}]"),
    ("granite", f"<tool_call>[{F}, {G}]"),
    ("kimi_k2", f"So:{kimi(*BOTH)}"),
]


def parse(tool_format, text, dialect=CHAT, tools=TOOLS, **options):
    server = server_for(tool_format)
    body = dialect.body(tools=tools) | options
    full = dialect.read(server.ok(dialect.path, body, text))
    singly = [[token] for token in server.tokens(text)]
    assert dialect.assemble(server.ok(dialect.path, body | {"stream": True}, singly)) == full
    return full


def test_every_format_has_an_example():
    """Channels have tests of their own."""
    assert {name for name, _ in CALLS} == {each.name for each in FORMATS.values() if not each.channels}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(("tool_format", "calls"), CALLS)
def test_a_cut_at_any_place_changes_nothing(dialect, tool_format, calls):
    dialect = DIALECTS[dialect]
    text = f"<think>\nHé.</think>\n\n{calls}"
    expected = Reply("Hé.", "So:" if calls.startswith("So:") else "", BOTH, "tool_calls")
    assert parse(tool_format, text, dialect) == expected
    # With the markers spelt out, cuts fall inside them too.
    server = server_for(tool_format, marker_tokens=False)
    tokens = server.tokens(text)
    body = dialect.body(tools=TOOLS) | {"stream": True}
    # All dialects have one parser, so they share out the cuts.
    first_cut = 1 + list(DIALECTS.values()).index(dialect)
    for cut in range(first_cut, len(tokens), len(DIALECTS)):
        assert dialect.assemble(server.ok(dialect.path, body, [tokens[:cut], tokens[cut:]])) == expected


FRAGMENTS = [
    *(F, G, F[:20], ARGUMENTS, XML_F, XML_F[:26], "<function=g>", "</function>", "<parameter=n>", "</parameter>"),
    *(*MARKERS, *SPECIAL_MARKERS, "[TOOL_CALLS]f[ARGS]", "<tool_call><function=f>", "<s>", "ST", "OP"),
    *(GLM_F, "<tool_call>f<arg_key>", deepseek_v3(*BOTH), deepseek_v31(*BOTH), kimi(*BOTH), "functions.f:0"),
    *("<|channel|>analysis<|message|>", "<|channel|>final<|message|>", " to=functions.f<|message|>"),
    *'{}[]"\\, \né€fg',
]


@pytest.mark.parametrize("tool_format", sorted({each.name for each in FORMATS.values()}))
@settings(max_examples=30)
@given(parts=st.lists(st.sampled_from(FRAGMENTS) | st.integers(0, VOCAB - 1), min_size=1), random=st.randoms())
def test_any_stream_adds_up_to_the_full_response(tool_format, parts, random):
    server = server_for(tool_format)
    tokens = []
    for part in parts:
        tokens += [part] if isinstance(part, int) else server.tokens(part, ends=False)
    cuts = [0, *sorted(random.sample(range(1, len(tokens)), random.randrange(len(tokens)))), len(tokens)]
    steps = [tokens[start:end] for start, end in itertools.pairwise(cuts)]
    texts = set()
    for dialect in DIALECTS.values():
        body = dialect.body(tools=TOOLS) | {"stop": ["STOP", "<s>f"]}
        full = dialect.read(server.ok(dialect.path, body, [tokens]))
        assert dialect.assemble(server.ok(dialect.path, body | {"stream": True}, steps)) == full
        texts.add((full.reasoning, full.content, len(full.calls), full.finish))
    assert len(texts) == 1


@pytest.mark.parametrize(("tool_format", "calls"), CALLS)
def test_only_the_first_call_is_kept_where_they_may_not_be_parallel(tool_format, calls):
    assert parse(tool_format, calls, parallel_tool_calls=False).calls == BOTH[:1]


@pytest.mark.parametrize("tool_format", FORMATS)
def test_a_format_reads_the_calls_that_it_writes(tool_format):
    written = FORMATS[tool_format].write_call("f", json.loads(ARGUMENTS))
    assert parse(tool_format, written) == ("", "", BOTH[:1], "tool_calls")


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("hermes", "a <tool_ b <think> c"),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("hermes", "<tool_call> oops"),
        ("llama3", ' {"answer": 42} and more'),
        ("llama3", '{"cut": '),
        ("mistral", '[TOOL_CALLS] unknown[ARGS]{"q": 1}'),
        ("mistral", "[TOOL_CALLS]f is a tool"),
        ("qwen3_coder", "<tool_call>\n<function=unknown>\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call> <function=f"),
        ("deepseekv3", deepseek_v3(("unknown", "{}"))),
        ("deepseekv31", deepseek_v31(("f", "no object"))),
        ("deepseekv31", "<｜tool▁calls▁begin｜> oops"),
        ("glm45", "<tool_call>unknown\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"),
        ("glm45", "<tool_call>f is a tool"),
        ("granite", '<tool_call>[{"name": "unknown", "arguments": {}}]'),
        ("kimi_k2", kimi(("unknown", "{}"))),
        ("kimi_k2", kimi(("f", "{}")).replace("functions.f:0", "call_1")),
    ],
)
def test_what_is_no_call_stays_content(tool_format, text):
    assert parse(tool_format, text) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '  "a"\n\n', '  "a"\n\n'),
        ({"type": "string"}, "", ""),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "array"}, '[1, "é"]', [1, "é"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"$ref": "#/$defs/Name"}, "12", "12"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
@pytest.mark.parametrize(
    ("tool_format", "form"),
    [
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=x>\n%s\n</parameter>\n</function>\n</tool_call>"),
        ("glm45", "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>%s</arg_value>\n</tool_call>"),
    ],
)
def test_the_schema_gives_a_raw_value_its_type(tool_format, form, schema, written, value):
    typed = tool("f", {"x": schema})
    typed["parameters"]["$defs"] = {"Name": {"type": "string"}}
    ((_, arguments),) = parse(tool_format, form % written, tools=[typed]).calls
    assert json.loads(arguments) == {"x": value}


@pytest.mark.parametrize(("tool_format", "calls"), CALLS)
def test_arguments_stream_as_they_come(tool_format, calls):
    server = server_for(tool_format)
    singly = [[token] for token in server.tokens(calls)]
    events = server.ok(RESPONSES.path, RESPONSES.body(tools=TOOLS) | {"stream": True}, singly)
    assert "é" in [event.get("delta") for event in events]


def test_a_thought_that_the_prompt_opened():
    assert parse("hermes", "So.</think>Yes", chat_template_kwargs={"opens": True}) == ("So.", "Yes", [], "stop")


def test_a_thought_can_stay_in_the_content():
    text = f"<think>So.</think><tool_call>{F}</tool_call>"
    assert parse("hermes", text, separate_reasoning=False) == ("", "<think>So.</think>", BOTH[:1], "tool_calls")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_stops_apply_to_the_content_alone(dialect):
    call = '<tool_call>{"name": "f", "arguments": {"x": "Answer"}}</tool_call>'
    text = f"<think>The Answer is 4.</think>It is 4. Ans{call}wer. Answer: 4"
    reply = parse("hermes", text, DIALECTS[dialect], stop=["Answer"])
    assert reply[:3] == ("The Answer is 4.", "It is 4. Answer. ", [["f", '{"x": "Answer"}']])


@settings(max_examples=60)
@given(text=st.text('a"\\\n\té🙂u', max_size=8), ascii_only=st.booleans())
def test_a_custom_tools_input_is_unescaped(text, ascii_only):
    call = json.dumps({"name": "patch", "arguments": {"input": text}}, ensure_ascii=ascii_only)
    tools = [{"type": "custom", "name": "patch"}]
    assert parse("hermes", f"<tool_call>{call}</tool_call>", RESPONSES, tools).calls == [["patch", text]]
