"""The trie against a naive model, and the trees that it gives."""

import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdspec._drafts import Forest, Ngrams, Search
from pdspec.core.config import BatchTable, NgramConfig
from pdspec.spec.ngram import NgramDrafter
from tests.support.client import random_prompt


class NaiveTrie:
    """A dictionary of n-grams, least recently used first."""

    def __init__(self, capacity, depth):
        self.capacity = capacity
        self.depth = depth
        self.counts = {}

    def insert(self, tokens, num_learnt):
        """The first `num_learnt` tokens were inserted before."""
        if num_learnt >= len(tokens):
            return
        for start in range(max(0, num_learnt - self.depth + 1), len(tokens)):
            last_end = min(len(tokens), start + self.depth)
            path = [tuple(tokens[start:end]) for end in range(start + 1, last_end + 1)]
            counts = {gram: self.counts.pop(gram, 0) for gram in path}
            for gram in reversed(path):
                if start + len(gram) > num_learnt:
                    counts[gram] += 1
                self.counts[gram] = max(1, counts[gram])

            while len(self.counts) > self.capacity:
                del self.counts[next(iter(self.counts))]

    def accept_prob(self, context, path, windows):
        """The product, along the path, of estimates that each longer match refines."""
        accept_prob = 1.0
        windows = [w for w in windows if w <= len(context) and self.continuations(tuple(context[-w:]))]
        for i, token in enumerate(path):
            estimate = 0.0
            for gram in ((*context[-window:], *path[:i]) for window in windows):
                if gram in self.counts:
                    estimate = (self.counts.get((*gram, token), 0) + 3 * estimate) / (self.continuations(gram) + 3)
            accept_prob *= estimate
        return accept_prob

    def continuations(self, gram):
        return sum(count for other, count in self.counts.items() if other[:-1] == gram)


REQUEST_0 = np.array([0])


def learnt(ngrams):
    assert ngrams.catch_up(10**9)
    return ngrams


def extend(ngrams, tokens):
    """Request 0 gains these tokens."""
    ngrams.extend(REQUEST_0, np.array([tokens], np.int64), np.array([len(tokens)]), True)


def paths(tree):
    found = [()]
    for token, parent in zip(*tree[:2], strict=True):
        found.append((*found[parent], token))
    return found[1:]


texts = st.lists(st.integers(0, 3), max_size=30)


@given(st.lists(texts, max_size=6), st.sampled_from([5, 6, 25, 10_000]), texts, st.booleans())
def test_counts_eviction_and_trees_match_a_naive_model(additions, capacity, prompt, breadth_first):
    ngrams = Ngrams(capacity, 5, 1)
    naive = NaiveTrie(capacity, 5)
    unbounded = NaiveTrie(10**9, 5)
    context = []
    for new in (prompt, *additions):
        if context:
            extend(ngrams, new)
        else:
            ngrams.open(0, new, 0, True)
        for trie in (naive, unbounded):
            trie.insert(context + new, len(context))
        context += new
    assert learnt(ngrams).size() == len(naive.counts) <= capacity
    assert {gram: count for gram in unbounded.counts if (count := ngrams.count(gram))} == naive.counts

    tree = ngrams.propose(REQUEST_0, Search(1, 3, 4, 4, breadth_first, num_draft_tokens=7)).get(0)
    possible = {
        gram[window:]
        for gram in naive.counts
        for window in range(1, min(3, len(context)) + 1)
        if len(gram) > window and gram[:window] == tuple(context[-window:])
    }
    accept_probs = {path: naive.accept_prob(context, path, [1, 2, 3]) for path in possible}
    assert len(set(paths(tree))) == len(tree[0]) == min(7, len(possible))
    assert tree[2] == pytest.approx([accept_probs[path] for path in paths(tree)], rel=1e-4)
    assert tree[2] == sorted(tree[2], reverse=True)
    if not breadth_first:
        assert tree[2] == pytest.approx(sorted(accept_probs.values(), reverse=True)[:7], rel=1e-4)


def test_a_long_text_is_learnt_in_slices_and_each_ngram_counted_once():
    tokens = [token % 4 for token in random_prompt(500)]
    ngrams = Ngrams(10_000, 4, 1)
    naive = NaiveTrie(10_000, 4)
    ngrams.open(0, tokens, 0, False)
    naive.insert(tokens, 0)
    assert {gram: learnt(ngrams).count(gram) for gram in naive.counts} == naive.counts


def test_a_chats_earlier_turns_are_not_learnt_again():
    ngrams = Ngrams(10**6, 18, 1)
    history = list(range(3000))
    for end in (1000, 2000, 3000):
        ngrams.open(0, history[:end], 0, False)
    assert [learnt(ngrams).count(history[start : start + 18]) for start in (0, 500, 1500, 2982)] == [1] * 4


