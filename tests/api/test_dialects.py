"""What is particular to the Responses and Messages APIs: their fields, their endings and their errors."""

import anthropic.types
import pytest

from pdspec.core.errors import UnavailableError
from tests.support.dialects import CHAT, DIALECTS, MESSAGES, RESPONSES, tool
from tests.support.scripted import CONTEXT, Scripted


@pytest.fixture(scope="module")
def server():
    return Scripted()


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


@pytest.mark.parametrize(
    ("dialect", "fields", "words"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id: is not supported: no response is"),
        (RESPONSES, {"conversation": {"id": "conv_1"}}, "conversation: is not supported"),
        (RESPONSES, {"background": True}, "background: is not supported"),
        (RESPONSES, {"truncation": "auto"}, "truncation: is not supported"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include: message.output_text.logprobs"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools.0: the type 'web_search' is not supported"),
        (RESPONSES, {"tools": [{"type": "function"}]}, "tools.0.name: field required"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "tool_choice: the type 'file_search'"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "f"}}, "tool_choice: names f"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input.0: the type 'item_reference'"),
        (RESPONSES, {"input": user({"type": "input_file"})}, "input.0.content.0: the type 'input_file'"),
        (RESPONSES, {"input": []}, "input: is empty"),
        (RESPONSES, {"n": 2}, "n: is not supported"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "a"}]}, "the type 'web_search_20250305'"),
        (MESSAGES, {"messages": user({"type": "document"})}, "messages.0.content.0: the type 'document'"),
        (MESSAGES, {"messages": [{"role": "tool", "content": ""}]}, "messages.0: the role 'tool'"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers: is not supported"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112'"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name: is needed"),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "stop_sequences: "),
        (CHAT, {"continue_final_message": True}, "the last turn must be the assistant's"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "with add_generation_prompt"),
        (CHAT, {"beam_width": 2}, "beam_width: is not supported"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(server, dialect, fields, words):
    status, response = server.call(dialect.path, dialect.body() | fields)
    assert status == 400
    assert words in response["error"]["message"]
    if dialect is MESSAGES:
        assert anthropic.types.ErrorResponse.model_validate(response).error.type == "invalid_request_error"


def test_a_response_is_not_stored_and_says_so(server):
    fields = {"input": "Hi", "store": True, "background": False, "metadata": {"a": "b"}, "temperature": 0.5}
    response = server.ok(RESPONSES.path, fields | {"include": ["reasoning.encrypted_content"], "beam_width": 1})
    assert (response["store"], response["metadata"], response["temperature"]) == (False, {"a": "b"}, 0.5)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_prompt_over_the_context_is_reported_as_clients_know_it(server, dialect):
    dialect = DIALECTS[dialect]
    for length in (CONTEXT, 200 * CONTEXT):
        status, response = server.call(dialect.path, dialect.body("a" * length))
        assert status == 400
        assert "is longer than the model's context length" in response["error"]["message"]
        assert "prompt is too long" in response["error"]["message"]
        if dialect is not MESSAGES:
            assert response["error"]["code"] == "context_length_exceeded"


def test_tokens_are_counted_as_they_would_be_sent_even_over_the_context(server):
    for question in ("Hi", "a" * CONTEXT):
        body = MESSAGES.body(question, [tool("f")], system="Be brief", schema={})
        counted = anthropic.types.MessageTokensCount(**server.ok(f"{MESSAGES.path}/count_tokens", body)).input_tokens
        sent, _ = MESSAGES.prompt_tokens(
            server.ok(MESSAGES.path, body | {"messages": user({"type": "text", "text": ""})})
        )
        assert counted == sent + len(question)


def test_reasoning_tokens_are_counted(server):
    text = "<think>abc</think>de"
    usage = server.ok(RESPONSES.path, RESPONSES.body(), text)["usage"]
    assert (usage["output_tokens"], usage["output_tokens_details"]) == (8, {"reasoning_tokens": 5})
    assert server.ok(MESSAGES.path, MESSAGES.body(), text)["usage"]["output_tokens_details"] == {"thinking_tokens": 5}


@pytest.mark.parametrize(
    ("text", "ends", "limit", "expected"),
    [
        ("ab", True, 9, ("end_turn", None)),
        ("abENDc", True, 9, ("stop_sequence", "END")),
        ("ab", False, 2, ("max_tokens", None)),
        ("ab", False, 10**6, ("model_context_window_exceeded", None)),
        ('<tool_call>{"name": "f"}', True, 99, ("tool_use", None)),
    ],
)
def test_stop_reasons(server, text, ends, limit, expected):
    body = MESSAGES.body(tools=[tool("f")], limit=limit) | {"stop_sequences": ["END"]}
    steps = [server.tokens(text, ends)]
    streamed = MESSAGES.accumulate(server.ok(MESSAGES.path, body | {"stream": True}, steps))
    for message in (streamed, server.ok(MESSAGES.path, body, steps)):
        assert (message["stop_reason"], message["stop_sequence"]) == expected


def test_a_call_that_is_cut_short_is_incomplete(server):
    steps = [server.tokens('So.<tool_call>{"name": "f", "arguments": {"a": 1, "b": "x', ends=False)]
    response = server.ok(RESPONSES.path, RESPONSES.body(tools=[tool("f")]), steps)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    assert server.ok(MESSAGES.path, MESSAGES.body(tools=[tool("f")]), steps)["content"][1]["input"] == {"a": 1}


def test_a_failure_in_mid_stream_is_each_apis_own_event(server):
    steps = [server.tokens("ab", ends=False), UnavailableError("no worker is left")]
    *_, error, failed = server.ok(RESPONSES.path, RESPONSES.body() | {"stream": True}, steps)
    assert RESPONSES.event_type.validate_python(error).message == "no worker is left"
    assert RESPONSES.event_type.validate_python(failed).response.error.code == "server_error"
    *_, error = server.ok(MESSAGES.path, MESSAGES.body() | {"stream": True}, steps)
    assert anthropic.types.ErrorResponse.model_validate(error).error.type == "overloaded_error"
    status, response = server.call(MESSAGES.path, MESSAGES.body() | {"stream": True}, steps[1:])
    assert (status, response) == (503, error)


def test_a_thought_can_be_omitted(server):
    body = MESSAGES.body() | {"thinking": {"type": "adaptive", "display": "omitted"}}
    full = server.ok(MESSAGES.path, body, "<think>abc</think>de")
    streamed = MESSAGES.accumulate(server.ok(MESSAGES.path, body | {"stream": True}, "<think>abc</think>de"))
    assert streamed["content"] == full["content"]
    assert [block.get("thinking") for block in full["content"]] == ["", None]


def test_namespaces_and_allowed_tools(server):
    functions = [{"type": "function"} | tool(name) for name in "fg"]
    body = RESPONSES.body() | {
        "tools": [{"type": "namespace", "name": "git", "description": "Git", "tools": functions}]
    }
    response = server.ok(RESPONSES.path, body, '<tool_call>{"name": "git.g"}')
    RESPONSES.read(response)
    assert (response["output"][0]["namespace"], response["output"][0]["name"]) == ("git", "g")

    allowed = [{"type": "function", "namespace": "git", "name": "f"}]
    body["tool_choice"] = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    assert '"git.g"' in server.prompt(RESPONSES.path, body)
    assert [server.allows(f'[{{"name": "git.{name}", "arguments": {{}}}}]') for name in "fg"] == [True, False]
