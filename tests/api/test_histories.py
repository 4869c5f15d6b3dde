"""What becomes of a history: in each dialect, and under templates that are strict or that leave things out."""

import json

import pytest

from pdspec.text.tools.registry import FORMATS
from tests.support import templates
from tests.support.dialects import CHAT, DIALECTS, MESSAGES, RESPONSES, tool
from tests.support.scripted import Scripted, marker_tokenizer

TOOL = tool("sky", {"q": {"type": "string", "description": "Ville, 城市"}})
TOOLS = [{"type": "function", "function": TOOL}]


def call(id, arguments):
    return {"id": id, "type": "function", "function": {"name": TOOL["name"], "arguments": arguments}}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


AWKWARD = [
    {"role": "system", "content": "Règle 1"},
    {"role": "developer", "content": "Règle 2"},
    {"role": "assistant", "content": "Bonjour 3"},
    {"role": "user", "content": "Été 4"},
    {"role": "user", "content": [{"type": "input_text", "text": "Été 5"}]},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [call("toolu_" + "x" * 900, '{"q": "\\u6771\\u4eac 6"}'), call("b", '"{\\"q\\": \\"Köln 8\\"}"')],
    },
    result("toolu_" + "x" * 900, "晴れ 7"),
    result("b", {"sky": "grün 9"}),
    {"role": "user", "content": "Été 10"},
    {"role": "system", "content": "Règle 11"},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "Non 12"}], "tool_calls": [call("c", "")]},
    result("c", "Été 13"),
    {"role": "assistant", "function_call": {"name": TOOL["name"], "arguments": "{cassé 14"}},
    {"role": "function", "name": TOOL["name"], "content": "Été 15"},
]
TEXTS = ["Règle 1", "Règle 2", "Bonjour 3", "Été 4", "Été 5", "東京 6", "晴れ 7", "Köln 8", "grün 9", "Été 10"]
TEXTS += ["Règle 11", "Non 12", "Été 13", "cassé 14", "Été 15"]
TEMPLATES = ["AGENT", "ALTERNATING", "STRICT", "ONE_CALL", "FORGETFUL", "LAST_SYSTEM"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_template_shows_all_of_an_awkward_history_as_written(name):
    server = Scripted(template=getattr(templates, name))
    prompt = server.prompt(CHAT.path, {"messages": AWKWARD, "tools": TOOLS})
    assert [prompt.count(text) for text in TEXTS[1:]] == [1] * len(TEXTS[1:])
    in_order = [text for text in TEXTS if text != "Köln 8"]
    assert sorted(in_order, key=prompt.index) == in_order
    assert "\\u" not in prompt
    # The calls stay in the template's own form, where it has one.
    assert ("<tool_response>" in prompt) == (name == "ALTERNATING")

    shorter = server.prompt(CHAT.path, {"messages": AWKWARD[:12], "tools": TOOLS})
    assert prompt.startswith(shorter.removesuffix("<s>assistant: "))


def test_a_call_and_its_result_keep_one_id_where_ids_must_be_short():
    server = Scripted(template=templates.STRICT)
    history = [AWKWARD[3], {"role": "assistant", "tool_calls": [call("a-long-id-1", "{}"), call("abc123XYZ", "{}")]}]
    prompt = server.prompt(CHAT.path, {"messages": [*history, result("abc123XYZ", ""), result("a-long-id-1", "")]})
    first, second, third, fourth = (piece[:9] for piece in prompt.split("#")[1:])
    assert (first, second, third) == (fourth, "abc123XYZ", "abc123XYZ") and first.isalnum()


def test_a_history_that_the_template_takes_is_rendered_as_transformers_does():
    messages = [
        {"role": "system", "content": "One"},
        {"role": "user", "content": "Two"},
        {"role": "user", "content": "Three"},
        {"role": "assistant", "content": "Four", "tool_calls": [call("a", {"q": "é"}), call("b", {})]},
        result("a", "Five"),
        result("b", "Six"),
        {"role": "system", "content": "Seven"},
        {"role": "assistant", "content": "Eight", "reasoning_content": "Nine"},
    ]
    server = Scripted()
    for options in ({"add_generation_prompt": True}, {"continue_final_message": True}):
        expected = marker_tokenizer().apply_chat_template(
            messages, TOOLS, chat_template=templates.AGENT, tokenize=False, **options
        )
        assert server.prompt(CHAT.path, {"messages": messages, "tools": TOOLS} | options) == expected


@pytest.mark.parametrize("tool_format", sorted({each.name for each in FORMATS.values()}))
def test_a_template_with_no_tools_is_shown_the_format_that_will_be_read(tool_format):
    server = Scripted(tool_format, templates.ALTERNATING)
    prompt = server.prompt(CHAT.path, CHAT.body(tools=[TOOL | {"name": "the_name"}]))
    example = prompt.partition("write:\n")[2].removesuffix("\n\nHi")
    response = server.ok(CHAT.path, CHAT.body(tools=[TOOL | {"name": "the_name"}]), example)
    assert CHAT.read(response).calls == [["the_name", '{"a_parameter": "its value"}']]
    assert "城市" in prompt


def test_each_dialect_sends_back_its_own_response_as_the_same_prompt():
    server = Scripted("mistral")
    text = '<think>Hm.</think>Wait.[TOOL_CALLS]sky[ARGS]{"q": "é"}'
    prompts = set()
    for dialect in DIALECTS.values():
        body = dialect.body(tools=[TOOL], system="Be brief", thinking=True)
        body["chat_template_kwargs"] = {"keeps_thoughts": True}
        history = dialect.answer(server.ok(dialect.path, body, text), "Sunny")
        id = json.dumps(history).rpartition('_id": "')[2][:9]
        body[dialect.turns_field] += history
        prompts.add(server.prompt(dialect.path, body).replace(id, "ID"))
    (prompt,) = prompts
    assert prompt.endswith(
        '<s>assistant: <think>Hm.</think>Wait.<tool_call>ID {"name": "sky", "arguments": {"q": "é"}}</tool_call>'
        "</s><s>tool: Sunny for ID</s><s>assistant: "
    )


@pytest.mark.parametrize("dialect", [CHAT, MESSAGES])
@pytest.mark.parametrize(
    ("begun", "generated", "expected"),
    [("It is ", "<think>x", ("", "<think>x")), ("<think>Hm, ", "so.</think>Yes", ("so.", "Yes"))],
)
def test_a_final_assistant_turn_is_continued(dialect, begun, generated, expected):
    server = Scripted()
    body = dialect.body() | ({"continue_final_message": True} if dialect is CHAT else {})
    body["messages"].append({"role": "assistant", "content": begun})
    assert server.prompt(dialect.path, body) == f"<s>user: Hi</s><s>assistant: {begun}"
    assert dialect.read(server.ok(dialect.path, body, generated))[:2] == expected


def test_items_that_other_servers_write_into_a_responses_history():
    items = [
        {"role": "developer", "content": "One"},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAA"},
        {"type": "message", "role": "user", "content": "Two"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Three"}]},
        {"type": "custom_tool_call", "call_id": "a", "namespace": "git", "name": "patch", "input": 'Four "'},
        {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "Five"}]},
    ]
    body = {"input": items, "chat_template_kwargs": {"keeps_thoughts": True}}
    assert Scripted().prompt(RESPONSES.path, body) == (
        "<s>system: One</s><s>user: Two</s><s>assistant: <think>Three</think>"
        '<tool_call>a {"name": "git.patch", "arguments": {"input": "Four \\""}}</tool_call></s>'
        "<s>tool: Five for a</s><s>assistant: "
    )


def test_blocks_of_a_messages_history():
    failed = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "No"}], "is_error": True}
    body = {
        "system": [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1", "One", "Two")],
        "messages": [
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
            {"role": "user", "content": [failed, {"type": "text", "text": "Three"}]},
        ],
    }
    assert Scripted().prompt(MESSAGES.path, body) == (
        '<s>system: One\nTwo</s><s>assistant: <tool_call>a {"name": "f", "arguments": {}}</tool_call></s>'
        "<s>tool: Error: No for a</s><s>user: Three</s><s>assistant: "
    )
