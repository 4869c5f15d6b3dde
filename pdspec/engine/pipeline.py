"""Plans, launches and reads steps, so that the device does not wait for the host."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pdspec.core.step import Masks, Outcomes, Phase, Plan
from pdspec.engine.masks import Masker
from pdspec.runner.runner import Flight, Runner
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.sequence import Sequence
from pdspec.scheduling.steps import Schedule
from pdspec.spec.cost import Load
from pdspec.spec.proposer import Guesses, Proposal

# A step with more prompt rows is read before the next is planned. The host's time is then a small part of it, and a
# request that comes meanwhile does not find a second long step queued.
_LONG_STEP_ROWS = 512
_WAITED_SHARE = 0.05  # of a step. If the host waited for so much of it, the device hid the host's work
_GRAMMAR_PATIENCE = 0.5  # of a step


class Landed(NamedTuple):
    schedule: Schedule
    proposal: Proposal
    outcomes: Outcomes
    seconds: float


class _Launched(NamedTuple):
    schedule: Schedule
    proposal: Proposal
    flight: Flight
    began: float


class Pipeline:
    """With overlap, step n + 1 is launched before step n is read.

    Grammars do not change that. Step n is read while the target's pass of step n + 1 runs, and the masks follow it.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        guesses: Guesses,
        masker: Masker,
        overlap: bool,
        *,
        on_planned: Callable[[Schedule], None],
        on_landed: Callable[[Landed], None],
        on_failed: Callable[[Sequence, str], None],
    ) -> None:
        self.latest = Schedule.empty()
        self._scheduler = scheduler
        self._runner = runner
        self._guesses = guesses
        self._masker = masker
        self._overlap = overlap
        self._on_planned = on_planned
        self._on_landed = on_landed
        self._on_failed = on_failed
        self._flights: deque[_Launched] = deque()
        self._landed_at = 0.0

    def step(self, pages_returning: bool) -> bool:
        """Says whether another turn is due, even if no command comes."""
        resume = self._scheduler.resume()
        if resume.batch:
            self._launch(resume, self._guesses.nothing())
        busy = bool(self._flights)  # the scheduler may hold everything back until these land
        waits = busy and (not self._overlap or self._guesses.worth_waiting())
        if waits:
            self._land(keep=0)

        self._guesses.host.hidden &= bool(self._flights)
        proposal = self._guesses.propose()
        schedule = self._scheduler.schedule(pages_returning)
        self._on_planned(schedule)
        if schedule.batch:
            self._guesses.plant(proposal, schedule.plan)
            self._launch(schedule, proposal, idle=waits and self._overlap)
        overlaps = self._overlap and schedule.batch and schedule.prompt_rows <= _LONG_STEP_ROWS
        self._land(keep=1 if overlaps else 0)
        return busy or bool(schedule.batch) or self._scheduler.unfinished or self._guesses.learning

    def _launch(self, schedule: Schedule, proposal: Proposal, idle: bool = False) -> None:
        """`idle` says that the device has had nothing to do since the last step was read."""
        self.latest = schedule
        began = time.perf_counter()
        begun = self._runner.begin(schedule.plan)
        if idle and not schedule.prompt_rows:
            self._guesses.host.waited(time.perf_counter() - self._landed_at)
        masks = None
        if schedule.plan.work.masked.any():
            self._land(keep=0)
            masks = self._masks(schedule, proposal)
        self._flights.append(_Launched(schedule, proposal, self._runner.finish(begun, masks), began))
        if masks:
            for index in np.flatnonzero(masks.nodes <= schedule.plan.work.guesses[masks.entries]).tolist():
                self._scheduler.table.shorten(schedule.plan, masks.entries[index], int(masks.nodes[index]))

    def _masks(self, schedule: Schedule, proposal: Proposal) -> Masks:
        table = self._scheduler.table
        work = schedule.plan.work
        entries = np.flatnonzero(work.masked)
        sequences = [schedule.batch[entry] for entry in entries.tolist()]
        wanted = {
            sequence: (self._guesses.tree(proposal, sequence.seat), guesses)
            for sequence, guesses in zip(sequences, work.guesses[entries].tolist(), strict=True)
            if table.running[sequence.seat]  # the step before may have ended it
        }
        patience = self._masker.patience
        if self._overlap:  # the step is already running, and the host needs the rest of it to plan the next
            patience -= time.perf_counter() - self._landed_at
        found = self._masker.masks(wanted, patience)
        bits = []
        for sequence in sequences:
            masked = found.get(sequence)
            bits.append(masked.bits if masked else b"")
            if not masked:
                table.paused[sequence.seat] = sequence in wanted
            elif masked.problem:
                self._on_failed(sequence, masked.problem)
        nodes = np.array([len(each) for each in bits]) // self._masker.mask_bytes
        return Masks(entries, nodes, b"".join(bits))

    def _land(self, keep: int) -> None:
        while len(self._flights) > keep:
            schedule, proposal, flight, began = self._flights.popleft()
            asked = time.perf_counter()
            outcomes = flight.land()
            now = time.perf_counter()
            seconds = now - max(began, self._landed_at)
            self._landed_at = now
            self._guesses.host.hidden = self._overlap and now - asked > _WAITED_SHARE * seconds
            if schedule.plan.phase is Phase.DECODE:
                self._timed(schedule.plan, seconds)
            self._on_landed(Landed(schedule, proposal, outcomes, seconds))

    def _timed(self, plan: Plan, seconds: float) -> None:
        # The least of recent steps, as one that waited for a grammar must not make the next wait longer.
        self._masker.patience = min(_GRAMMAR_PATIENCE * seconds, 1.05 * self._masker.patience or seconds)
        speculation = self._scheduler.speculation
        if not speculation.budget:
            return
        work = plan.work
        requests = len(work.seats)
        context = int(self._scheduler.table.computed[work.seats].sum())
        load = Load(requests, requests + int(work.guesses.sum()), context, depth=plan.depth)
        if tree := speculation.needs.tree:
            drafting = work.drafts > 0
            lag = int(work.lag[drafting & (work.lag > 1)].sum())
            load = load._replace(draft_rows=int(drafting.sum()) * tree.topk, lag=lag)
        speculation.budget.costs.observe(load, seconds)