def test_a_response_is_learnt_and_matched_while_a_long_prompt_still_waits():
    ngrams = Ngrams(10**7, 18, 2)
    ngrams.open(1, list(range(100, 3_000_000)), 0, False)
    ngrams.open(0, [1, 2, 3, 1], 0, True)
    assert not ngrams.catch_up(2)
    assert ngrams.propose(REQUEST_0, Search(1, 3, 1, 1, True, num_draft_tokens=2)).get(0)[0] == [2, 3]
    assert not ngrams.count([2_999_999])


def test_a_tree_made_a_step_early_follows_what_the_pending_step_should_commit():
    ngrams = Ngrams(1000, 8, 1)
    pending = Forest(1)
    search = Search(1, 4, 1, 1, True, num_draft_tokens=2)
    ngrams.open(0, [*range(20), 0, 1], 0, True)
    pending.set(0, [2, 3, 99], [0, 1, 2], [0.9, 0.8, 0.7])
    ahead = [
        learnt(ngrams).propose(REQUEST_0, search, pending, np.array([num_draft_tokens])).get(0)
        for num_draft_tokens in range(4)
    ]
    assert [tokens for tokens, _, _ in ahead] == [[3, 4], [4, 5], [5, 6], [5, 6]]
    on_time = ngrams.propose(REQUEST_0, search).get(0)
    assert on_time[2][0] > ahead[0][2][0] > ahead[2][2][0], "each token that is assumed lowers the probabilities"


def taught(**options):
    drafter = NgramDrafter(NgramConfig(**options), max_requests=1, in_order=True)
    for text in ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [1, 2, 6], [9, 2, 7]):
        drafter.add_request(0, [])
        drafter.extend(REQUEST_0, np.array([text]), np.array([len(text)]))
    return drafter


def proposed(drafter, context, batch_size=1, salt=""):
    drafter.add_request(0, context, salt)
    assert drafter.catch_up()
    return set(paths(drafter.propose(REQUEST_0, batch_size).get(0)))


def test_a_salt_sees_only_its_own_text():
    drafter = taught()
    assert proposed(drafter, [2], salt="a") == set()
    assert proposed(drafter, [5, 8, 5], salt="a") == {(8,), (8, 5)}
    assert proposed(drafter, [8], salt="b") == proposed(drafter, [8]) == set()


def test_each_flag_shapes_the_tree():
    assert proposed(taught(nodes=4), [2]) == {(3,), (6,), (7,)}
    assert proposed(taught(nodes=3, match_type="PROB"), [2]) == {(3,), (3, 4)}
    assert proposed(taught(max_breadth=1), [2]) == {(3,), (3, 4), (3, 4, 5)}
    assert proposed(taught(max_window=1, min_breadth=2, max_breadth=9, depth=2), [9, 2]) == {(3,), (7,)}
    assert proposed(taught(min_window=2), [9, 2]) == {(7,)}
    assert proposed(taught(min_window=2), [8, 2]) == set()
    assert proposed(taught(max_window=1, depth=2, capacity=3), [1]) == set()


def test_tables_by_batch_size():
    drafter = taught(nodes_by_batch=BatchTable.parse("0-1|4,2-3|2"), min_window_by_batch=BatchTable.parse("5-9|2"))
    assert [len(proposed(drafter, [2], size)) for size in (1, 2, 3, 4, 5)] == [3, 1, 1, 5, 0]


def test_reset_forgets_queued_inserts_too():
    drafter = taught()
    drafter.add_request(0, random_prompt(20_000))
    drafter.reset()
    assert drafter.catch_up()
    assert drafter._ngrams.size() == 0
    assert proposed(drafter, [2]) == set()


@pytest.mark.parametrize("capacity", [19, 50_000])
def test_a_very_long_prompt_stays_within_capacity(capacity):
    ngrams = Ngrams(capacity, 18, 1)
    ngrams.open(0, random_prompt(100_000), 0, False)
    assert learnt(ngrams).size() == capacity


def test_matching_lets_other_threads_run():
    ngrams = Ngrams(10**6, 18, 1)
    ticks = []
    matching = threading.Event()
    ngrams.open(0, random_prompt(30_000), 0, False)
    learnt(ngrams)

    def tick():
        while matching.is_set():
            ticks.append(time.sleep(0.001))

    matching.set()
    threading.Thread(target=tick).start()
    ngrams.propose(REQUEST_0.repeat(3000), Search(1, 12, 1, 64, False, 63))
    matching.clear()
    assert len(ticks) > 5
