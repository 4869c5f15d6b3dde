"""Real clients, unchanged, against a real model through the split."""

import subprocess
import sys
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.checkpoints import SMOL
from tests.support.cluster import split

ASK = {"model": "any", "temperature": 0, "messages": [{"role": "user", "content": "What is the weather in Paris?"}]}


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
    options = ASK | {
        "temperature": 1,
        "seed": 1,
        "n": 2,
        "max_completion_tokens": 12,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    by_index = sorted(streamed.choices, key=lambda choice: choice.index)
    assert [(c.message.content, c.logprobs.content) for c in by_index] == [
        (c.message.content, c.logprobs.content) for c in whole.choices
    ]
    assert "".join(entry.token for entry in whole.choices[0].logprobs.content) == whole.choices[0].message.content
    assert streamed.usage.prompt_tokens == whole.usage.prompt_tokens < 50
    assert whole.pdspec[0]["transferring_seconds"] > 0 and whole._request_id in whole.id


def test_parse(client):
    reply = client.chat.completions.parse(**ASK, response_format=Weather)
    assert reply.choices[0].message.parsed.city == "Paris"
    assert reply.pdspec[0]["spec_accept_length"] > 1.5


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Weather"}}])
def test_a_tool_call_and_its_result(client, choice):
    options = {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    with client.chat.completions.stream(**ASK, **options, tool_choice=choice) as stream:
        (reply,) = stream.get_final_completion().choices
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Paris")

    history = [
        *ASK["messages"],
        reply.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "21 C"},
    ]
    for choice in ("none", "auto"):
        assert client.chat.completions.create(
            **ASK | {"messages": history}, **options, tool_choice=choice, max_tokens=4
        ).usage.completion_tokens


def test_echo_scores_a_prompt(client):
    (choice,) = client.completions.create(
        model="any", prompt="One, two, three", echo=True, logprobs=1, max_tokens=0
    ).choices
    assert choice.text == "".join(choice.logprobs.tokens) == "One, two, three"
    assert choice.logprobs.token_logprobs[0] is None and choice.logprobs.token_logprobs[-1] > -1
    assert choice.logprobs.text_offset == [0, 3, 4, 8, 9]


def test_errors_have_openais_shape(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**ASK, top_p=7)
    assert (refusal.value.param, refusal.value.type) == ("top_p", "invalid_request_error")


def test_the_terminal_client(cluster):
    command = [sys.executable, "-m", "pdspec", "chat", "--url", cluster.url, "--temperature", "0", "--max-tokens", "12"]
    output = subprocess.run(
        command, input="What is the capital of France?\n", text=True, capture_output=True, check=True
    ).stdout
    assert "Paris" in output and "of guesses accepted]" in output
