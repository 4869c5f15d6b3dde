"""The one loop. Prefill, decode and colocated workers all run it; they differ in the commands that they are sent."""

import contextlib
import dataclasses
import logging
import queue
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from pdspec.core import messages as m
from pdspec.core.config import EngineConfig
from pdspec.core.errors import GenerationError, RequestError
from pdspec.core.plan import BROKEN, Outcome, Phase, Plan, Work
from pdspec.core.worker import TextAssets, WorkerInfo, WorkerStats
from pdspec.engine.arrivals import Arrivals
from pdspec.engine.guesses import Guesses
from pdspec.engine.intake import Compiled, Compiler, check
from pdspec.engine.leases import Leases
from pdspec.engine.tally import Tally
from pdspec.runner.runner import Flight, Runner
from pdspec.sampling.constraint import Constraint
from pdspec.scheduling.cost import Load
from pdspec.scheduling.scheduler import Schedule, Scheduler
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.transfer.interface import Transport
from pdspec.transfer.puller import Read

log = logging.getLogger(__name__)

_ROUTES = {m.Generate: Route.LOCAL, m.Prefill: Route.OUTBOUND, m.Reserve: Route.INBOUND}
_DEADLINE_POLL_SECONDS = 0.1

_Item = m.Command | Read | Compiled | None


class _Launched(NamedTuple):
    schedule: Schedule
    flight: Flight
    began: float


