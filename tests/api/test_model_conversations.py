"""What is particular to the conversations of DeepSeek, GLM, Granite and Kimi, each chosen by its template alone."""

import functools

import pytest

from tests.support import templates
from tests.support.calls import deepseek_v3, deepseek_v31, kimi
from tests.support.dialects import CHAT, DIALECTS, MESSAGES, tool
from tests.support.scripted import Scripted

TOOLS = [tool("f", {"q": {"type": "string"}})]
STRICT = [TOOLS[0] | {"strict": True}]
SCHEMA = tool("", {"name": {"type": "string"}})["parameters"]
ANSWER = '{"name": "a"}'
CALL = ["f", '{"q": "é"}']
GRANITE_CALL = '<|tool_call|>[{"name": "f", "arguments": {"q": "é"}}]'


@functools.cache
def server_for(template, marker_tokens=True):
    return Scripted(template=getattr(templates, template), marker_tokens=marker_tokens)


def parse(server, body, text, dialect=CHAT):
    full = dialect.read(server.ok(dialect.path, body, text))
    singly = [[token] for token in server.tokens(text)]
    assert dialect.assemble(server.ok(dialect.path, body | {"stream": True}, singly)) == full
    return full[:3]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("template", "thought", "written", "shown"),
    [
        ("DEEPSEEK_V31", "", deepseek_v31(CALL), deepseek_v31(CALL)),
        ("DEEPSEEK_R1", "Hm.</think>", deepseek_v3(CALL), "\n" + deepseek_v3(CALL)),
        ("GRANITE_3_3", "", GRANITE_CALL, "\n" + GRANITE_CALL),
        (
            "GLM",
            "\n",
            "<tool_call>f\n<arg_key>q</arg_key><arg_value>é</arg_value></tool_call>",
            "<tool_call>f<arg_key>q=é",
        ),
    ],
)
def test_two_rounds_of_calls_come_back_in_the_models_own_form(dialect, template, thought, written, shown):
    dialect = DIALECTS[dialect]
    server = server_for(template)
    body = dialect.body(tools=TOOLS)
    for _ in range(2):
        response = server.ok(dialect.path, body, f"{thought}Wait.{written}")
        assert dialect.read(response)[1:3] == ("Wait.", [CALL])
        body[dialect.turns_field] += dialect.answer(response, "Sunny")
    prompt = server.prompt(dialect.path, body)
    assert prompt.count(f"[assistant]Wait.{shown}[tool]Sunny") == 2
    assert '"name": "f", "parameters"' in prompt


def test_deepseek_thinks_only_where_it_is_asked_to():
    server = server_for("DEEPSEEK_V31")
    assert parse(server, CHAT.body(), "Yes") == ("", "Yes", [])
    assert parse(server, CHAT.body(thinking=True), "Hm.</think>Yes") == ("Hm.", "Yes", [])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_kimis_ids_count_the_conversations_calls(dialect):
    dialect = DIALECTS[dialect]
    server = server_for("KIMI")
    body = dialect.body(tools=TOOLS)
    for index in range(2):
        response = server.ok(dialect.path, body, kimi(CALL))
        assert f"'functions.f:{index}'" in str(response)
        body[dialect.turns_field] += dialect.answer(response, "Sunny")
    assert "[tool]functions.f:1 Sunny" in server.prompt(dialect.path, body)


def test_kimi_is_shown_only_ids_of_its_own_form():
    def called(*ids):
        return {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "f"}} for id in ids]}

    def result(id, content):
        return {"role": "tool", "tool_call_id": id, "content": content}

    messages = [called("toolu_1", "functions.f:7"), result("functions.f:7", "B"), result("toolu_1", "A")]
    messages += [called("same", "same"), result("same", "C"), result("same", "D")]
    body = CHAT.body(tools=TOOLS) | {"messages": messages}
    server = server_for("KIMI")
    prompt = server.prompt(CHAT.path, body)
    for index, content in enumerate("ABCD"):
        assert f"<|tool_calls_section_begin|>functions.f:{index}{{}}" in prompt
        assert f"[tool]functions.f:{index} {content}" in prompt
    # The client already holds the id that ends in 7.
    calls = server.ok(CHAT.path, body, kimi(CALL, CALL))["choices"][0]["message"]["tool_calls"]
    assert [call["id"] for call in calls] == ["functions.f:8", "functions.f:9"]


def test_kimis_calls_end_a_thought_that_it_has_left_open():
    assert parse(server_for("KIMI"), CHAT.body(tools=TOOLS), f"<think>Hm.{kimi(CALL)}") == ("Hm.", "", [CALL])


def test_the_line_break_that_glm_begins_with_is_no_content():
    server = server_for("GLM")
    assert parse(server, CHAT.body(), "\n<think>Hm.</think>\nYes") == ("Hm.", "Yes", [])
    assert parse(server, CHAT.body() | {"reasoning_effort": "none"}, "\nYes") == ("", "Yes", [])


def test_under_a_grammar_that_line_break_is_in_the_prompt():
    server = server_for("GLM")
    budget = MESSAGES.body(limit=100) | {"thinking": {"type": "enabled", "budget_tokens": 3}}
    for body in (budget, MESSAGES.body(schema=SCHEMA, thinking=True)):
        assert server.prompt(MESSAGES.path, body).endswith("[assistant]\n")
        assert server.allows(f"<think>Hm.</think>\n{ANSWER}")


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("template", "thought", "answer"),
    [
        ("GRANITE_3_2", "Here is my thought process:\nHm.Here is my response:\n", "Yes"),
        ("GRANITE_3_3", "<think>Hm.</think>", "<response>Yes</response>"),
    ],
)
def test_granites_thought_is_set_apart(dialect, template, thought, answer):
    dialect = DIALECTS[dialect]
    server = server_for(template, marker_tokens=False)
    assert parse(server, dialect.body(thinking=True), thought + answer, dialect) == ("Hm.", "Yes", [])
    assert parse(server, dialect.body(), "Here is my idea", dialect) == ("", "Here is my idea", [])

    text = thought + answer + GRANITE_CALL
    assert parse(server, dialect.body(tools=STRICT, thinking=True), text, dialect) == ("Hm.", "Yes", [CALL])
    assert server.allows(text)

    body = dialect.body(schema=SCHEMA, thinking=True)
    assert parse(server, body, thought + ANSWER, dialect) == ("Hm.", ANSWER, [])
    assert server.allows(thought + ANSWER) and not server.allows(thought + answer)


def test_granites_tags_stay_where_the_thought_does():
    text = "<think>Hm.</think><response>Yes</response>"
    body = CHAT.body(thinking=True) | {"separate_reasoning": False}
    assert parse(server_for("GRANITE_3_3"), body, text) == ("", text, [])


def test_granite_may_write_the_arguments_before_the_name():
    text = '<tool_call>[{"arguments": {"q": "é"}, "name": "f"}, {"arguments": {"q": "é"}, "name": "f"}]'
    assert parse(server_for("GRANITE_3_2", marker_tokens=False), CHAT.body(tools=TOOLS), text) == ("", "", [CALL, CALL])
