"""Stops, offsets, logprobs and ids, where a token is special or is only part of a character."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdspec.text import offsets
from tests.support.dialects import CHAT, DIALECTS
from tests.support.scripted import Scripted

COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def server():
    return Scripted()


def complete(server, text, **fields):
    """The choice, which must also be what a stream adds up to."""
    body = {"prompt": "Hi"} | fields
    top = tuple(server.tokens("é€", ends=False))
    (choice,) = server.ok(COMPLETIONS, body, text, top)["choices"]
    singly = [[token] for token in server.tokens(text)]
    chunks = [event["choices"][0] for event in server.ok(COMPLETIONS, body | {"stream": True}, singly, top)]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    for name, values in (choice["logprobs"] or {}).items():
        assert [value for chunk in chunks for value in chunk["logprobs"][name]] == values
    return choice


@settings(max_examples=150)
@given(
    pieces=st.lists(st.sampled_from(["a", "é", "<s>", "<pad>"]), max_size=8),
    stops=st.lists(st.lists(st.sampled_from(["a", "é", "<s>"]), min_size=1, max_size=3).map("".join), max_size=3),
    keep=st.booleans(),
)
def test_a_stop_is_found_with_or_without_the_special_tokens_in_it(server, pieces, stops, keep):
    def shown(pieces):
        return "".join(piece for piece in pieces if len(piece) == 1)

    text = "".join(pieces)
    pieces = [piece for piece in pieces if len(piece) == 1 or piece in "".join(stops)]
    expected = shown(pieces)
    for end in range(1, len(pieces) + 1):
        starts = [start for start in range(end) if "".join(pieces[start:end]) in stops]
        starts = starts or [start for start in range(end) if shown(pieces[start:end]) in stops]
        if starts:
            expected = shown(pieces[: end if keep else starts[0]])
            break
    assert complete(server, text, stop=stops, no_stop_trim=keep)["text"] == expected


def test_offsets_point_into_the_text(server):
    choice = complete(server, "é<s>a€b", prompt="<s>€!", echo=True, logprobs=0)
    assert choice["text"] == "<s>€!éa€b"
    assert choice["logprobs"]["text_offset"] == [0, 3, 3, 3, 4, 5, 5, 6, 6, 7, 7, 7, 8, 9]
    as_ids = complete(server, "é<s>a€b", prompt=server.tokens("<s>€!", ends=False), echo=True, logprobs=0)
    assert as_ids == choice


def test_offsets_after_bytes_that_are_no_character():
    pieces = [b"a\xe2", b"b", b"\xc3", b"\xc3", b"\xa9c", b"\xa9", b"d"]
    assert b"".join(pieces).decode(errors="replace") == "a\ufffdb\ufffdéc\ufffdd"
    assert list(map(offsets.Offsets().push, pieces)) == [0, 2, 3, 4, 4, 6, 7]


def test_offsets_of_an_added_bos_and_of_trimmed_spans():
    assert list(offsets.from_spans([(0, 0), (0, 3), (4, 7), (0, 0)])) == [0, 0, 3, 7]


def test_parts_of_characters_are_told_apart_among_top_logprobs(server):
    logprobs = complete(server, "é", logprobs=5)["logprobs"]
    assert logprobs["tokens"] == ["bytes:\\xc3", "bytes:\\xa9", "</s>"]
    assert [len(top) for top in logprobs["top_logprobs"]] == [5, 5, 6]
    assert [top[token] for token, top in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)] == logprobs[
        "token_logprobs"
    ]


def test_tokens_that_are_spelt_alike_go_by_their_ids():
    server = Scripted(marker_tokens=False)  # so the model has more tokens than its tokenizer
    (choice,) = server.ok(COMPLETIONS, {"prompt": "a", "logprobs": 2}, [[261]], top=(260, 261))["choices"]
    assert choice["logprobs"]["top_logprobs"] == [{"token_id:260": -261, "": -262}]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_token_ids_are_returned_on_request(server, dialect):
    dialect = DIALECTS[dialect]
    response = server.ok(dialect.path, dialect.body() | {"return_token_ids": True}, "é<s>")
    assert response["prompt_token_ids"] == list(server.request.tokens)
    assert response.get("choices", [response])[0]["token_ids"] == server.tokens("é<s>")
    assert "token_ids" not in str(server.ok(dialect.path, dialect.body()))


@pytest.mark.parametrize(("path", "body"), [(CHAT.path, CHAT.body()), (COMPLETIONS, {"prompt": "Hi"})])
def test_a_stream_has_each_token_id_once(server, path, body):
    tokens = server.tokens("é<s>")
    events = server.ok(path, body | {"return_token_ids": True, "stream": True}, [[token] for token in tokens])
    choices = [event | event["choices"][0] for event in events]
    assert [token for choice in choices for token in choice.get("token_ids", ())] == tokens
    assert [choice.get("prompt_token_ids") for choice in choices[:2]] == [list(server.request.tokens), None]
