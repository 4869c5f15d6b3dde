"""How right each drafter has been: to correct its chances by, for metrics, and to warn of one that has collapsed."""

import enum
from collections.abc import Mapping

import numpy as np

from pdspec._drafts import Calibration, Forest
from pdspec.core.config import MASK_BITS
from pdspec.core.step import Ints
from pdspec.core.worker import Acceptance
from pdspec.spec.monitor import AcceptanceMonitor


class Source(enum.IntEnum):
    MODEL = 0
    NGRAM = 1
    FUSED = 2
    AHEAD = 3  # n-grams that were proposed before the last tokens were known. Metrics count them as NGRAM


class TrackRecord:
    """Arrays have an entry for each of `seats`. A step committed the first `counts` of each row of `tokens`."""

    def __init__(self, sampled: Ints, calibrated: bool) -> None:
        """`sampled` is by seat, and is kept up to date by the caller. Fixed trees are not `calibrated`."""
        self._sampled = sampled
        self._calibrations = {source: Calibration() for source in Source} if calibrated else {}
        self._monitor = AcceptanceMonitor()
        self._reached = np.zeros((Source.AHEAD, MASK_BITS - 1), np.int64)  # by source and depth
        self._accepted = np.zeros_like(self._reached)

    def trusted(self, source: Source, forest: Forest, seats: Ints, rank: bool = True) -> Forest:
        """The trees with corrected chances. With `rank`, likeliest first again."""
        if not self._calibrations:
            return forest
        return self._calibrations[source].apply(forest, seats, self._sampled, rank)

    def judge(self, claims: Mapping[Source, Forest], seats: Ints, tokens: Ints, counts: Ints) -> None:
        """Each drafter's own trees, whether or not they were verified."""
        if self._calibrations:
            for source, forest in claims.items():
                self._calibrations[source].observe(forest, seats, self._sampled, tokens, counts)

    def count(self, verified: Forest, sources: Ints, seats: Ints, guesses: Ints, tokens: Ints, counts: Ints) -> None:
        verified.count_accepted(seats, guesses, tokens, counts, sources, self._reached, self._accepted)

    def monitor(self, model: Forest, seats: Ints, tokens: Ints, counts: Ints) -> None:
        judged = (model.sizes(seats) > 0) & (counts > 0)
        hits = model.first_tokens(seats[judged]) == tokens[judged, 0]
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
