"""Tools, thinking and schemas together: what the grammar allows, and what the parser makes of that."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.calls import deepseek_v3, deepseek_v31, kimi
from tests.support.dialects import CHAT, DIALECTS, MESSAGES, RESPONSES, tool
from tests.support.scripted import Scripted

server_for = functools.cache(Scripted)

TOOLS = [tool("f", {"n": {"type": "integer"}})]
STRICT = [TOOLS[0] | {"strict": True}]
SCHEMA = tool("", {"name": {"type": "string"}})["parameters"]
ANSWER = '{"name": "<tool_call "}'
THOUGHT = "<think>\nSo {it} is.\n</think>\n\n"
FORMS = [
    ("hermes", '<tool_call>\n{"name": "f", "arguments": {"n": %s}}\n</tool_call>'),
    ("llama3", '<|python_tag|>{"name": "f", "parameters": {"n": %s}}'),
    ("llama3", '{"name": "f", "parameters": {"n": %s}}'),
    ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {"n": %s}}]'),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"n": %s}'),
    ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=n>\n%s\n</parameter>\n</function>\n</tool_call>"),
    ("deepseekv3", deepseek_v3(("f", '{"n": %s}'))),
    ("deepseekv31", deepseek_v31(("f", '{"n": %s}'))),
    ("glm45", "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>%s</arg_value>\n</tool_call>"),
    ("glm45", "<tool_call>f<arg_key>n</arg_key><arg_value>%s</arg_value></tool_call>"),
    ("granite", '<|tool_call|>[{"name": "f", "arguments": {"n": %s}}]'),
    ("granite", '<tool_call>[{"name": "f", "arguments": {"n": %s}}]'),
    ("kimi_k2", kimi(("f", '{"n": %s}'))),
]
CALL = [["f", '{"n": 12}']]


def reply(server, dialect, body, text):
    """None if the grammar forbids the text."""
    response = server.ok(dialect.path, body, text)
    return dialect.read(response)[:3] if server.allows(text) else None


@pytest.mark.parametrize("marker_tokens", [True, False])
@pytest.mark.parametrize(("tool_format", "form"), FORMS)
class TestInEachFormat:
    def test_a_strict_tool_allows_any_text_but_only_exact_calls(self, tool_format, form, marker_tokens):
        ask = functools.partial(reply, server_for(tool_format, marker_tokens=marker_tokens), CHAT)
        body = CHAT.body(tools=STRICT)
        assert ask(body, "No call {at all}.") == ("", "No call {at all}.", [])
        assert ask(body, form % 12) == ("", "", CALL)
        assert ask(body, form % "true") is None
        thinking = CHAT.body(tools=STRICT, thinking=True)
        assert ask(thinking, THOUGHT + form % 12) == ("So {it} is.\n", "", CALL)
        assert ask(thinking, THOUGHT + form % "true") is None

    @pytest.mark.parametrize("dialect", DIALECTS)
    def test_tools_with_a_schema_give_either(self, tool_format, form, marker_tokens, dialect):
        dialect = DIALECTS[dialect]
        ask = functools.partial(reply, server_for(tool_format, marker_tokens=marker_tokens), dialect)
        body = dialect.body(tools=TOOLS, schema=SCHEMA, thinking=True)
        for thought, reasoning in (("", ""), (THOUGHT, "So {it} is.\n")):
            assert ask(body, thought + ANSWER) == (reasoning, ANSWER, [])
            assert ask(body, thought + '{"name": "f"}') == (reasoning, '{"name": "f"}', [])
            assert ask(body, thought + form % 12) == (reasoning, "", CALL)
            assert ask(body, thought + "Free text") is None
            assert ask(body, thought + form % "true") is None


@pytest.mark.parametrize("marker_tokens", [True, False])
@pytest.mark.parametrize(
    ("tool_format", "write"), [("deepseekv3", deepseek_v3), ("deepseekv31", deepseek_v31), ("kimi_k2", kimi)]
)
def test_a_section_has_several_calls_only_where_they_may_be_parallel(tool_format, write, marker_tokens):
    ask = functools.partial(reply, server_for(tool_format, marker_tokens=marker_tokens), CHAT)
    body = CHAT.body(tools=[*STRICT, tool("ff")])
    calls = [["ff", "{}"], *CALL]
    assert ask(body, write(*calls)) == ("", "", calls)
    assert ask(body | {"parallel_tool_calls": False}, write(*calls)) is None


@pytest.mark.parametrize("tool_format", sorted({name for name, _ in FORMS}))
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_required_call_wins_over_a_schema(dialect, tool_format):
    dialect = DIALECTS[dialect]
    ask = functools.partial(reply, server_for(tool_format), dialect)
    body = dialect.body(tools=TOOLS, schema=SCHEMA, thinking=True, required=True)
    assert ask(body, THOUGHT + '[{"name": "f", "arguments": {"n": 12}}]') == ("So {it} is.\n", "", CALL)
    assert ask(body, ANSWER) is None


@pytest.mark.parametrize(
    ("grammar", "text"),
    [({"json_schema": SCHEMA}, ANSWER), ({"regex": " a/b"}, " a/b"), ({"ebnf": 'root ::= "a" "b"+'}, "abb")],
)
@pytest.mark.parametrize("switch", [{"enable_thinking": True}, {"thinking": True}])
def test_a_grammar_starts_after_the_thought_only_where_thinking_is_turned_on(grammar, text, switch):
    server = server_for()
    ask = functools.partial(reply, server, CHAT)
    body = CHAT.body() | grammar
    opens = {"opens": True}
    assert ask(body | {"chat_template_kwargs": switch}, THOUGHT + text) == ("So {it} is.\n", text, [])
    assert ask(body | {"chat_template_kwargs": switch}, THOUGHT + "x") is None
    assert ask(body | {"chat_template_kwargs": switch | opens}, "Hm.</think>" + text) == ("Hm.", text, [])
    assert ask(body | {"chat_template_kwargs": switch | opens}, text) is None

    assert ask(body, THOUGHT + text) is None
    assert ask(body, text) == ("", text, [])
    assert server.prompt(CHAT.path, body).endswith("<think></think>")
    assert server.prompt(CHAT.path, body | {"chat_template_kwargs": opens}).endswith("<think>\n</think>\n\n")


def test_a_thinking_budget_ends_the_thought():
    server = server_for()
    body = MESSAGES.body(tools=TOOLS, limit=100) | {"thinking": {"type": "enabled", "budget_tokens": 5}}
    ask = functools.partial(reply, server, MESSAGES, body)
    assert ask("<think>12345</think>Yes") == ("12345", "Yes", [])
    assert ask("<think>123456</think>Yes") is None
    assert ask("No thought " + FORMS[0][1] % 12) == ("", "No thought ", CALL)
    server.ok(MESSAGES.path, body | {"max_tokens": 6})
    assert not server.request.sampling.grammar


def test_a_budget_is_refused_where_no_token_ends_the_thought():
    body = MESSAGES.body(limit=100) | {"thinking": {"type": "enabled", "budget_tokens": 5}}
    status, response = server_for(marker_tokens=False).call(MESSAGES.path, body)
    assert status == 400 and "budget that cannot be enforced" in response["error"]["message"]


def glm(**values):
    arguments = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in values.items())
    return f"<tool_call>f\n{arguments}</tool_call>"


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "written", "value", "forbidden"),
    [
        ({"type": "string"}, 'a "b"\n</c>', 'a "b"\n</c>', "a</parameter></arg_value>b"),
        ({"enum": ["a", "ab"]}, "ab", "ab", "b"),
        ({"type": ["string", "null"], "enum": ["a", None]}, "null", None, "b"),
        ({"type": "string", "pattern": "^[0-9]+$"}, '"12"', "12", '"x"'),
        ({"type": "array", "items": {"$ref": "#/$defs/Flag"}}, "[true]", [True], "[1]"),
    ],
)
@pytest.mark.parametrize(("tool_format", "write"), [("qwen3_coder", xml), ("glm45", glm)])
def test_strict_tags_follow_each_parameters_schema(tool_format, write, schema, written, value, forbidden):
    strict = tool("f", {"x": schema, "y": {"type": "integer"}}, strict=True)
    strict["parameters"] |= {"required": ["x"], "$defs": {"Flag": {"type": "boolean"}}}
    ask = functools.partial(reply, server_for(tool_format), CHAT, CHAT.body(tools=[strict]))
    assert json.loads(ask(write(x=written))[2][0][1]) == {"x": value}
    assert json.loads(ask(write(x=written, y=1))[2][0][1]) == {"x": value, "y": 1}
    assert ask(write(x=forbidden)) is None
    assert ask(write(y=1)) is None


PATCH = r"""
start: begin line+ "*** End" LF?  // a "comment"
begin: "*** Begin" LF
line: ("+" | "\"") /(.+)/ LF -> line
%import common.LF
"""


def custom_body(syntax, definition):
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    return RESPONSES.body(tools=[{"type": "custom", "name": "f", "format": format}])


def custom_call(text):
    return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': {'input': text}}, ensure_ascii=False)}\n</tool_call>"


@pytest.mark.parametrize("tool_format", ["hermes", "qwen3_coder"])
def test_a_custom_tool_follows_its_grammar(tool_format):
    ask = functools.partial(reply, server_for(tool_format), RESPONSES, custom_body("lark", PATCH))
    patch = '*** Begin\n+print("a\\b")\n"\té\n*** End'
    assert ask(custom_call(patch)) == ("", "", [["f", patch]])
    assert ask(custom_call("*** Begin\n-a\n*** End")) is None
    assert ask(custom_call("*** Begin\n+a\nb\n*** End")) is None


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [
        ("regex", r'[^a\n]+"?'),
        ("regex", r"(?s:.)\\.\s{0,2}"),
        ("regex", r"(?i)(N|\p{L}\x22|[\\/])*\n?"),
        ("lark", 'start: ("\\n" | " ".."A")+ "N"i?'),
        ("lark", '?start: line+\n?line: /[^"\\n]+/ "\\n" | "\\"" -> quote'),
        ("lark", 'start: "\\"" start "\\n" | "a"?'),
        ("lark", 'start: "a"+\n%ignore /\\s/'),
        ("lark", "%import common (WS, ESCAPED_STRING)\nstart: WS? ESCAPED_STRING | /./s"),
    ],
)
def test_a_grammar_means_the_same_inside_a_json_string(syntax, definition):
    escaped = Scripted("hermes")
    escaped.ok(RESPONSES.path, custom_body(syntax, definition))
    plain = Scripted("hermes")
    plain.ok(CHAT.path, CHAT.body() | {"regex" if syntax == "regex" else "ebnf": definition})
    verdicts = set()

    @settings(max_examples=120)
    @given(st.text('an"\\\n\t/é', max_size=3) | st.just("\n\\a"))
    def check(text):
        verdicts.add(plain.allows(text))
        assert escaped.allows(custom_call(text)) == plain.allows(text)

    check()
    assert verdicts == {True, False}


@pytest.mark.parametrize(("syntax", "definition"), [("regex", "("), ("lark", "start: x"), ("lark", "start: %json {}")])
def test_a_custom_tools_bad_grammar_is_refused_by_tool(syntax, definition):
    status, response = server_for().call(RESPONSES.path, custom_body(syntax, definition))
    assert status == 400
    assert "the grammar of the tool f" in response["error"]["message"]
