"""How right each drafter has been: to calibrate it, for metrics, and to warn of one that has collapsed."""

import enum
from collections.abc import Mapping

import numpy as np

from pdspec._drafts import Calibration, Forest
from pdspec.core.config import MASK_BITS
from pdspec.core.step import Ints
from pdspec.core.worker import Acceptance
from pdspec.spec.monitor import AcceptanceMonitor


class Source(enum.IntEnum):
    """The drafter that made a tree."""

    MODEL = 0
    NGRAM = 1
    FUSED = 2
    AHEAD = 3  # n-grams that were proposed a step early. Metrics count them as NGRAM


class TrackRecord:
    """Arrays have an entry for each of `req_indices`. A step committed the first `counts` of `tokens`."""

    def __init__(self, sampled: Ints, calibrated: bool) -> None:
        """`sampled` is by request index, and the caller keeps it current. Fixed trees are not `calibrated`."""
        self._sampled = sampled
        self._calibrations: dict[Source, Calibration] = {}
        if calibrated:
            self._calibrations = {source: Calibration() for source in Source}
        self._monitor = AcceptanceMonitor()
        self._reached = np.zeros((Source.AHEAD, MASK_BITS - 1), np.int64)  # by source and depth
        self._accepted = np.zeros_like(self._reached)

    def calibrated(self, source: Source, trees: Forest, req_indices: Ints, reorder: bool = True) -> Forest:
        """The trees with corrected acceptance probabilities. With `reorder`, likeliest first again."""
        if not self._calibrations:
            return trees
        return self._calibrations[source].apply(trees, req_indices, self._sampled, reorder)

    def update_calibration(
        self, by_source: Mapping[Source, Forest], req_indices: Ints, tokens: Ints, counts: Ints
    ) -> None:
        """From each drafter's own trees, whether or not they were verified."""
        if not self._calibrations:
            return
        for source, trees in by_source.items():
            self._calibrations[source].observe(trees, req_indices, self._sampled, tokens, counts)

    def count_accepted(
        self, verified: Forest, sources: Ints, req_indices: Ints, num_draft_tokens: Ints, tokens: Ints, counts: Ints
    ) -> None:
        verified.count_accepted(req_indices, num_draft_tokens, tokens, counts, sources, self._reached, self._accepted)

    def watch_for_collapse(self, model_trees: Forest, req_indices: Ints, tokens: Ints, counts: Ints) -> None:
        comparable = (model_trees.sizes(req_indices) > 0) & (counts > 0)
        hits = model_trees.first_tokens(req_indices[comparable]) == tokens[comparable, 0]
        self._monitor.observe(len(hits), int(hits.sum()))

    def acceptance(self) -> tuple[Acceptance, ...]:
        """Any thread may call this."""
        found = []
        for source in (Source.FUSED, Source.MODEL, Source.NGRAM):
            by_depth = zip(self._reached[source].tolist(), self._accepted[source].tolist(), strict=True)
            for depth, (reached, accepted) in enumerate(by_depth, 1):
                if reached:
                    found.append(Acceptance(source.name.lower(), depth, reached, accepted))
        return tuple(found)
