"""The trie against a naive model, and the trees that it gives."""

import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdspec._ngram import Corpus
from pdspec.core.config import BatchTable, NgramConfig
from pdspec.drafting.ngram import NgramDrafter
from tests.support.client import random_prompt


class NaiveTrie:
    """A dictionary of n-grams, least recently used first."""

    def __init__(self, capacity, depth):
        self.capacity, self.depth, self.counts = capacity, depth, {}

    def insert(self, tokens, known):
        for start in range(max(0, known - self.depth + 1), len(tokens) if known < len(tokens) else 0):
            path = [tuple(tokens[start:end]) for end in range(start + 1, min(len(tokens), start + self.depth) + 1)]
            counts = {gram: self.counts.pop(gram, 0) for gram in path}
            for gram in reversed(path):
                self.counts[gram] = max(1, counts[gram] + (start + len(gram) > known))

            while len(self.counts) > self.capacity:
                del self.counts[next(iter(self.counts))]

    def chance(self, context, path, windows):
        """The product, along the path, of estimates that each longer match refines."""
        chance = 1.0
        windows = [w for w in windows if w <= len(context) and self.continuations(tuple(context[-w:]))]
        for i, token in enumerate(path):
            estimate = 0.0
            for gram in ((*context[-window:], *path[:i]) for window in windows):
                if gram in self.counts:
                    estimate = (self.counts.get((*gram, token), 0) + 3 * estimate) / (self.continuations(gram) + 3)
            chance *= estimate
        return chance

    def continuations(self, gram):
        return sum(count for other, count in self.counts.items() if other[:-1] == gram)


def paths(tree):
    found = [()]
    for token, parent in zip(*tree[:2], strict=True):
        found.append((*found[parent], token))
    return found[1:]


texts = st.lists(st.integers(0, 3), max_size=30)


@given(
    st.lists(st.tuples(texts, st.integers(0, 10)), max_size=6),
    st.sampled_from([5, 6, 25, 10_000]),
    texts,
    st.booleans(),
)
def test_counts_eviction_and_trees_match_a_naive_model(inserts, capacity, context, breadth_first):
    corpus, naive, ever = Corpus(capacity, 5), NaiveTrie(capacity, 5), NaiveTrie(10**9, 5)
    for tokens, known in inserts:
        for trie in (corpus, naive, ever):
            trie.insert(tokens, known)
    corpus.synchronize()
    assert corpus.size() == len(naive.counts) <= capacity
    assert {gram: count for gram in ever.counts if (count := corpus.count(gram))} == naive.counts

    (tree,) = corpus.match([context], 1, 3, 4, 4, breadth_first, guesses=7)
    possible = {
        gram[window:]
        for gram in naive.counts
        for window in range(1, min(3, len(context)) + 1)
        if len(gram) > window and gram[:window] == tuple(context[-window:])
    }
    chances = {path: naive.chance(context, path, [1, 2, 3]) for path in possible}
    assert len(set(paths(tree))) == len(tree[0]) == min(7, len(possible))
    assert tree[2] == pytest.approx([chances[path] for path in paths(tree)], rel=1e-4)
    assert tree[2] == sorted(tree[2], reverse=True)
    if not breadth_first:
        assert tree[2] == pytest.approx(sorted(chances.values(), reverse=True)[:7], rel=1e-4)


@given(texts, st.lists(st.integers(1, 5), min_size=30, max_size=30))
def test_learning_step_by_step_counts_each_ngram_once(tokens, steps):
    drafter, naive, length = NgramDrafter(NgramConfig(max_window=2, depth=4, capacity=1000)), NaiveTrie(1000, 4), 0
    for step in steps:
        new = len(tokens[length : length + step])
        length += new
        drafter.learn(tokens[:length], new)
    naive.insert(tokens, 0)
    drafter._corpus.synchronize()
    assert {gram: drafter._corpus.count(gram) for gram in naive.counts} == naive.counts


def taught(**options):
    drafter = NgramDrafter(NgramConfig(**options))
    for text in ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [1, 2, 6], [9, 2, 7]):
        drafter.learn(text, len(text))
    return drafter


def guesses(drafter, context, batch=1):
    tree = drafter.propose([context] * batch)[0]
    return set(paths((tree.tokens, tree.parents)))


def test_each_flag_shapes_the_tree():
    assert guesses(taught(nodes=4), [2]) == {(3,), (6,), (7,)}
    assert guesses(taught(nodes=3, match_type="PROB"), [2]) == {(3,), (3, 4)}
    assert guesses(taught(max_breadth=1), [2]) == {(3,), (3, 4), (3, 4, 5)}
    assert guesses(taught(max_window=1, min_breadth=2, max_breadth=9, depth=2), [9, 2]) == {(3,), (7,)}
    assert guesses(taught(min_window=2), [9, 2]) == {(7,)}
    assert guesses(taught(min_window=2), [8, 2]) == set()
    assert guesses(taught(max_window=1, depth=2, capacity=3), [1]) == set()


def test_tables_by_batch_size():
    drafter = taught(nodes_by_batch=BatchTable.parse("0-1|4,2-3|2"), min_window_by_batch=BatchTable.parse("5-9|2"))
    assert [len(guesses(drafter, [2], batch)) for batch in (1, 2, 3, 4, 5)] == [3, 1, 1, 5, 0]


def test_reset_forgets_queued_inserts_too():
    drafter = taught()
    drafter.learn(random_prompt(20_000), 20_000)
    drafter.reset()
    assert guesses(drafter, [2]) == set()
    assert drafter._corpus.size() == 0


@pytest.mark.parametrize("capacity", [19, 50_000])
def test_a_very_long_prompt_stays_within_capacity(capacity):
    corpus = Corpus(capacity, 18)
    corpus.insert(random_prompt(100_000))
    corpus.synchronize()
    assert corpus.size() == capacity


def test_matching_lets_other_threads_run():
    corpus, ticks, matching = Corpus(10**6, 18), [], threading.Event()
    corpus.insert(random_prompt(30_000))
    corpus.synchronize()

    def tick():
        while matching.is_set():
            ticks.append(time.sleep(0.001))

    matching.set()
    threading.Thread(target=tick).start()
    corpus.match([[1]] * 3000, 1, 12, 1, 64, False, 63)
    matching.clear()
    assert len(ticks) > 5
