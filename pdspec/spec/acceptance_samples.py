"""Tells the budget what some of the draft model's trees would have yielded at each depth."""

import numpy as np

from pdspec._drafts import Forest
from pdspec.core.step import Entries, Flags, Ints
from pdspec.spec.budget import Budget
from pdspec.spec.record import Source, TrackRecord

NO_REQUESTS: Ints = np.zeros(0, np.int64)

_SAMPLES_AT_ONCE = 4


class AcceptanceSampler:
    """Requests are chosen as a step is launched, and sampled at the first proposal after it is read.

    Only then are there both the new trees and the n-grams to fuse them with.
    """

    def __init__(self, budget: Budget, record: TrackRecord, max_draft_tokens: int) -> None:
        self._budget = budget
        self._record = record
        self._max_draft_tokens = max_draft_tokens
        self._due = NO_REQUESTS
        self._depth = 0

    def choose(self, entries: Entries) -> Ints:
        """The requests of a step whose next trees are to be sampled."""
        if not self._budget.sampling_acceptance:
            return NO_REQUESTS
        return entries.req_indices[entries.next_tree_size > 0][:_SAMPLES_AT_ONCE]

    def trees_grown(self, req_indices: Ints, depth: int) -> None:
        """The step for which these were chosen has been read."""
        self._due = req_indices
        self._depth = depth

    def sample(self, model_trees: Forest, ngram_trees: Forest | None, running: Flags) -> None:
        """`running` is by request index."""
        due = self._due
        self._due = NO_REQUESTS
        if not len(due):
            return
        req_indices = due[running[due] & (model_trees.sizes(due) > 0)]
        if ngram_trees is None:
            ngram_trees = Forest(due.max() + 1)
        calibrated = self._record.calibrated
        ngram_trees = calibrated(Source.NGRAM, ngram_trees, req_indices)
        with_ngrams = req_indices[ngram_trees.sizes(req_indices) > 0]

        by_depth = {0: ngram_trees}
        for depth in range(1, self._depth + 1):
            trees = calibrated(Source.MODEL, model_trees.cut(req_indices, depth), req_indices)
            fused = trees.fuse(ngram_trees, with_ngrams, self._max_draft_tokens)
            trees.copy(calibrated(Source.FUSED, fused, with_ngrams), with_ngrams)
            by_depth[depth] = trees
        for req_index in req_indices.tolist():
            accept_probs = {depth: trees.get(req_index)[2] for depth, trees in by_depth.items()}
            self._budget.add_acceptance_sample(accept_probs)
