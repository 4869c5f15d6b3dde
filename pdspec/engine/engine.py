"""The one loop. Prefill, decode and colocated workers all run it; they differ in the commands that they are sent."""

import contextlib
import dataclasses
import itertools
import logging
import queue
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pdspec.core import messages as m
from pdspec.core.config import EngineConfig
from pdspec.core.errors import RequestError
from pdspec.core.step import BROKEN, Outcomes
from pdspec.core.worker import TextAssets, WorkerInfo, WorkerStats
from pdspec.engine.masks import GrammarReady, Masker
from pdspec.engine.pipeline import Landed, Pipeline
from pdspec.engine.stats import Tally
from pdspec.engine.validation import Compiled, Compiler, check
from pdspec.runner.runner import Runner
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.steps import Committed, Schedule
from pdspec.spec.proposer import Guesses
from pdspec.transfer.interface import Transport
from pdspec.transfer.leases import Leases
from pdspec.transfer.reader import Read
from pdspec.transfer.receiver import Arrivals

log = logging.getLogger(__name__)

_ROUTES = {m.Generate: Route.LOCAL, m.Prefill: Route.OUTBOUND, m.Reserve: Route.INBOUND}
_DEADLINE_POLL_SECONDS = 0.1
# A burst of requests is taken in over several turns, so that the streams go on. A request counts as its tokens.
_TOKENS_IN_A_TURN = 1 << 17
_LEAST_TOKENS = 256

_Item = m.Command | Read | Compiled | GrammarReady | None


class _Snapshot(NamedTuple):
    """The fields of WorkerStats that must be taken between steps, to agree with each other."""

    free_pages: int
    cached_pages: int
    held_pages: int
    stalled_pages: int
    running_requests: int
    queued_requests: int


