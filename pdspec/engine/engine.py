"""The one loop. Prefill, decode and colocated workers differ only in the commands that they are sent."""

import contextlib
import dataclasses
import logging
import queue
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pdspec.core import messages as m
from pdspec.core.config import EngineConfig
from pdspec.core.errors import RequestError
from pdspec.core.step import BROKEN, StepOutput
from pdspec.core.worker import TextAssets, WorkerInfo, WorkerStats
from pdspec.engine.images import Encoded, Encoder, Preprocessor
from pdspec.engine.inbound import Inbound
from pdspec.engine.masks import GrammarReady, Masker
from pdspec.engine.pipeline import FinishedStep, Pipeline
from pdspec.engine.reports import describe_step, token_events
from pdspec.engine.stats import EngineStats
from pdspec.engine.validation import Compiled, Compiler, check, check_images
from pdspec.runner.runner import Runner
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.steps import Schedule
from pdspec.spec.policy import Speculation
from pdspec.spec.proposer import Proposer
from pdspec.transfer.interface import WorkerTransport
from pdspec.transfer.reader import Read
from pdspec.transfer.receiver import KvReceiver
from pdspec.transfer.sender import KvSender
from pdspec.vision.tower import Tower

log = logging.getLogger(__name__)

_ROUTES = {m.Generate: Route.LOCAL, m.Prefill: Route.OUTBOUND, m.Reserve: Route.INBOUND}
_DEADLINE_POLL_SECONDS = 0.1
# A burst of requests is taken in over several turns, so that the streams go on.
_TOKENS_IN_A_TURN = 1 << 17
_LEAST_TOKENS = 256  # that a request counts as

_Item = m.Command | Read | Compiled | Encoded | GrammarReady | None


class _Snapshot(NamedTuple):
    """The fields of WorkerStats that must be taken between steps, to be consistent."""

    free_pages: int
    cached_pages: int
    held_pages: int
    stalled_pages: int
    running_requests: int
    queued_requests: int


