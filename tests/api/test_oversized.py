"""An oversized body is refused after little work, and one that fits never is. Nothing here is timed."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdspec.api import large_json, parsing, threads
from pdspec.api.fields import Body
from pdspec.api.large_json import MAX_VALUES, LargeDecoder
from pdspec.core.config import ModelSource
from pdspec.loader.tokenizer import load_text_assets
from pdspec.text import lengths
from pdspec.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOL
from tests.support.client import generate_body, wait_until
from tests.support.cluster import PLAIN, colocated
from tests.support.raw_client import connect, post_head, read_response

MIB = 1 << 20
FULL = 16 * MIB - 1024
CONTEXT = 131_072
PROSE = "It was late in the day when the ferry came in, and few of us were left on the quay. "


def fill(unit, size=FULL):
    return unit * (size // len(unit.encode()))


def repeated(name, item, size=FULL):
    return f'{{"{name}": [{fill(item + ",", size)}{item}]}}'.encode()


def refusal(server, path, body):
    status, response = server.call(path, body)
    assert status == 400
    return response["error"]


@pytest.fixture(scope="module")
def server(tiny):
    with colocated(tiny, PLAIN) as server:
        yield server


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(load_text_assets(ModelSource(SMOL), ModelSource(SMOL), None))


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that is tokenised."""
    encode = Tokenizer.encode
    sizes = []

    def counted(tokenizer, text, *args, **options):
        sizes.append(len(text))
        return encode(tokenizer, text, *args, **options)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    return sizes


@pytest.fixture
def built(monkeypatch):
    """The length of each run of numbers that is parsed."""
    parse_slice = large_json._parse_slice
    sizes = []

    def counted(*args):
        numbers = parse_slice(*args)
        sizes.append(len(numbers))
        return numbers

    monkeypatch.setattr(large_json, "_parse_slice", counted)
    return sizes


@pytest.mark.parametrize(
    ("unit", "size", "most"),
    [
        (PROSE, FULL, 0),
        (" ", FULL, 0),
        ("1234567890", FULL, 0),
        ("😀🚀🌍", FULL, 0),
        (" ", 10 * MIB, 20_000),
        (PROSE, MIB, 600_000),
    ],
    ids=["prose", "spaces", "digits", "emoji", "fewer spaces", "less prose"],
)
def test_a_text_far_over_the_context_is_hardly_tokenised(smol, tokenised, unit, size, most):
    assert smol.encode_within(fill(unit, size), True, CONTEXT) is None
    assert sum(tokenised) <= most


@pytest.mark.parametrize(
    "unit", [PROSE, " ", "\n" + " " * 80, "#", " responsibilities", "<|endoftext|>", "e\u0301 ", "😀", "─", "7"]
)
def test_a_text_that_just_fits_has_the_ids_of_one_pass(smol, monkeypatch, unit):
    monkeypatch.setattr(lengths, "_PIECE_CHARACTERS", 1009)  # so that cuts fall everywhere in a token
    monkeypatch.setattr("pdspec.text.tokenizer._UNCHECKED_BYTES_PER_TOKEN", 0)
    text = fill(unit, 40_000)
    ids = smol.encode(text, True)
    assert smol.encode_within(text, True, len(ids)) == ids


def test_a_usual_long_prompt_is_tokenised_once(smol, tokenised):
    text = fill(PROSE, 100_000)
    assert smol.encode_within(text, True, 32_768)
    assert tokenised == [len(text)]


@pytest.mark.parametrize(
    ("path", "make_body"),
    [
        ("/generate", lambda text: {"text": text}),
        ("/v1/completions", lambda text: {"prompt": ["a", text]}),
        ("/v1/chat/completions", lambda text: {"messages": [{"role": "user", "content": text}]}),
        ("/v1/responses", lambda text: {"input": text}),
        ("/v1/messages", lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 1}),
        ("/v1/messages/count_tokens", lambda text: {"messages": [{"role": "user", "content": text}]}),
        ("/tokenize", lambda text: {"prompt": text}),
    ],
)
def test_every_route_refuses_a_huge_text_without_tokenising_it(server, tokenised, path, make_body):
    error = refusal(server, path, make_body(fill(PROSE, 2 * MIB)))
    assert "is longer than the model's context length (512 tokens)" in error["message"]
    assert sum(tokenised) < 1000


@pytest.mark.parametrize(
    ("path", "field"), [("/generate", "input_ids"), ("/v1/completions", "prompt"), ("/detokenize", "tokens")]
)
def test_millions_of_ids_are_refused_with_few_parsed(server, built, path, field):
    for size in (2_500_000, 15 * MIB):
        assert refusal(server, path, repeated(field, "-100", size))["param"] == f"{field}.0"
    error = refusal(server, path, repeated(field, "1", 2_000_000))
    assert error["code"] == "context_length_exceeded"
    assert "(1000001 tokens)" in error["message"]
    assert sum(built) < 20_000


