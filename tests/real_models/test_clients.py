"""Real clients, unchanged, against a real model through the split."""

import subprocess
import sys
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.checkpoints import SMOL
from tests.support.cluster import split

CHAT = {"model": "any", "temperature": 0, "messages": [{"role": "user", "content": "What is the weather in Paris?"}]}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    celsius: bool


@pytest.fixture(scope="module")
def cluster():
    with split(SMOL, "--threads 2 --no-speculative-adaptive --speculative-num-draft-tokens 5") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_streaming_with_choices_and_logprobs(client):
    options = CHAT | {
        "temperature": 1,
        "seed": 1,
        "n": 2,
        "max_completion_tokens": 12,
        "logprobs": True,
        "top_logprobs": 2,
    }
    full = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    by_index = sorted(streamed.choices, key=lambda choice: choice.index)
    for from_stream, from_body in zip(by_index, full.choices, strict=True):
        assert from_stream.message.content == from_body.message.content
        assert from_stream.logprobs.content == from_body.logprobs.content
    assert "".join(entry.token for entry in full.choices[0].logprobs.content) == full.choices[0].message.content
    assert streamed.usage.prompt_tokens == full.usage.prompt_tokens < 50
    assert full.pdspec[0]["transferring_seconds"] > 0 and full._request_id in full.id


def test_parse(client):
    response = client.chat.completions.parse(**CHAT, response_format=Weather)
    assert response.choices[0].message.parsed.city == "Paris"
    assert response.pdspec[0]["spec_accept_length"] > 1.5


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Weather"}}])
def test_a_tool_call_and_its_result(client, choice):
    options = {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    with client.chat.completions.stream(**CHAT, **options, tool_choice=choice) as stream:
        (completion,) = stream.get_final_completion().choices
    (call,) = completion.message.tool_calls
    assert (completion.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Paris")

    history = [
        *CHAT["messages"],
        completion.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "21 C"},
    ]
    for choice in ("none", "auto"):
        body = CHAT | options | {"messages": history, "tool_choice": choice, "max_tokens": 4}
        assert client.chat.completions.create(**body).usage.completion_tokens


def test_echo_gives_a_prompts_logprobs(client):
    options = {"echo": True, "logprobs": 1, "max_tokens": 0}
    (choice,) = client.completions.create(model="any", prompt="One, two, three", **options).choices
    assert choice.text == "".join(choice.logprobs.tokens) == "One, two, three"
    assert choice.logprobs.token_logprobs[0] is None and choice.logprobs.token_logprobs[-1] > -1
    assert choice.logprobs.text_offset == [0, 3, 4, 8, 9]


def test_errors_have_openais_shape(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**CHAT, top_p=7)
    assert (refusal.value.param, refusal.value.type) == ("top_p", "invalid_request_error")


def test_the_terminal_client(cluster):
    command = [sys.executable, "-m", "pdspec", "chat", "--url", cluster.url, "--temperature", "0", "--max-tokens", "12"]
    question = "What is the capital of France?\n"
    output = subprocess.run(command, input=question, text=True, capture_output=True, check=True).stdout
    assert "Paris" in output and "of draft tokens accepted]" in output
