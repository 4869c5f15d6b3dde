"""Counts what the engine does, for metrics."""

import bisect
from dataclasses import dataclass, field

from pdspec.core.worker import STEP_SECONDS


@dataclass(slots=True)
class Tally:
    """Each field is that of core.worker.WorkerStats."""

    decode_steps: int = 0
    decode_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    verified_guesses: int = 0
    draft_depth: int = 0
    guesses_per_request: float = 0.0
    step_counts: list[int] = field(default_factory=lambda: [0] * (len(STEP_SECONDS) + 1))
    step_seconds: float = 0.0

    def step(self, seconds: float) -> None:
        self.step_counts[bisect.bisect_left(STEP_SECONDS, seconds)] += 1
        self.step_seconds += seconds