class Engine:
    """One thread calls `run` and owns all state.

    Others use `submit`, `stop`, `stats`, `describe` and plain fields.
    """

    def __init__(
        self,
        config: EngineConfig,
        info: WorkerInfo,
        text: TextAssets,
        scheduler: Scheduler,
        speculation: Speculation,
        runner: Runner,
        transport: WorkerTransport | None,
        page_bytes: int,
        state_bytes: int,
        kernel_fallbacks: tuple[str, ...],
        on_close: Callable[[], None],
        tower: Tower | None,
    ) -> None:
        self.info = info
        self.speculation = speculation
        self.on_events: Callable[[list[m.Event]], object] = lambda events: None
        self.on_finished: Callable[[Sequence], None] = lambda sequence: None  # while it still has its pages
        self.busy_since: float | None = None  # when the turn in progress began
        self._config = config.scheduler
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._tiers = scheduler.tiers
        self._runner = runner
        self._transport = transport
        self._kernel_fallbacks = kernel_fallbacks
        self._on_close = on_close
        self._inbox: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        self._tiers.wake = lambda: self._inbox.put(None)
        self._outbox: list[m.Event] = []
        self._sequences: dict[str, Sequence] = {}
        self._compiling: dict[str, Sequence] = {}
        self._compiler = Compiler(text, info.vocab_size, self._inbox.put)
        self._sender = KvSender(scheduler.kv, config.transfer.lease_seconds)
        self._receiver = KvReceiver(
            transport,
            self._pool,
            self._config.page_size,
            page_bytes,
            config.transfer.timeout,
            self._inbox.put,
            scheduler.tables.count,
            state_bytes,
        )
        self._masker = Masker(info.vocab_size, self._config.max_running, self._inbox.put, self._others_wait)
        placeholder = scheduler.images.placeholder
        self._proposer = Proposer(speculation, scheduler.table, config.speculation.ngram, self._masker, placeholder)
        self._inbound = Inbound(scheduler, self._receiver, self._proposer, info.vocab_size)
        self._has_mrope = bool(tower and tower.has_mrope)
        self._preprocessor = Preprocessor(tower, lambda event: self.on_events([event]))
        self._encoder = Encoder(tower, scheduler.images, self._preprocessor, self._inbox.put)
        self._pipeline = Pipeline(
            scheduler,
            speculation,
            runner,
            self._proposer,
            self._masker,
            config.device.overlap,
            on_scheduled=self._scheduled,
            on_step_finished=lambda finished_step: self._commit(finished_step),
            on_failed=self._fail,
        )
        self._stopping = False
        self._stats = EngineStats()
        runner.expert_loads.start()
        self._send()

    def submit(self, command: m.Command) -> None:
        if isinstance(command, m.Renew):
            self._sender.leases.renew(command.id)
            return
        if isinstance(command, m.Preprocess):
            self._preprocessor.start(command)
            return
        if isinstance(command, m.Abort):
            self._preprocessor.abort(command.id)
        if isinstance(command, m.EndLease):
            intact = self._sender.leases.end(command.id)
            self.on_events([m.LeaseEnded(command.id, intact)])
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
        self._preprocessor.close()
        self._encoder.close()
        self._receiver.close()
        self._tiers.close()
        if self._transport:
            self._transport.close()
        self._on_close()

    def turn(self, wait: bool = False) -> bool:
        """Takes the commands that have come, runs one step if there is one, and says whether there was."""
        with contextlib.suppress(queue.Empty):
            self._read_inbox(wait)
        self.busy_since = time.monotonic()
        self._sender.collect()
        self._outbox += self._receiver.finished() + self._tiers.collect()
        worked = self._pipeline.step(self._receiver.pages_returning)
        self._send()
        self._runner.expert_loads.after_turn(worked)
        self.busy_since = None
        return worked

    @property
    def stats(self) -> WorkerStats:
        scheduler = self._scheduler
        budget = self.speculation.budget
        sequences = list(self._sequences.values())
        prompts = (sequence for sequence in sequences if sequence.route is not Route.INBOUND)
        queued_tokens = sum(max(each.request.prompt_len - scheduler.computed(each), 0) for each in prompts)
        return WorkerStats(
            **self._snapshot._asdict(),
            **dataclasses.asdict(self._stats),
            queued_tokens=queued_tokens,
            handoff_bytes=self._receiver.bytes_received,
            handoff_seconds=self._receiver.seconds,
            handoff_failures=self._receiver.failures,
            preemptions=scheduler.preemptions,
            recomputed_tokens=scheduler.recomputed_tokens,
            kernel_fallbacks=self._kernel_fallbacks,
            expert_imbalance=self._runner.expert_loads.imbalance,
            encoded_images=self._encoder.images,
            encode_seconds=self._encoder.seconds,
            cost_error=budget.costs.error if budget else 0.0,
            speculating=self.speculation.enabled,
            acceptance=self._proposer.record.acceptance(),
            tiers=self._tiers.stats,
            request_ids=tuple(sequence.id for sequence in sequences),
        )

    def describe(self) -> str:
        """The last step that was launched."""
        return describe_step(self._pipeline.latest, self._scheduler)

    def _read_inbox(self, wait: bool) -> None:
        has_deadlines = self._sender.leases or self._receiver or self._tiers.is_busy
        item = self._inbox.get(block=wait, timeout=_DEADLINE_POLL_SECONDS if has_deadlines else None)
        self.busy_since = time.monotonic()
        taken = 0
        while True:
            self._handle(item)
            if isinstance(item, m.Generate | m.Prefill | m.Reserve):
                taken += max(len(item.request.tokens), _LEAST_TOKENS)
            if taken >= _TOKENS_IN_A_TURN:
                return
            item = self._inbox.get_nowait()

    def _handle(self, item: _Item) -> None:
        if item is None:
            return
        sequence = self._sequences.get(item.id)
        match item:
            case m.Generate() | m.Prefill() | m.Reserve():
                self._take(Sequence(item.id, item.request, _ROUTES[type(item)]))
            case Compiled() if item.id in self._compiling:
                self._take_compiled(self._compiling.pop(item.id), item)
            case GrammarReady() if sequence and sequence.admitted:
                self._scheduler.table.paused[sequence.req_index] = False
            case m.Compute() | m.Pull() | m.Confirm() if sequence and sequence.receiving:
                self._inbound.handle(item, sequence)
            case m.ImageSent():
                self._encoder.receive(item)
            case Encoded():
                self._take_encoded(item)
            case m.Probe():
                self._receiver.probe(item.id, item.source)
            case Read():
                self._receiver.end(item)
            case m.Abort():
                self._sender.leases.end(item.id)
                self._receiver.abandon(item.id)
                self._compiling.pop(item.id, None)
                if sequence:
                    self._drop(sequence)
                    self._encoder.cancel_unwanted()
            case m.Flush():
                self._scheduler.images.shrink(0)
                self._preprocessor.flush()
                self._pool.flush()
                self._proposer.flush()
                self._outbox += self._tiers.flush(item.id)

    def _take(self, sequence: Sequence) -> None:
        try:
            if sequence.id in self._sequences or sequence.id in self._compiling:
                raise RequestError("id", "is in use")
            check(sequence.request, sequence.route, self.info)
            check_images(sequence.request, self._scheduler.images.placeholder, self._has_mrope)
            if not sequence.has_output:
                self._make_room_in_queue(sequence.request.client)
        except RequestError as error:
            self._outbox.append(m.Refused(sequence.id, error.field, error.problem))
            return
        if sequence.request.sampling.grammar:
            self._compiling[sequence.id] = sequence
            self._compiler.start(sequence)
        else:
            self._enqueue(sequence)

    def _take_compiled(self, sequence: Sequence, compiled: Compiled) -> None:
        try:
            self._masker.add(sequence, compiled.constraint.result())
        except Exception as error:  # llguidance also refuses tokenizers that it cannot read
            self._outbox.append(m.Refused(sequence.id, "grammar", getattr(error, "problem", str(error))))
        else:
            self._enqueue(sequence)

    def _take_encoded(self, encoded: Encoded) -> None:
        wanted, problems = self._encoder.finish(encoded)
        self._outbox += wanted
        for sequence, problem in problems.items():
            self._fail(sequence, problem)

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

    def _scheduled(self, schedule: Schedule) -> None:
        for sequence in schedule.revoked:
            self._receiver.revoke(sequence.id)
        for sequence in schedule.preempted:
            # A half-made lease would keep the pages that the pre-emption was meant to free.
            self._sender.leases.end(sequence.id)
        for sequence in schedule.admitted:
            self._proposer.add_request(sequence, alone=self._scheduler.num_admitted == 1)
            if sequence.route is Route.INBOUND:
                self._outbox.append(m.Reserved(sequence.id, self._scheduler.kv.cached_tokens(sequence)))
            elif sequence.request.images:
                self._outbox += self._encoder.request(sequence)
        if self._outbox or schedule.admitted:
            self._send()

    def _commit(self, finished_step: FinishedStep) -> None:
        schedule, proposal, step_output, seconds = finished_step
        if step_output.tokens.min() == BROKEN:
            self._fail_broken(schedule, step_output)
        committed = self._scheduler.commit(schedule, step_output.tokens, step_output.counts)
        self._proposer.observe_step(proposal, schedule.scheduler_output, committed, step_output)
        self._stats.step(schedule.scheduler_output, committed, seconds)
        self._outbox += token_events(schedule, committed, step_output, self._stats)

        entries = schedule.scheduler_output.entries
        outbound = self._scheduler.table.outbound[entries.req_indices]
        for entry in np.flatnonzero(committed.finished | (committed.live & outbound)).tolist():
            sequence = schedule.batch[entry]
            if sequence.finished:
                self.on_finished(sequence)
            elif leased := self._sender.offer(sequence, self._scheduler.computed(sequence)):
                self._outbox.append(leased)
            if entries.samples[entry]:
                self._drop(sequence)
        self._send()
        self._tiers.after_step(schedule.num_prompt_tokens, seconds)

    def _fail_broken(self, schedule: Schedule, step_output: StepOutput) -> None:
        samples = schedule.scheduler_output.entries.samples
        for sequence, sampled, output in zip(schedule.batch, samples, step_output, strict=True):
            if sampled and BROKEN in output.tokens and self._sequences.get(sequence.id) is sequence:
                log.error("The logits of %s are not finite, in %s", sequence.id, self.describe(), stack_info=True)
                self._fail(sequence, "the model's logits were not finite; if its dtype is float16, try bfloat16")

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
            stalled_pages=self._receiver.stalled_pages,
            running_requests=self._scheduler.num_admitted,
            queued_requests=len(self._scheduler.waiting) + len(self._compiling),
        )
        if self._outbox:
            events = self._outbox
            self._outbox = []
            self.on_events(events)
