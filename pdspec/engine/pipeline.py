"""Schedules, launches and reads steps, so that the device does not wait for the host."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pdspec.core.step import Masks, Phase, SchedulerOutput, StepOutput
from pdspec.engine.masks import Masker
from pdspec.runner.runner import PendingStep, Runner
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.sequence import Sequence
from pdspec.scheduling.steps import Schedule
from pdspec.spec.policy import Speculation
from pdspec.spec.proposer import Proposal, Proposer

# A step with more prompt tokens is read before the next is scheduled. The host's time is then a
# small part of it, and a request that comes meanwhile does not find a second long step queued.
_LONG_STEP_TOKENS = 512
_WAITED_SHARE = 0.05  # of a step. If the host waited for so much of it, the device hid the host's work
_GRAMMAR_PATIENCE = 0.5  # of a step


class FinishedStep(NamedTuple):
    schedule: Schedule
    proposal: Proposal
    step_output: StepOutput
    seconds: float


class _Launched(NamedTuple):
    schedule: Schedule
    proposal: Proposal
    pending_step: PendingStep
    began: float


class Pipeline:
    """With overlap, step n + 1 is launched before step n is read.

    Grammars do not change that. Step n is read while the target's pass of step n + 1 runs, and the
    masks follow it.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        speculation: Speculation,
        runner: Runner,
        proposer: Proposer,
        masker: Masker,
        overlap: bool,
        *,
        on_scheduled: Callable[[Schedule], None],
        on_step_finished: Callable[[FinishedStep], None],
        on_failed: Callable[[Sequence, str], None],
    ) -> None:
        self.latest = Schedule.empty()
        self._scheduler = scheduler
        self._speculation = speculation
        self._runner = runner
        self._proposer = proposer
        self._masker = masker
        self._overlap = overlap
        self._on_scheduled = on_scheduled
        self._on_step_finished = on_step_finished
        self._on_failed = on_failed
        self._pending_steps: deque[_Launched] = deque()
        self._finished_at = 0.0

    def step(self, pages_returning: bool) -> bool:
        """Says whether another turn is due, even if no command comes."""
        resume = self._scheduler.resume()
        if resume.batch:
            self._launch(resume, self._proposer.empty_proposal())
        busy = bool(self._pending_steps)  # the scheduler may hold everything back until these are read
        waits = busy and (not self._overlap or self._proposer.worth_waiting())
        if waits:
            self._wait(keep=0)

        self._proposer.host.hidden &= bool(self._pending_steps)
        proposal = self._proposer.propose()
        schedule = self._scheduler.schedule(pages_returning)
        self._on_scheduled(schedule)
        if schedule.batch:
            self._proposer.attach_trees(proposal, schedule.scheduler_output)
            self._launch(schedule, proposal, idle=waits and self._overlap)
        overlaps = self._overlap and schedule.batch and schedule.num_prompt_tokens <= _LONG_STEP_TOKENS
        self._wait(keep=1 if overlaps else 0)
        return busy or bool(schedule.batch) or self._scheduler.unfinished or self._proposer.learning

    def _launch(self, schedule: Schedule, proposal: Proposal, idle: bool = False) -> None:
        """`idle` says that the device has had nothing to do since the last step was read."""
        self.latest = schedule
        began = time.perf_counter()
        begun = self._runner.begin(schedule.scheduler_output)
        if idle and not schedule.num_prompt_tokens:
            self._proposer.host.waited(time.perf_counter() - self._finished_at)
        scheduler_output = schedule.scheduler_output
        masks = None
        if scheduler_output.entries.masked.any():
            self._wait(keep=0)
            masks = self._masks(schedule, proposal)
        pending_step = self._runner.finish(begun, masks)
        self._pending_steps.append(_Launched(schedule, proposal, pending_step, began))
        if masks:
            num_draft_tokens = scheduler_output.entries.num_draft_tokens[masks.entries]
            for index in np.flatnonzero(masks.nodes <= num_draft_tokens).tolist():
                self._scheduler.table.shorten(scheduler_output, masks.entries[index], int(masks.nodes[index]))

    def _masks(self, schedule: Schedule, proposal: Proposal) -> Masks:
        table = self._scheduler.table
        entries = schedule.scheduler_output.entries
        masked_entries = np.flatnonzero(entries.masked)
        sequences = [schedule.batch[entry] for entry in masked_entries.tolist()]
        counts = entries.num_draft_tokens[masked_entries].tolist()
        wanted = {
            sequence: (self._proposer.tree(proposal, sequence.req_index), num_draft_tokens)
            for sequence, num_draft_tokens in zip(sequences, counts, strict=True)
            if table.running[sequence.req_index]  # the step before may have ended it
        }
        patience = self._masker.patience
        if self._overlap:  # the step is already running, and the host needs the rest of it to schedule the next
            patience -= time.perf_counter() - self._finished_at
        found = self._masker.masks(wanted, patience)
        bits = []
        for sequence in sequences:
            masked = found.get(sequence)
            bits.append(masked.bits if masked else b"")
            if not masked:
                table.paused[sequence.req_index] = sequence in wanted
            elif masked.problem:
                self._on_failed(sequence, masked.problem)
        nodes = np.array([len(each) for each in bits]) // self._masker.mask_bytes
        return Masks(masked_entries, nodes, b"".join(bits))

    def _wait(self, keep: int) -> None:
        while len(self._pending_steps) > keep:
            schedule, proposal, pending_step, began = self._pending_steps.popleft()
            asked = time.perf_counter()
            step_output = pending_step.wait()
            now = time.perf_counter()
            seconds = now - max(began, self._finished_at)
            self._finished_at = now
            self._proposer.host.hidden = self._overlap and now - asked > _WAITED_SHARE * seconds
            if schedule.scheduler_output.phase is Phase.DECODE:
                self._timed(schedule.scheduler_output, seconds)
            self._on_step_finished(FinishedStep(schedule, proposal, step_output, seconds))

    def _timed(self, scheduler_output: SchedulerOutput, seconds: float) -> None:
        # The least of recent steps, as one that waited for a grammar must not make the next wait longer.
        recent = 1.05 * self._masker.patience or seconds
        self._masker.patience = min(_GRAMMAR_PATIENCE * seconds, recent)
        self._speculation.observe_step_time(self._scheduler.table, scheduler_output, seconds)