def test_a_batch_may_have_more_ids_than_one_prompt(server):
    body = generate_body([[1] * 400] * 500 + [[1, -1]])
    assert refusal(server, "/generate", body)["param"] == "input_ids.500.1"


@pytest.mark.parametrize(("field", "item"), [("prompt", "[]"), ("unknown", '{"a":{}}'), ("user", "0")])
def test_millions_of_tiny_values_are_refused(server, field, item):
    error = refusal(server, "/v1/completions", repeated(field, item))
    assert error["message"] == f"{field}: takes the body over the limit of {MAX_VALUES} JSON values"


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a,]["\\😀', max_size=3)
_VALUES = st.recursive(
    _SCALARS | st.lists(st.integers(), max_size=12),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["prompt", "a", "]"]), inner),
)


@given(_VALUES, st.integers(0, 1000), st.sampled_from(["", "", ",", "]", "[", '"', " ", "-"]))
def test_a_large_body_is_decoded_as_a_small_one_is(value, position, damage):
    def outcome(load):
        try:
            return load()
        except json.JSONDecodeError:
            return "not JSON"

    text = json.dumps(value)
    position %= len(text)
    raw = bytearray((text[:position] + damage + text[position:]).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_json, "_SLICE_CHARACTERS", 3)
        assert outcome(lambda: LargeDecoder(100).load(raw)) == outcome(lambda: json.loads(raw))


def test_a_length_over_the_limit_is_refused_before_the_body_comes(server):
    with connect(server, post_head("/generate", 17 * MIB)) as sock:
        status, body = read_response(sock)
    assert (status, json.loads(body)["error"]["param"]) == (400, "body")


def test_a_chunked_body_is_refused_at_the_limit(server):
    chunk = b"100000\r\n" + b" " * MIB + b"\r\n"
    with connect(server, b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + chunk * 17) as sock:
        assert b"is over the limit" in read_response(sock)[1]


def test_huge_bodies_wait_or_are_turned_away_while_others_are_served(server, monkeypatch):
    huge = generate_body(fill(PROSE, 2 * MIB))
    monkeypatch.setattr(parsing, "_MAX_HELD_BYTES", 5 * MIB)
    hold = parsing.BodyReader._hold
    readers = []
    monkeypatch.setattr(parsing.BodyReader, "_hold", lambda reader, size: readers.append(reader) or hold(reader, size))
    release = threading.Event()
    threads._HUGE_THREAD.submit(release.wait, 30)
    try:
        with ThreadPoolExecutor(2) as pool:
            waiting = [pool.submit(server.call, "/generate", huge) for _ in range(2)]
            wait_until(lambda: readers and readers[0]._held_bytes == 2 * len(json.dumps(huge)))
            assert server.call("/generate", huge)[0] == 429
            assert len(server.ids("a short one", 2)) == 2
            assert server.ok("/generate", generate_body("a", 2) | {"unknown": "a" * 300_000})
            assert not any(call.done() for call in waiting)
            release.set()
            assert [call.result()[0] for call in waiting] == [400, 400]
    finally:
        release.set()
    assert readers[0]._held_bytes == 0


def test_large_bodies_are_read_one_chunk_to_a_pass_of_the_event_loop():
    passes = 0
    read_in = []

    async def stream():
        yield b"{}" + b" " * (300 << 10)
        for _ in range(20):
            read_in.append(passes)
            yield b" "

    async def read_six():
        nonlocal passes
        reader = parsing.BodyReader(lambda: CONTEXT, lambda: False)
        reads = asyncio.gather(*(reader.read(SimpleNamespace(headers={}, stream=stream), Body) for _ in range(6)))
        while not reads.done():
            passes += 1
            await asyncio.sleep(0)
        await reads

    asyncio.run(read_six())
    assert len(set(read_in)) == 6 * 20


def test_a_huge_conversation_is_refused_before_rendering_or_rendered_off_the_threads_of_short_ones(server, monkeypatch):
    render = Tokenizer.render
    names = []

    def noted(*args, **variables):
        names.append(threading.current_thread().name)
        return render(*args, **variables)

    monkeypatch.setattr(Tokenizer, "render", noted)
    refusal(server, "/v1/chat/completions", {"messages": [{"role": "user", "content": fill(PROSE, 2 * MIB)}]})
    assert not names
    refusal(server, "/v1/chat/completions", {"messages": [{"role": "assistant", "content": fill(PROSE, 2 * MIB)}]})
    assert names[-1].startswith("huge")


def test_a_huge_run_of_spaces_is_not_counted_beyond_the_context(server, monkeypatch):
    limits = []
    monkeypatch.setattr(Tokenizer, "encode_within", lambda _, text, special, limit: limits.append(limit))
    for size in (100, 5 * MIB):
        for path in ("/tokenize", "/v1/messages/count_tokens"):
            refusal(server, path, {"messages": [{"role": "user", "content": " " * size}]})
    assert limits == [1024, 1024, 512, 512]
