"""Notices a draft model that has stopped being right. Nothing else would: the text stays correct."""

import logging

log = logging.getLogger(__name__)

# In steps. The first window ends before the budget can turn off a draft that is never right.
_FIRST_WINDOW = 32
_WINDOW = 256

_COLLAPSED_RATE = 0.1
_RECOVERED_RATE = 0.2


class AcceptanceMonitor:
    """Follows how often the draft model's likeliest token is right, whether or not it is verified."""

    def __init__(self) -> None:
        self._steps = 0
        self._hits = 0
        self._window = _FIRST_WINDOW
        self._warned = False

    def observe(self, steps: int, hits: int) -> None:
        """Each request of a batch counts as a step."""
        self._steps += steps
        self._hits += hits
        if self._steps < self._window:
            return
        rate = self._hits / self._steps
        if self._warned:
            self._warned = rate < _RECOVERED_RATE
        elif rate < _COLLAPSED_RATE:
            self._warned = True
            log.warning(
                "Acceptance has collapsed: the first draft token was right in %.0f%% of the last %d steps. "
                "Responses are still correct, but slower. Try `pdspec check-draft` with this target and draft.",
                100 * rate,
                self._steps,
            )
        self._steps = 0
        self._hits = 0
        self._window = _WINDOW
