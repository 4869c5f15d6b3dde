"""Tells the budget what some of the draft model's trees would have yielded at each depth."""

import numpy as np

from pdspec._drafts import Forest
from pdspec.core.step import Entries, Flags, Ints
from pdspec.spec.budget import Budget
from pdspec.spec.record import Source, TrackRecord

NO_REQUESTS: Ints = np.zeros(0, np.int64)

_SAMPLES_AT_ONCE = 8


class AcceptanceSampler:
    """Requests are chosen as a step is launched, and sampled at the first proposal after it is read.

    Only then are there both the new trees and the n-grams to fuse them with.
    """

    def __init__(self, budget: Budget, record: TrackRecord, max_draft_tokens: int) -> None:
        self._budget = budget
        self._record = record
        self._max_draft_tokens = max_draft_tokens
        self._due = NO_REQUESTS

    @property
    def due(self) -> bool:
        return bool(len(self._due))

    def choose(self, entries: Entries) -> Ints:
        """The requests of a step whose next trees are to be sampled."""
        if not self._budget.sampling_acceptance:
            return NO_REQUESTS
        return entries.req_indices[entries.next_tree_size > 0][:_SAMPLES_AT_ONCE]

    def trees_grown(self, req_indices: Ints) -> None:
        """The step for which these were chosen has been read."""
        self._due = req_indices

    def sample(self, model_trees: Forest, ngram_trees: Forest | None, running: Flags) -> None:
        """`running` is by request index."""
        due = self._due
        self._due = NO_REQUESTS
        if not len(due):
            return
        req_indices = due[running[due] & (model_trees.sizes(due) > 0)]
        if not len(req_indices):
            return
        most = self._max_draft_tokens
        depths = self._budget.depths
        calibrated = self._record.calibrated
        accept_probs = np.zeros((len(req_indices), 1 + len(depths), most), np.float32)
        with_ngrams = NO_REQUESTS
        if ngram_trees is not None:
            ngram_trees = calibrated(Source.NGRAM, ngram_trees, req_indices)
            with_ngrams = req_indices[ngram_trees.sizes(req_indices) > 0]
            accept_probs[:, 0] = ngram_trees.accept_probs(req_indices, most)

        full_trees = calibrated(Source.MODEL, model_trees, req_indices)
        for column, depth in enumerate(depths, 1):
            trees = full_trees.cut(req_indices, depth)
            if ngram_trees is not None and len(with_ngrams):
                fused = trees.fuse(ngram_trees, with_ngrams, most)
                trees.copy(calibrated(Source.FUSED, fused, with_ngrams), with_ngrams)
            accept_probs[:, column] = trees.accept_probs(req_indices, most)
        self._budget.add_acceptance_samples(accept_probs)
