"""gpt-oss's channels: what is read from a response, what its grammar allows, and how a history is shown."""

import functools
import json

import pytest

from tests.support import templates
from tests.support.dialects import CHAT, DIALECTS, MESSAGES, RESPONSES, tool
from tests.support.scripted import Scripted

server_for = functools.cache(functools.partial(Scripted, template=templates.CHANNELS))

TOOLS = [tool("f", {"n": {"type": "integer"}}), tool("a.b")]
STRICT = [TOOLS[0] | {"strict": True}]
SCHEMA = tool("", {"name": {"type": "string"}})["parameters"]
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hé.{NEXT}"
REMARK = f"<|channel|>commentary<|message|>Wait.{NEXT}"
FINAL = "<|channel|>final<|message|>"
HEADERS = [
    "<|channel|>commentary to=functions.f <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.f<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.f<|message|>",
    " to=functions.f<|channel|>commentary json<|message|>",
]
CALL = HEADERS[0] + '{"n": 12}<|call|>'
CALLED = [["f", '{"n": 12}']]


def parse(text, dialect=CHAT, body=None):
    server = server_for()
    body = body or dialect.body(tools=TOOLS)
    full = dialect.read(server.ok(dialect.path, body, text))
    singly = [[token] for token in server.tokens(text)]
    assert dialect.assemble(server.ok(dialect.path, body | {"stream": True}, singly)) == full
    return full


def constrained(body, text, dialect=CHAT):
    """None if the grammar forbids the text."""
    reply = parse(text, dialect, body)
    return reply[:3] if server_for().allows(text) else None


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL}Yes<|return|>never read", ("Hé.", "Yes", [], "stop")),
        (f"{THOUGHT}{REMARK}{CALL}never read", ("Hé.", "Wait.", CALLED, "tool_calls")),
        (f"{THOUGHT}{THOUGHT}{REMARK}{FINAL}Yes", ("Hé.\nHé.", "Wait.\nYes", [], "stop")),
        ("<|channel|>analysis to=functions.a.b<|message|>{}", ("", "", [["a.b", "{}"]], "tool_calls")),
    ],
)
def test_each_channel_has_its_part_of_the_response(dialect, text, expected):
    assert parse(text, DIALECTS[dialect]) == expected


def test_a_cut_inside_a_marker_changes_nothing():
    server = server_for(marker_tokens=False)
    tokens = server.tokens(THOUGHT + REMARK + CALL.removesuffix("<|call|>"))
    body = CHAT.body(tools=TOOLS) | {"stream": True}
    for cut in range(1, len(tokens)):
        events = server.ok(CHAT.path, body, [tokens[:cut], tokens[cut:]])
        assert CHAT.assemble(events) == ("Hé.", "Wait.", CALLED, "tool_calls")


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("No header at all", "", "No header at all"),
        (f"<|channel|>analysis<|message|>No end{FINAL}Yes", "No end", "Yes"),
        (f"{THOUGHT}<|channel|>final The header runs on", "Hé.", "The header runs on"),
        (f"{THOUGHT}<|channel|>commentary to=functions.f <|constrain|>js", "Hé.", ""),
        ("<|channel|>analysis to=python code<|message|>print(1)<|call|>", "", "to=python print(1)"),
        ("<|channel|>commentary to=functions.other<|message|>{}<|call|>", "", "to=functions.other {}"),
    ],
)
def test_a_malformed_response_loses_no_text_and_shows_no_header(text, reasoning, content):
    assert parse(text) == (reasoning, content, [], "stop")


def test_no_call_is_read_where_none_may_be_made():
    body = CHAT.body(tools=TOOLS) | {"tool_choice": "none"}
    assert parse(THOUGHT + CALL, body=body) == ("Hé.", 'to=functions.f {"n": 12}', [], "stop")
    assert " f: " not in server_for().prompt(CHAT.path, body)


def test_stops_and_usage_know_the_thought():
    body = RESPONSES.body() | {"stop": ["é", "final"]}
    response = server_for().ok(RESPONSES.path, body, f"{THOUGHT}{FINAL}Café")
    assert RESPONSES.read(response) == ("Hé.", "Caf", [], "stop")
    # Its four bytes, and a marker on each side.
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 6


def test_a_thought_that_stays_in_the_content_can_be_sent_back():
    body = CHAT.body() | {"separate_reasoning": False}
    content = parse(f"{THOUGHT}{FINAL}Yes", body=body).content
    assert content == "<think>Hé.</think>Yes"
    body["messages"] += [{"role": "assistant", "content": content}, {"role": "user", "content": "More"}]
    assert f"{FINAL}Yes<|end|>" in server_for().prompt(CHAT.path, body)


@pytest.mark.parametrize("header", HEADERS)
def test_a_strict_tool_allows_any_answer_but_only_exact_calls(header):
    body = CHAT.body(tools=STRICT)
    assert constrained(body, f"{THOUGHT}{FINAL}No call<|return|>") == ("Hé.", "No call", [])
    assert constrained(body, THOUGHT + REMARK + header + '{"n": 12}<|call|>') == ("Hé.", "Wait.", CALLED)
    assert constrained(body, header + '{"n": 12}<|call|>') == ("", "", CALLED)
    assert constrained(body, header + '{"n": true}<|call|>') is None
    assert constrained(body, header.replace(".f", ".g") + '{"n": 12}<|call|>') is None


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_schema_holds_the_answer_and_leaves_the_thought_free(dialect):
    dialect = DIALECTS[dialect]
    answer = '{"name": "a"}'
    for tools in ([], TOOLS):
        body = dialect.body(tools=tools, schema=SCHEMA)
        assert constrained(body, THOUGHT + FINAL + answer, dialect) == ("Hé.", answer, [])
        assert constrained(body, THOUGHT + FINAL + "Free text", dialect) is None
        assert constrained(body, REMARK + FINAL + answer, dialect) is None
        assert constrained(body, THOUGHT + CALL, dialect) == (("Hé.", "", CALLED) if tools else None)


