"""A heavy request is handled in pieces, between which the event loop serves other streams.

The pieces are counted, not timed.
"""

import gc
import json
import threading
import weakref
from collections import Counter

import pytest

from pdspec.api import parsing
from pdspec.api.generation import ServedModel
from pdspec.api.live_request import LiveRequest
from pdspec.api.openai.chat import ChatWriter
from pdspec.api.openai.completions import CompletionWriter
from pdspec.balancer import request_state
from pdspec.balancer.worker_client import WorkerClient
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated

PADDING = " " * parsing._LARGE_BODY_BYTES


@pytest.fixture(scope="module")
def server(tiny):
    with colocated(tiny, PLAIN) as server:
        yield server


@pytest.fixture
def calls_by_turn(server, monkeypatch):
    """Given a method, gives the count of its calls in each turn of the event loop."""

    def watch(owner, name):
        counts = Counter()
        turn = 0
        method = getattr(owner, name)

        def end_turn():
            nonlocal turn
            turn += 1

        def counted(*args):
            if not counts[turn]:
                server._loop.call_soon(end_turn)
            counts[turn] += 1
            return method(*args)

        monkeypatch.setattr(owner, name, counted)
        return counts

    return watch


def test_a_stream_flows_while_a_large_body_is_parsed(server, monkeypatch):
    parse = parsing._parse_large
    began = threading.Event()
    streamed = threading.Event()

    def slow(raw, *args):
        began.set()
        assert streamed.wait(30)
        return parse(raw, *args)

    monkeypatch.setattr(parsing, "_parse_large", slow)
    heavy = server.send("/generate", generate_body(random_prompt(100_000)))
    assert began.wait(30)
    assert len(list(server.stream("/generate", generate_body("a")))[-1]["output_ids"]) == 24
    streamed.set()
    assert "(100000 tokens)" in json.load(heavy.getresponse())["error"]["message"]


@pytest.mark.parametrize(
    "prompt", ["[[1, 2], [3]]", "[ [1] ,\n[2] ]", '["a", "["]', "[1, 2]", "[]", "[[1], 2]", "[[1], [-1]]", "[[1],]"]
)
def test_a_large_body_means_what_a_small_one_does(server, prompt):
    def result(padding):
        body = f'{{"prompt": {prompt}, "max_tokens": 2, "temperature": 0}}{padding}'
        status, response = server.call("/v1/completions", body.encode())
        return status, response.get("choices") or response["error"]

    assert result(PADDING) == result("")


def test_a_long_prompt_of_bad_ids_is_one_error_for_each_form(server, monkeypatch):
    describe = parsing._describe
    counts = []
    monkeypatch.setattr(parsing, "_describe", lambda error: counts.append(error.error_count()) or describe(error))
    status, response = server.call("/v1/completions", {"prompt": [1] + [-1] * 1000})
    assert (status, response["error"]["param"]) == (400, "prompt.1")
    assert counts == [4]


def test_a_batch_is_prepared_sent_and_written_in_pieces(server, calls_by_turn, monkeypatch):
    monkeypatch.setattr("pdspec.api.encoding._BYTES_AT_ONCE", 1000)
    prepared = calls_by_turn(ServedModel, "_choices")
    placed = calls_by_turn(WorkerClient, "send")
    written = calls_by_turn(CompletionWriter, "_delta")
    server.ok("/v1/completions", {"prompt": [[n % 256] for n in range(300)], "max_tokens": 1})
    assert prepared.total() == written.total() == 300
    assert max(prepared.values()) <= 2
    assert max(written.values()) <= 20
    assert placed[0] <= 64


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompts_logprobs_are_written_in_pieces(server, calls_by_turn, stream):
    written = calls_by_turn(CompletionWriter, "_top_logprobs")
    body = {"prompt": "a" * 450, "echo": True, "logprobs": 20, "max_tokens": 1}
    (response,) = server.stream("/v1/completions", body) if stream else [server.ok("/v1/completions", body)]
    lists = response["choices"][0]["logprobs"]
    assert {len(items) for items in lists.values()} == {written.total()}
    assert lists["text_offset"][-3:] == [448, 449, 450]
    assert max(written.values()) < 100


def test_a_long_chats_logprobs_are_written_in_pieces(server, calls_by_turn):
    written = calls_by_turn(ChatWriter, "_describe_logprob")
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200, "ignore_eos": True}
    response = server.ok("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 20})
    assert len(response["choices"][0]["logprobs"]["content"]) == written.total() == 200
    assert max(written.values()) < 50


def test_a_stream_of_large_events_lets_others_in(server, calls_by_turn, monkeypatch):
    monkeypatch.setattr("pdspec.api.responses._BYTES_AT_ONCE", 1000)
    written = calls_by_turn(CompletionWriter, "_delta")
    body = {"prompt": "a" * 400, "echo": True, "n": 64, "max_tokens": 1}
    assert len(list(server.stream("/v1/completions", body))) == 64
    assert max(written.values()) <= 4


def test_the_choices_of_a_prompt_hash_it_once(server, monkeypatch):
    block_keys = request_state.block_keys
    hashed = []

    def counted(tokens, salt, prefix_keys, images):
        keys = block_keys(tokens, salt, prefix_keys, images)
        assert keys == block_keys(tokens, salt)
        hashed.append(len(keys) - len(prefix_keys))
        return keys

    monkeypatch.setattr(request_state, "block_keys", counted)
    server.generate(random_prompt(320), 2, n=16)
    assert sum(hashed) == 10


def test_a_finished_batch_is_freed_without_the_collector(server, monkeypatch):
    close = LiveRequest.close
    closed = []
    monkeypatch.setattr(LiveRequest, "close", lambda live: closed.append(weakref.ref(live)) or close(live))
    gc.disable()
    try:
        server.generate(["a", "b"], 2)
        wait_until(lambda: closed and closed[-1]() is None, 10)
    finally:
        gc.enable()
