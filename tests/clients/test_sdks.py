"""OpenAI's and Anthropic's own SDKs, with their stream helpers."""

import json
import re

import anthropic
import openai
import pytest

from tests.clients.weather import ANSWER, GREEDY, KEY, MODEL, NO_CALL, QUESTION, RESULT, TOO_LONG, Place, Weather

ASK = [{"role": "user", "content": QUESTION}]


@pytest.fixture
def gpt(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, _strict_response_validation=True) as client:
        yield client


def test_chat(gpt):
    options = {"model": MODEL, "tools": [openai.pydantic_function_tool(Place, name="get_weather")]}
    options |= {"response_format": Weather, "parallel_tool_calls": False, "extra_body": NO_CALL}
    with gpt.chat.completions.stream(messages=ASK, tool_choice="required", **options) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert call.function.parsed_arguments == Place(city="Paris")
    history = [*ASK, message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert gpt.chat.completions.parse(messages=history, **options).choices[0].message.parsed == ANSWER


def test_responses(gpt):
    options = {"model": MODEL, "tools": [openai.pydantic_function_tool(Place, name="get_weather")]}
    options |= {"text_format": Weather, "parallel_tool_calls": False, "extra_body": NO_CALL}
    with gpt.responses.stream(input=ASK, tool_choice="required", **options) as stream:
        (call,) = stream.get_final_response().output
    assert call.parsed_arguments == Place(city="Paris")
    history = [*ASK, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    with gpt.responses.stream(input=history, **options) as stream:
        *_, last = (event for event in stream if event.type == "response.output_text.delta")
        streamed = stream.get_final_response()
    full = gpt.responses.parse(input=history, **options)
    assert full.output_parsed == streamed.output_parsed == ANSWER
    assert last.snapshot == full.output_text
    assert full.usage.input_tokens_details.cached_tokens > 0.8 * full.usage.input_tokens


def test_a_custom_tool_with_a_grammar(gpt):
    pattern = r'say "[A-Z][a-z]{2,8}"\n'
    tool = {"type": "custom", "name": "run", "format": {"type": "grammar", "syntax": "regex", "definition": pattern}}
    choice = {"type": "custom", "name": "run"}
    with gpt.responses.stream(
        model=MODEL, input=QUESTION, tools=[tool], tool_choice=choice, extra_body=GREEDY
    ) as stream:
        (call,) = stream.get_final_response().output
    assert re.fullmatch(pattern, call.input)


def test_openai_models_and_errors(gpt):
    assert [model.id for model in gpt.models.list()] == [gpt.models.retrieve(MODEL).id] == [MODEL]
    with pytest.raises(openai.BadRequestError) as refusal:
        gpt.responses.create(model=MODEL, input="Hi", previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"


def test_messages(claude):
    tool = {"name": "get_weather", "description": Place.__doc__, "input_schema": Place.model_json_schema()}
    options = {"model": MODEL, "tools": [tool]}
    sampling = {"max_tokens": 100, "extra_body": NO_CALL}
    choice = {"type": "tool", "name": "get_weather"}
    with claude.messages.stream(messages=ASK, tool_choice=choice, **options, **sampling) as stream:
        deltas = [event.partial_json for event in stream if event.type == "input_json"]
        message = stream.get_final_message()
    (call,) = message.content
    assert message.stop_reason == "tool_use"
    assert call.input == json.loads("".join(deltas)) == {"city": "Paris"}

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [*ASK, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    answer = claude.messages.parse(messages=history, output_format=Weather, **options, **sampling)
    assert answer.parsed_output == ANSWER
    counted = claude.messages.count_tokens(messages=history, **options).input_tokens
    assert counted == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    assert answer.usage.cache_read_input_tokens > 0


def test_a_final_assistant_turn_is_continued_up_to_a_stop(claude):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    options = {"model": MODEL, "max_tokens": 20, "stop_sequences": ["7"], "extra_body": GREEDY}
    with claude.messages.stream(messages=messages, **options) as stream:
        assert "".join(stream.text_stream) == " 5, 6, "
        assert stream.get_final_message().stop_sequence == "7"


def test_anthropic_models_and_errors(claude):
    assert [model.id for model in claude.models.list()] == [claude.models.retrieve(MODEL).id] == [MODEL]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(model=MODEL, max_tokens=1, messages=[{"role": "user", "content": TOO_LONG}])
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude.with_options(api_key="wrong").messages.create(model=MODEL, max_tokens=1, messages=ASK)
    assert anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type == "authentication_error"
