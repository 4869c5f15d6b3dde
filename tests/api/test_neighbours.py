"""A heavy request does its work in pieces, between which the event loop serves other streams.

The pieces are counted, not timed.
"""

import gc
import json
import threading
import weakref
from collections import Counter

import pytest

from pdspec.api import fields
from pdspec.api.generation import Model
from pdspec.api.live_request import Reply
from pdspec.api.openai.completions import CompletionWriter
from pdspec.balancer import request_state as journey
from pdspec.balancer.worker_client import Link
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated

PADDING = " " * fields._LARGE_BODY_BYTES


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
    parse = fields._parse
    parsing = threading.Event()
    streamed = threading.Event()

    def slow(raw, *args):
        if len(raw) > 100_000:
            parsing.set()
            assert streamed.wait(30)
        return parse(raw, *args)

    monkeypatch.setattr(fields, "_parse", slow)
    heavy = server.send("/generate", generate_body(random_prompt(100_000)))
    assert parsing.wait(30)
    assert len(list(server.stream("/generate", generate_body("a")))[-1]["output_ids"]) == 24
    streamed.set()
    assert "has 100000 tokens" in json.load(heavy.getresponse())["error"]["message"]


@pytest.mark.parametrize(
    "prompt", ["[[1, 2], [3]]", "[ [1] ,\n[2] ]", '["a", "["]', "[1, 2]", "[]", "[[1], 2]", "[[1], [-1]]", "[[1],]"]
)
def test_a_large_body_means_what_a_small_one_does(server, prompt):
    def outcome(padding):
        body = f'{{"prompt": {prompt}, "max_tokens": 2, "temperature": 0}}{padding}'
        status, reply = server.call("/v1/completions", body.encode())
        return status, reply.get("choices") or reply["error"]

    assert outcome(PADDING) == outcome("")


def test_a_long_prompt_of_bad_ids_is_one_error_for_each_form(server, monkeypatch):
    describe = fields._describe
    counts = []
    monkeypatch.setattr(fields, "_describe", lambda error: counts.append(error.error_count()) or describe(error))
    status, reply = server.call("/v1/completions", {"prompt": [1] + [-1] * 1000})
    assert (status, reply["error"]["param"]) == (400, "prompt.1")
    assert counts == [4]


def test_a_batch_is_prepared_sent_and_written_in_pieces(server, calls_by_turn):
    prepared = calls_by_turn(Model, "_choices")
    placed = calls_by_turn(Link, "send")
    written = calls_by_turn(CompletionWriter, "_news")
    server.ok("/v1/completions", {"prompt": [[n % 256] for n in range(300)], "max_tokens": 1})
    assert prepared.total() == written.total() == 300
    assert max(prepared.values()) <= 2
    assert max(written.values()) <= 2
    assert placed[0] <= 64


def test_a_stream_of_large_events_lets_others_in(server, calls_by_turn, monkeypatch):
    monkeypatch.setattr("pdspec.api.responses._BYTES_AT_ONCE", 1000)
    written = calls_by_turn(CompletionWriter, "_news")
    body = {"prompt": "a" * 400, "echo": True, "n": 64, "max_tokens": 1}
    assert len(list(server.stream("/v1/completions", body))) == 64
    assert max(written.values()) <= 4


def test_the_choices_of_a_prompt_hash_it_once(server, monkeypatch):
    block_keys = journey.block_keys
    hashed = []

    def counted(tokens, salt, known):
        keys = block_keys(tokens, salt, known)
        assert keys == block_keys(tokens, salt)
        hashed.append(len(keys) - len(known))
        return keys

    monkeypatch.setattr(journey, "block_keys", counted)
    server.generate(random_prompt(320), 2, n=16)
    assert sum(hashed) == 10


def test_a_finished_batch_is_freed_without_the_collector(server, monkeypatch):
    close = Reply.close
    closed = []
    monkeypatch.setattr(Reply, "close", lambda reply: closed.append(weakref.ref(reply)) or close(reply))
    gc.disable()
    try:
        server.generate(["a", "b"], 2)
        wait_until(lambda: closed and closed[-1]() is None, 10)
    finally:
        gc.enable()