class Engine:
    """One thread calls `run` and owns all state. Others use `submit`, `stop`, `stats`, `describe` and plain fields."""

    def __init__(
        self,
        config: EngineConfig,
        info: WorkerInfo,
        text: TextAssets,
        scheduler: Scheduler,
        runner: Runner,
        guesses: Guesses,
        transport: Transport | None,
        page_bytes: int,
    ) -> None:
        self.info = info
        self.speculation = scheduler.speculation
        self.on_events: Callable[[list[m.Event]], object] = lambda events: None
        self.on_finished: Callable[[Sequence], None] = lambda sequence: None  # while it still has its pages
        self.on_close: Callable[[], None] = lambda: None
        self.busy_since: float | None = None  # when the turn in progress began
        self._config, self._overlap = config.scheduler, config.device.overlap
        self._scheduler, self._pool = scheduler, scheduler.pool
        self._runner, self._guesses, self._transport = runner, guesses, transport
        self._inbox: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        self._outbox: list[m.Event] = []
        self._sequences: dict[str, Sequence] = {}
        self._compiling: dict[str, Sequence] = {}
        self._compiler = Compiler(text, info.vocab_size, self._inbox.put)
        self._leases = Leases(config.transfer.lease_seconds)
        self._arrivals = Arrivals(
            transport, self._pool, self._config.page_size, page_bytes, config.transfer.timeout, self._inbox.put
        )
        self._flights: deque[_Launched] = deque()
        self._latest = Schedule(Plan(), [])
        self._landed_at = 0.0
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
            while True:
                self._handle(item)
                item = self._inbox.get_nowait()
        self.busy_since = time.monotonic()
        for pages in self._leases.collect():
            self._pool.release(pages)
        self._outbox += self._arrivals.finished()
        worked = self._step()
        self.busy_since = None
        return worked

    @property
    def stats(self) -> WorkerStats:
        sequences, budget = list(self._sequences.values()), self.speculation.budget
        return dataclasses.replace(
            self._snapshot,
            **dataclasses.asdict(self._tally),
            queued_tokens=sum(
                max(s.request.prompt_len - s.computed, 0) for s in sequences if s.route is not Route.INBOUND
            ),
            handoff_bytes=self._arrivals.bytes_received,
            handoff_seconds=self._arrivals.seconds,
            handoff_failures=self._arrivals.failures,
            preemptions=self._scheduler.preemptions,
            cost_error=budget.costs.error if budget else 0.0,
            speculating=self.speculation.enabled,
            acceptance=self._guesses.acceptance(),
            request_ids=tuple(sequence.id for sequence in sequences),
        )

    def describe(self) -> str:
        """The last step that was launched, for the log of an incident. It holds no tokens."""
        plan, batch = self._latest.plan, self._latest.batch
        rows = [f"{s.id} ({w.known} + {w.guesses} rows at {s.computed})" for s, w in zip(batch, plan.work, strict=True)]
        return f"a {plan.phase} step of {len(batch)} requests, drafting {plan.depth} deep: {', '.join(rows)}"

    def _handle(self, item: _Item) -> None:
        sequence = self._sequences.get(item.id) if item else None
        inbound = sequence if sequence in self._scheduler.receiving else None
        match item:
            case m.Generate() | m.Prefill() | m.Reserve():
                self._take(Sequence(item.id, item.request, _ROUTES[type(item)]))
            case Compiled() if sequence := self._compiling.pop(item.id, None):
                try:
                    self._enqueue(sequence, item.constraint.result())
                except Exception as error:  # llguidance also refuses tokenizers that it cannot read
                    self._outbox.append(m.Refused(item.id, "grammar", getattr(error, "problem", str(error))))
            case m.Compute() if inbound:
                self._arrivals.abandon(item.id)
                self._scheduler.recompute(inbound)
                inbound.cached_tokens, inbound.arrived = None, time.monotonic()
            case m.Probe():
                self._arrivals.probe(item.id, item.source)
            case m.Pull() if inbound and not self._arrivals.complete(item.id):
                self._arrivals.pull(inbound, item.handoff)
                if 0 <= item.handoff.first_token < self.info.vocab_size:
                    self._guesses.extend(inbound, inbound.extend([item.handoff.first_token]))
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
        request, limit = sequence.request, self._config.max_queued
        answered = len(request.tokens) - request.prompt_len
        try:
            if sequence.id in self._sequences or sequence.id in self._compiling:
                raise RequestError("id", "is in use")
            check(request, sequence.route, self.info)
            if limit is not None and not answered and len(self._scheduler.waiting) + len(self._compiling) >= limit:
                raise RequestError("", f"the queue is full (--max-queued-requests {limit})")
        except RequestError as error:
            self._outbox.append(m.Refused(sequence.id, error.field, error.problem))
            return
        if request.sampling.grammar:
            self._compiling[sequence.id] = sequence
            self._compiler.start(sequence)
        else:
            early = answered < request.sampling.min_new_tokens
            self._enqueue(sequence, Constraint(request, self.info.vocab_size) if early else None)

    def _enqueue(self, sequence: Sequence, constraint: Constraint | None) -> None:
        self._sequences[sequence.id] = sequence
        self._scheduler.add(sequence)
        self._guesses.learn(sequence, len(sequence.tokens))
        if constraint:
            self._guesses.constraints[sequence] = constraint

    def _step(self) -> bool:
        """With overlap, launches step n + 1 and then reads step n, so that the device never waits for the host."""
        self._launch(self._scheduler.resume())
        busy = bool(self._flights)  # the scheduler may hold everything back until these land, so another turn is due
        if not self._overlap or self._guesses.need_tokens:
            self._land(keep=0)
        self._guesses.propose(self._scheduler.running)
        schedule = self._scheduler.schedule()
        self._outbox += (m.Reserved(sequence.id, sequence.computed) for sequence in schedule.reserved)
        self._send()
        self._guesses.order_survey(schedule.batch)
        self._launch(schedule)
        self._land(keep=int(self._overlap and bool(schedule.batch)))
        return busy or bool(schedule.batch)

    def _launch(self, schedule: Schedule) -> None:
        if schedule.batch:
            plan, self._latest = schedule.plan, schedule
            if self._guesses.constraints:
                plan = dataclasses.replace(plan, work=list(map(self._with_masks, schedule.batch, plan.work)))
            began = time.perf_counter()
            self._flights.append(_Launched(schedule, self._runner.launch(plan), began))

    def _with_masks(self, sequence: Sequence, work: Work) -> Work:
        try:
            return dataclasses.replace(work, masks=self._guesses.masks(sequence, work))
        except GenerationError as error:
            self._fail(sequence, str(error))
            return work

    def _land(self, keep: int) -> None:
        while len(self._flights) > keep:
            schedule, flight, began = self._flights.popleft()
            outcomes, now = flight.land(), time.perf_counter()
            self._time(schedule, now - max(began, self._landed_at))
            self._landed_at = now
            for sequence, work, outcome in zip(schedule.batch, schedule.plan.work, outcomes, strict=True):
                self._commit(sequence, work, outcome)
            self._send()

    def _time(self, schedule: Schedule, seconds: float) -> None:
        plan, tally, tree = schedule.plan, self._tally, self.speculation.needs.tree
        tally.step(seconds)
        if plan.phase is Phase.DECODE:
            requests, guesses = len(plan.work), sum(work.guesses for work in plan.work)
            drafting = [work for work in plan.work if work.drafts]
            tally.draft_depth, tally.guesses_per_request = plan.depth * bool(drafting), guesses / requests
            if budget := self.speculation.budget:
                context, lag = sum(s.computed for s in schedule.batch), sum(w.lag for w in drafting if w.lag > 1)
                draft_rows = len(drafting) * (tree.topk if tree else 0)
                budget.costs.observe(Load(requests, requests + guesses, context, draft_rows, plan.depth, lag), seconds)

    def _commit(self, sequence: Sequence, work: Work, outcome: Outcome) -> None:
        if work.samples and BROKEN in outcome.tokens and self._sequences.get(sequence.id) is sequence:
            log.error("The logits of %s are not finite, in %s", sequence.id, self.describe(), stack_info=True)
            self._fail(sequence, "the model's logits were not finite; if its dtype is float16, try bfloat16")
        first = len(sequence.tokens) == len(sequence.request.tokens)
        if (tokens := self._scheduler.commit(sequence, list(outcome.tokens))) is None:
            return
        sequence.echoed += outcome.echoed
        self._guesses.landed(sequence, work, tokens, outcome.tree)
        if work.samples:
            self._report(sequence, work, tuple(tokens), outcome, first)
        if sequence.route is Route.OUTBOUND and not sequence.finished:
            self._lease(sequence, whole=work.samples)
        if sequence.finished:
            self.on_finished(sequence)
        if sequence.finished or (work.samples and sequence.route is Route.OUTBOUND):
            self._drop(sequence)

    def _report(self, sequence: Sequence, work: Work, tokens: tuple[int, ...], outcome: Outcome, first: bool) -> None:
        tally, cached = self._tally, sequence.cached_tokens or 0
        if first:
            tally.prompt_tokens += len(sequence.request.tokens)
            tally.cached_tokens += cached
        else:
            tally.decode_steps += 1
            tally.decode_tokens += len(tokens)
            tally.verified_guesses += work.guesses
        scores, echoed = tuple(outcome.scores[: len(tokens)]), tuple(sequence.echoed) if first else ()
        self._outbox.append(
            m.Tokens(
                sequence.id, tokens, work.guesses, cached, sequence.finished, sequence.queued_seconds, scores, echoed
            )
        )

    def _lease(self, sequence: Sequence, whole: bool) -> None:
        """Offers a prompt's pages as they fill, so that they move while its later chunks are computed."""
        size, first = self._config.page_size, sequence.announced
        end = (sequence.computed + (size - 1) * whole) // size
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
        self._guesses.forget(sequence)

    def _send(self) -> None:
        pool, scheduler = self._pool, self._scheduler
        running, queued = (
            len(scheduler.running) + len(scheduler.receiving),
            len(scheduler.waiting) + len(self._compiling),
        )
        stalled = self._arrivals.stalled_pages
        self._snapshot = WorkerStats(pool.free, pool.cached, pool.held, running, queued, stalled_pages=stalled)
        if self._outbox:
            events, self._outbox = self._outbox, []
            self.on_events(events)
