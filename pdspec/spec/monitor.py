"""Notices a draft model that has stopped being right. Nothing else would: the text stays correct."""

import logging

log = logging.getLogger(__name__)

_FIRST_WINDOW, _WINDOW = 32, 256  # steps. The first ends before the budget can rest a draft that is never right
_COLLAPSED, _RECOVERED = 0.1, 0.2


class AcceptanceMonitor:
    """Scores the draft model's best first guess, whether or not the budget had it verified."""

    def __init__(self) -> None:
        self._steps = self._hits = 0
        self._window = _FIRST_WINDOW
        self._warned = False

    def observe(self, steps: int, hits: int) -> None:
        """Each request of a batch counts as a step."""
        self._steps += steps
        self._hits += hits
        if self._steps < self._window:
            return
        rate = self._hits / self._steps
        if rate < _COLLAPSED and not self._warned:
            log.warning(
                "Acceptance has collapsed: the draft's first guess was right in %.0f%% of the last %d steps. Answers "
                "are still correct, but slower. Try `pdspec check-draft` with this target and draft.",
                *(100 * rate, self._steps),
            )
        self._warned = rate < (_RECOVERED if self._warned else _COLLAPSED)
        self._steps, self._hits, self._window = 0, 0, _WINDOW