def test_an_answer_under_a_grammar_may_spell_out_a_marker():
    server = server_for()
    tokens = server.tokens(FINAL + '{"name": "<|', ends=False) + server.tokens('end|>"}')
    response = server.ok(CHAT.path, CHAT.body(schema=SCHEMA), [tokens])
    assert CHAT.read(response).content == '{"name": "<|end|>"}'


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_required_call_is_in_the_models_own_form(dialect):
    dialect = DIALECTS[dialect]
    body = dialect.body(tools=TOOLS, required=True)
    assert constrained(body, THOUGHT + CALL, dialect) == ("Hé.", "", CALLED)
    assert constrained(body, f"{THOUGHT}{FINAL}No", dialect) is None


def test_a_named_tool_is_the_only_one():
    body = CHAT.body(tools=TOOLS) | {"tool_choice": {"type": "function", "function": {"name": "a.b"}}}
    assert constrained(body, HEADERS[0].replace(".f", ".a.b") + "{}<|call|>") == ("", "", [["a.b", "{}"]])
    assert constrained(body, CALL) is None


def test_a_budget_ends_the_thought():
    body = MESSAGES.body(tools=TOOLS, limit=200) | {"thinking": {"type": "enabled", "budget_tokens": 4}}
    assert constrained(body, THOUGHT + CALL, MESSAGES) == ("Hé.", "", CALLED)
    assert constrained(body, f"{THOUGHT}{FINAL}Yes", MESSAGES) == ("Hé.", "Yes", [])
    assert constrained(body, THOUGHT.replace(".", "..") + CALL, MESSAGES) is None
    assert constrained(body, THOUGHT + THOUGHT + CALL, MESSAGES) is None
    # No tool is strict, so the arguments are free.
    assert constrained(body, HEADERS[0] + '{"n": true}', MESSAGES) == ("", "", [["f", '{"n": true}']])


@pytest.mark.parametrize(
    ("dialect", "fields", "effort"),
    [
        (CHAT, {}, "medium"),
        (CHAT, {"reasoning_effort": "minimal"}, "low"),
        (RESPONSES, {"reasoning": {"effort": "high"}}, "high"),
        (MESSAGES, {"output_config": {"effort": "max"}}, "high"),
    ],
)
def test_the_effort_is_one_that_the_model_knows(dialect, fields, effort):
    prompt = server_for().prompt(dialect.path, dialect.body() | fields)
    assert prompt == f"Effort: {effort}<|start|>user<|message|>Hi{NEXT}"


def test_an_unknown_effort_is_refused():
    status, response = server_for().call(CHAT.path, CHAT.body() | {"reasoning_effort": "huge"})
    assert status == 400 and "is huge, but this model takes" in response["error"]["message"]


def test_thinking_is_turned_off_by_an_empty_thought():
    body = CHAT.body(schema=SCHEMA) | {"reasoning_effort": "none"}
    assert server_for().prompt(CHAT.path, body).endswith(f"<|channel|>analysis<|message|>{NEXT}")
    assert constrained(body, FINAL + '{"name": "a"}') == ("", '{"name": "a"}', [])
    assert constrained(body, THOUGHT + FINAL + '{"name": "a"}') is None


def test_a_final_turn_is_continued_in_its_channel():
    body = MESSAGES.body(tools=STRICT)
    body["messages"].append({"role": "assistant", "content": "It is"})
    assert server_for().prompt(MESSAGES.path, body).endswith(f"{FINAL}It is")
    assert constrained(body, " to=be seen", MESSAGES) == ("", " to=be seen", [])
    assert constrained(body, f" late.{NEXT}{CALL}", MESSAGES) == ("", " late.", CALLED)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_response_comes_back_with_its_thought(dialect):
    dialect = DIALECTS[dialect]
    server = server_for()
    body = dialect.body(tools=TOOLS)
    body[dialect.turns_field] += dialect.answer(server.ok(dialect.path, body, THOUGHT + REMARK + CALL), "Sunny")
    assert server.prompt(dialect.path, body).endswith(
        f'<|channel|>analysis<|message|>Hé.\n\nWait.{NEXT} to=f<|message|>{{"n": 12}}<|call|>'
        f"<|start|>f<|message|>Sunny{NEXT}"
    )


def test_each_result_follows_its_own_call():
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("f", "g")]
    results = [{"role": "tool", "tool_call_id": name, "content": f"of {name}"} for name in ("g", "f")]
    stray = {"role": "tool", "tool_call_id": "lost", "content": "of none"}
    messages = [stray, {"role": "assistant", "tool_calls": calls}, *results]
    prompt = server_for().prompt(CHAT.path, {"messages": messages})
    assert "<|start|>user<|message|><tool_response>\nof none" in prompt
    for name in ("f", "g"):
        assert f"to={name}<|message|>{{}}<|call|><|start|>{name}<|message|>of {name}<|end|>" in prompt


@pytest.mark.parametrize("default", [2, None])
def test_a_default_that_is_no_string_is_shown_by_the_template(default):
    choice = tool("f", {"n": {"enum": [2, None], "default": default}})
    prompt = server_for().prompt(CHAT.path, CHAT.body(tools=[choice]))
    assert prompt.startswith(f"Effort: medium f:  default {json.dumps(default)}<|start|>")