class Engine:
    """One thread calls `run` and owns all state. Others use `submit`, `stop`, `stats`, `describe` and plain fields."""

    def __init__(
        self,
        config: EngineConfig,
        info: WorkerInfo,
        text: TextAssets,
        scheduler: Scheduler,
        runner: Runner,
        transport: Transport | None,
        page_bytes: int,
        kernel_fallbacks: tuple[str, ...] = (),
    ) -> None:
        self.info = info
        self.speculation = scheduler.speculation
        self.on_events: Callable[[list[m.Event]], object] = lambda events: None
        self.on_finished: Callable[[Sequence], None] = lambda sequence: None  # while it still has its pages
        self.on_close: Callable[[], None] = lambda: None
        self.busy_since: float | None = None  # when the turn in progress began
        self._config = config.scheduler
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._runner = runner
        self._transport = transport
        self._kernel_fallbacks = kernel_fallbacks
        self._inbox: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        self._outbox: list[m.Event] = []
        self._sequences: dict[str, Sequence] = {}
        self._compiling: dict[str, Sequence] = {}
        self._compiler = Compiler(text, info.vocab_size, self._inbox.put)
        self._leases = Leases(config.transfer.lease_seconds)
        self._arrivals = Arrivals(
            transport, self._pool, self._config.page_size, page_bytes, config.transfer.timeout, self._inbox.put
        )
        self._masker = Masker(info.vocab_size, self._config.max_running, self._inbox.put, self._others_wait)
        self._guesses = Guesses(self.speculation, scheduler.table, config.speculation.ngram, self._masker)
        self._pipeline = Pipeline(
            scheduler,
            runner,
            self._guesses,
            self._masker,
            config.device.overlap,
            on_planned=self._planned,
            on_landed=lambda landed: self._commit(landed),
            on_failed=self._fail,
        )
        self._stopping = False
        self._tally = Tally()
        self._send()

    def submit(self, command: m.Command) -> None:
        if isinstance(command, m.Renew):
            self._leases.renew(command.id)
            return
        if isinstance(command, m.EndLease):
            self.on_events([m.LeaseEnded(command.id, self._leases.end(command.id))])
        self._inbox.put(command)

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(None)

    def run(self) -> None:
        worked = False
        while not self._stopping:
            worked = self.turn(wait=not worked)

    def close(self) -> None:
        self._compiler.close()
        self._masker.close()
        self._arrivals.close()
        if self._transport:
            self._transport.close()
        self.on_close()

    def turn(self, wait: bool = False) -> bool:
        """Takes the commands that have come, runs one step if there is one, and says whether there was."""
        timeout = _DEADLINE_POLL_SECONDS if self._leases or self._arrivals else None
        with contextlib.suppress(queue.Empty):
            item = self._inbox.get(block=wait, timeout=timeout)
            self.busy_since = time.monotonic()
            taken = 0
            while True:
                self._handle(item)
                if isinstance(item, m.Generate | m.Prefill | m.Reserve):
                    taken += max(len(item.request.tokens), _LEAST_TOKENS)
                if taken >= _TOKENS_IN_A_TURN:
                    break
                item = self._inbox.get_nowait()
        self.busy_since = time.monotonic()
        for pages in self._leases.collect():
            self._pool.release(pages)
        self._outbox += self._arrivals.finished()
        worked = self._pipeline.step(self._arrivals.pages_returning)
        self._send()
        self.busy_since = None
        return worked

    @property
    def stats(self) -> WorkerStats:
        scheduler = self._scheduler
        budget = self.speculation.budget
        sequences = list(self._sequences.values())
        prompts = (sequence for sequence in sequences if sequence.route is not Route.INBOUND)
        return WorkerStats(
            **self._snapshot._asdict(),
            **dataclasses.asdict(self._tally),
            queued_tokens=sum(max(each.request.prompt_len - scheduler.computed(each), 0) for each in prompts),
            handoff_bytes=self._arrivals.bytes_received,
            handoff_seconds=self._arrivals.seconds,
            handoff_failures=self._arrivals.failures,
            preemptions=scheduler.preemptions,
            recomputed_tokens=scheduler.recomputed_tokens,
            kernel_fallbacks=self._kernel_fallbacks,
            cost_error=budget.costs.error if budget else 0.0,
            speculating=self.speculation.enabled,
            acceptance=self._guesses.record.acceptance(),
            request_ids=tuple(sequence.id for sequence in sequences),
        )

    def describe(self) -> str:
        """The last step that was launched, for the log of an incident. It holds no tokens."""
        plan = self._pipeline.latest.plan
        batch = self._pipeline.latest.batch
        rows = [
            f"{sequence.id} ({known} + {guesses} rows at {self._scheduler.computed(sequence)})"
            for sequence, known, guesses in zip(batch, plan.work.known, plan.work.guesses, strict=True)
        ]
        return f"a {plan.phase} step of {len(batch)} requests, drafting {plan.depth} deep: {', '.join(rows)}"

    def _handle(self, item: _Item) -> None:
        sequence = self._sequences.get(item.id) if item else None
        inbound = sequence if sequence in self._scheduler.receiving else None
        match item:
            case m.Generate() | m.Prefill() | m.Reserve():
                self._take(Sequence(item.id, item.request, _ROUTES[type(item)]))
            case Compiled() if sequence := self._compiling.pop(item.id, None):
                try:
                    self._masker.add(sequence, item.constraint.result())
                except Exception as error:  # llguidance also refuses tokenizers that it cannot read
                    self._outbox.append(m.Refused(item.id, "grammar", getattr(error, "problem", str(error))))
                else:
                    self._enqueue(sequence)
            case GrammarReady() if sequence and sequence.seat >= 0:
                self._scheduler.table.paused[sequence.seat] = False
            case m.Compute() if inbound:
                self._arrivals.abandon(item.id)
                self._scheduler.recompute(inbound)
                inbound.cached_tokens = None
                inbound.lost_tokens = 0
                inbound.arrived = time.monotonic()
            case m.Probe():
                self._arrivals.probe(item.id, item.source)
            case m.Pull() if inbound and not self._arrivals.complete(item.id):
                self._arrivals.pull(inbound, item.handoff)
                has_room = len(inbound.tokens) < inbound.request.max_len
                if has_room and 0 <= item.handoff.first_token < self.info.vocab_size:
                    inbound.tokens.append(item.handoff.first_token)
                    self._guesses.first_token(inbound)
            case Read():
                self._arrivals.end(item)
            case m.Confirm() if inbound and self._arrivals.complete(item.id):
                trusted = self._arrivals.settle(item.id, item.intact)
                (self._scheduler.receive if trusted else self._scheduler.recompute)(inbound)
            case m.Abort():
                self._leases.end(item.id)
                self._arrivals.abandon(item.id)
                self._compiling.pop(item.id, None)
                if sequence:
                    self._drop(sequence)
            case m.Flush():
                self._pool.flush()
                self._guesses.flush()
                self._outbox.append(m.Flushed(item.id))

    def _take(self, sequence: Sequence) -> None:
        try:
            if sequence.id in self._sequences or sequence.id in self._compiling:
                raise RequestError("id", "is in use")
            check(sequence.request, sequence.route, self.info)
            if not sequence.answering:
                self._make_room_in_queue(sequence.request.client)
        except RequestError as error:
            self._outbox.append(m.Refused(sequence.id, error.field, error.problem))
            return
        if sequence.request.sampling.grammar:
            self._compiling[sequence.id] = sequence
            self._compiler.start(sequence)
        else:
            self._enqueue(sequence)

    def _make_room_in_queue(self, client: str) -> None:
        """A full queue refuses the newest request of the client that has the most in it."""
        limit = self._config.max_queued
        waiting = self._scheduler.waiting
        if limit is None or len(waiting) + len(self._compiling) < limit:
            return
        problem = f"the queue is full (--max-queued-requests {limit})"
        displaced = waiting.displaced_by(client)
        if not displaced:
            raise RequestError("", problem)
        self._outbox.append(m.Refused(displaced.id, "", problem))
        self._drop(displaced)

    def _enqueue(self, sequence: Sequence) -> None:
        self._sequences[sequence.id] = sequence
        self._scheduler.add(sequence)

    def _others_wait(self, late: int) -> bool:
        return len(self._sequences) > late or not self._inbox.empty() or self._stopping

    def _planned(self, schedule: Schedule) -> None:
        for sequence in schedule.revoked:
            self._arrivals.revoke(sequence.id)
        for sequence in schedule.admitted:
            self._guesses.seat(sequence, alone=self._scheduler.seated == 1)
            if sequence.route is Route.INBOUND:
                self._outbox.append(m.Reserved(sequence.id, self._scheduler.computed(sequence)))
        if self._outbox or schedule.admitted:
            self._send()

    def _commit(self, landed: Landed) -> None:
        schedule, proposal, outcomes, seconds = landed
        if outcomes.tokens.min() == BROKEN:
            self._fail_broken(schedule, outcomes)
        committed = self._scheduler.commit(schedule, outcomes.tokens, outcomes.counts)
        self._guesses.landed(proposal, schedule.plan, committed, outcomes)
        self._tally.step(schedule.plan, committed, seconds)
        self._report(schedule, committed, outcomes)

        work = schedule.plan.work
        outbound = self._scheduler.table.outbound[work.seats]
        for entry in np.flatnonzero(committed.finished | (committed.live & outbound)).tolist():
            sequence = schedule.batch[entry]
            if sequence.finished:
                self.on_finished(sequence)
            else:
                self._lease(sequence, whole=bool(work.samples[entry]))
            if work.samples[entry]:
                self._drop(sequence)
        self._send()

    def _fail_broken(self, schedule: Schedule, outcomes: Outcomes) -> None:
        for sequence, samples, outcome in zip(schedule.batch, schedule.plan.work.samples, outcomes, strict=True):
            if samples and BROKEN in outcome.tokens and self._sequences.get(sequence.id) is sequence:
                log.error("The logits of %s are not finite, in %s", sequence.id, self.describe(), stack_info=True)
                self._fail(sequence, "the model's logits were not finite; if its dtype is float16, try bfloat16")

    def _report(self, schedule: Schedule, committed: Committed, outcomes: Outcomes) -> None:
        work = schedule.plan.work
        batch = schedule.batch
        events = [
            m.Tokens(each.id, tokens, guesses, each.cached_tokens or 0, each.finished, each.queued_seconds)
            for each, tokens, guesses in zip(batch, committed.tokens, work.guesses.tolist(), strict=True)
        ]
        for entry, scores in outcomes.scores.items():
            events[entry].scores = tuple(scores[: committed.counts[entry]])
        for entry, echoed in outcomes.echoed.items():
            if committed.live[entry]:
                batch[entry].echoed += echoed
        for entry in committed.first.nonzero()[0].tolist():
            events[entry].echoed = tuple(batch[entry].echoed)
            self._tally.prompt_tokens += len(batch[entry].request.tokens)
            self._tally.cached_tokens += events[entry].cached_tokens
        self._outbox += itertools.compress(events, (work.samples * committed.live).tolist())

    def _lease(self, sequence: Sequence, whole: bool) -> None:
        """Offers a prompt's pages as they fill, so that they move while its later chunks are computed."""
        size, first = self._config.page_size, sequence.announced
        end = (self._scheduler.computed(sequence) + (size - 1) * whole) // size
        if end > first and len(sequence.request.tokens) + 1 < sequence.request.max_len:
            pages, sequence.announced = tuple(sequence.pages[first:end]), end
            self._pool.hold(pages)
            self._leases.grant(sequence.id, pages, first=not first)
            self._outbox.append(m.Leased(sequence.id, first, pages, self._leases.seconds))

    def _fail(self, sequence: Sequence, problem: str) -> None:
        self._outbox.append(m.Failed(sequence.id, problem))
        self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        del self._sequences[sequence.id]
        self._scheduler.remove(sequence)
        self._masker.forget(sequence)

    def _send(self) -> None:
        pool = self._pool
        self._snapshot = _Snapshot(
            free_pages=pool.free,
            cached_pages=pool.cached,
            held_pages=pool.held,
            stalled_pages=self._arrivals.stalled_pages,
            running_requests=self._scheduler.seated,
            queued_requests=len(self._scheduler.waiting) + len(self._compiling),
        )
        if self._outbox:
            events, self._outbox = self._outbox, []
            self.on_events(events)
