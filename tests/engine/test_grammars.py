"""Whether a constrained request succeeds depends on neither drafts, fail-over nor its neighbours."""

import json
import threading

import pytest
from transformers import AutoTokenizer

from pdspec.sampling.constraint import Constraint, Grammars
from tests.sampling.test_constraint import TIGHT, encode
from tests.support import checkpoints
from tests.support.client import generate_body
from tests.support.cluster import PLAIN, colocated, fixed_tree, split

AMBIGUOUS = 'root ::= s "."\ns ::= s s s | s s | [ab]'


def words(most, tokens=60):
    """llguidance's lexer needs more fuel with each word, and with a real vocabulary comes near its limit."""
    regex = rf"(\w+\s?){{1,{most}}}\."
    return generate_body("Once upon a time", tokens, regex=regex, temperature=1, sampling_seed=1, ignore_eos=False)


def ambiguous(tokens):
    endless = {"logit_bias": {str(encode(".")[0]): -100}, "ignore_eos": False}
    return generate_body("ab" * 9, tokens, ebnf=AMBIGUOUS, temperature=1, sampling_seed=1, **endless)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A small random model with a real tokenizer."""
    folder = tmp_path_factory.mktemp("real-vocabulary")
    tokenizer = AutoTokenizer.from_pretrained(checkpoints.SMOL)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    checkpoints.save(folder, checkpoints.random_model(vocab_size=len(tokenizer), **ids))
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def plain(model):
    with colocated(model, PLAIN) as server:
        yield server


class Gate:
    """Stops the first constraint that passes `tokens` tokens, for the length of a `with` block."""

    def __init__(self, monkeypatch, tokens):
        self._reached = threading.Event()
        self._opened = threading.Event()
        counts = {}
        advance = Constraint.advance

        def gated(constraint, new):
            counts[constraint] = counts.get(constraint, 0) + len(new)
            if counts[constraint] > tokens and not self._reached.is_set():
                self._reached.set()
                self._opened.wait(300)
            advance(constraint, new)

        monkeypatch.setattr(Constraint, "advance", gated)

    def __enter__(self):
        assert self._reached.wait(60)

    def __exit__(self, *error):
        self._opened.set()


def test_a_heavy_grammar_survives_a_fail_over(model, plain, monkeypatch):
    expected = plain.ok("/generate", words(100))["output_ids"]
    assert len(expected) == 60
    gate = Gate(monkeypatch, tokens=30)
    with split(model, PLAIN, counts=(1, 2)) as cluster:
        connection = cluster.send("/generate", words(100))
        with gate:
            workers = cluster.ok("/admin/requests")["requests"][0]["workers"]
            cluster.kill(max(map(cluster.urls.index, workers)))
        assert json.load(connection.getresponse()).get("output_ids") == expected
        assert cluster.metric("failovers_total") == 1


def test_a_heavy_grammar_survives_a_fixed_tree(model, plain):
    expected = plain.ok("/generate", words(130))["output_ids"]
    assert len(expected) == 60
    with colocated(model, f"{fixed_tree(model)} --speculative-algorithm STANDALONE") as server:
        assert server.ok("/generate", words(130))["output_ids"] == expected


def test_a_long_request_does_not_break_its_grammar_for_others(plain):
    before = plain.ok("/generate", words(200, tokens=4))["output_ids"]
    assert len(plain.ok("/generate", words(200) | {"cache_salt": "other"})["output_ids"]) == 60
    assert plain.ok("/generate", words(200, tokens=4))["output_ids"] == before


def test_a_grammar_fails_at_the_same_token_in_every_topology_and_alone(tiny, monkeypatch):
    create = Grammars.__init__
    monkeypatch.setattr(Grammars, "__init__", lambda self, text, vocab_size: create(self, text, vocab_size, TIGHT))
    with colocated(tiny, PLAIN) as server:
        *events, last = server.stream("/generate", ambiguous(200))
        assert "the grammar failed" in last["error"]["message"]
        longest = events[-1]["meta_info"]["completion_tokens"]
        expected = server.ok("/generate", ambiguous(longest))["output_ids"]
    with split(tiny, f"{fixed_tree(tiny)} --speculative-algorithm STANDALONE,NGRAM") as cluster:
        status, response = cluster.call("/generate", ambiguous(longest + 1))
        assert (status, response["error"]["message"]) == (500, last["error"]["message"])
        assert cluster.ok("/generate", ambiguous(longest))["output_ids"] == expected


@pytest.mark.parametrize("drafter", ["NONE", "NGRAM", "STANDALONE"])
def test_neighbours_get_tokens_while_a_grammar_is_stuck(tiny, monkeypatch, drafter):
    neighbours = [generate_body("a"), generate_body("a", regex="[a-z]{9}", ignore_eos=False)]
    with colocated(tiny, f"{fixed_tree(tiny)} --speculative-algorithm {drafter}") as server:
        expected = [response["output_ids"] for response in server.all_at_once([ambiguous(24), *neighbours])]
        gate = Gate(monkeypatch, tokens=5)
        connection = server.send("/generate", ambiguous(24))
        with gate:
            responses = server.all_at_once(neighbours)
        stuck = json.load(connection.getresponse())
    assert [response["output_ids"] for response in (stuck, *responses)] == expected
