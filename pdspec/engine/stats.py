"""Counts what the engine does, for metrics."""

import bisect
from dataclasses import dataclass, field

from pdspec.core.step import Phase, SchedulerOutput
from pdspec.core.worker import STEP_SECONDS
from pdspec.engine.work import DecodeWork, PromptWork
from pdspec.scheduling.steps import Committed


@dataclass
class EngineStats:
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
    work_seconds: float = 0.0
    stream_seconds: float = 0.0

    def __post_init__(self) -> None:
        self._decode_work = DecodeWork()
        self._prompt_work = PromptWork()

    def step(self, scheduler_output: SchedulerOutput, committed: Committed, seconds: float) -> None:
        self.step_counts[bisect.bisect_left(STEP_SECONDS, seconds)] += 1
        self.step_seconds += seconds
        entries = scheduler_output.entries
        # [requests]: 1 for each that got tokens other than its first on this worker.
        decoded = entries.samples * (committed.live & ~committed.first)
        num_streams = int(decoded.sum())
        self.decode_steps += num_streams
        self.stream_seconds += seconds * num_streams
        self.decode_tokens += int(committed.counts @ decoded)
        self.verified_guesses += int(entries.num_draft_tokens @ decoded)
        if scheduler_output.phase is Phase.PROMPT:
            self.work_seconds += self._prompt_work.of_step(int(entries.num_scheduled_tokens.sum()), seconds)
        elif scheduler_output.phase is Phase.DECODE:
            self.work_seconds += self._decode_work.of_step(seconds)
            self.draft_depth = scheduler_output.depth if entries.next_tree_size[0] else 0
            self.guesses_per_request = int(entries.num_draft_tokens.sum()) / len(entries.num_draft_tokens)
