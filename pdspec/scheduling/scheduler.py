"""Decides each step: who is admitted, who is pre-empted, and which rows run."""

import dataclasses
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from pdspec.core.config import SchedulerConfig
from pdspec.core.plan import PageGrant, Phase, Plan, Seating, Tree, Work
from pdspec.scheduling.pages import PagePool
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.speculation import Speculation

_Entry = tuple[Sequence, Work]


@dataclass(frozen=True, slots=True)
class Schedule:
    plan: Plan
    batch: list[Sequence]  # one for each of the plan's work
    reserved: list[Sequence] = field(default_factory=list)  # inbound requests whose pages were just set aside


class Scheduler:
    """First come, first served. Under pressure the youngest request gives way, and is later computed again.

    A step may be scheduled while the last is in flight. The device then knows each request's true length and tree, and
    the scheduler only their bounds.
    """

    def __init__(self, config: SchedulerConfig, pool: PagePool, speculation: Speculation) -> None:
        self.speculation = speculation
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.receiving: set[Sequence] = set()
        self.preemptions = 0
        self._config = config
        self._draft = speculation.needs
        self._arrived: list[Sequence] = []  # running, but yet to grow their first trees
        self._departed: set[Sequence] = set()  # removed, but with a step in flight
        self._seats = list(reversed(range(config.max_running)))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.seat < 0:
            self.waiting.remove(sequence)
            return
        if sequence in self.receiving:
            self.receiving.remove(sequence)
        else:
            self.running.remove(sequence)
        if sequence in self._arrived:
            self._arrived.remove(sequence)
        if sequence.flights:
            self._departed.add(sequence)
        else:
            self._unseat(sequence)

    def recompute(self, sequence: Sequence) -> None:
        """Takes back a request's pages and puts it first in line. Whatever of it is still cached will be found."""
        self.remove(sequence)
        sequence.route = Route.LOCAL if sequence.route is Route.INBOUND else sequence.route
        self.waiting.appendleft(sequence)

    def receive(self, sequence: Sequence) -> None:
        """Starts an inbound request whose KV has arrived for all but its last token."""
        self.receiving.remove(sequence)
        self.running.append(sequence)
        if sequence.absorbed == sequence.computed:  # the pages that came have their draft half
            sequence.absorbed = len(sequence.tokens) - 1
        sequence.route, sequence.computed = Route.LOCAL, len(sequence.tokens) - 1
        self._publish(sequence)
        if self.speculation.starts_drafting(sequence):
            self._arrived.append(sequence)

    def resume(self) -> Schedule:
        """Grows the first trees of the requests just received, so that their first step already speculates."""
        arrived, self._arrived, depth = self._arrived, [], self.speculation.deepest
        size, lead = self._draft.tree.guesses if self._draft.tree else 0, self._draft.lead
        entries = [(s, Work(s.seat, 0, samples=False, drafts=size, lag=s.lag(lead))) for s in arrived if size]
        return Schedule(self._plan(entries, Phase.RESUME, depth), [sequence for sequence, _ in entries])

    def schedule(self) -> Schedule:
        active = [sequence for sequence in self.running if not sequence.leaving]
        prompts = deque(sequence for sequence in active if not sequence.decoding)
        coming = min(sum(sequence.uncomputed for sequence in prompts), self._config.chunk_rows)
        entries, starved = self._schedule_decodes([sequence for sequence in active if sequence.decoding], coming)
        reserved, phase = [], Phase.DECODE
        rows = 0 if starved else self._config.chunk_rows
        prompts = deque(sequence for sequence in prompts if sequence.seat >= 0)
        while rows and (sequence := prompts.popleft() if prompts else self._admit()):
            if sequence.route is Route.INBOUND:
                reserved.append(sequence)
                continue
            entries.append((sequence, work := self._chunk(sequence, rows)))
            rows, phase = rows - work.known, Phase.PROMPT
        entries.sort(key=lambda entry: not entry[1].drafts)
        plan = self._plan(entries, phase, self.speculation.depth)
        return Schedule(plan, [sequence for sequence, _ in entries], reserved)

    def commit(self, sequence: Sequence, tokens: list[int]) -> list[int] | None:
        """Lands a request's oldest step. Returns the tokens that count, or None if the request has been removed."""
        work = sequence.flights.pop(0)
        if sequence in self._departed:
            if not sequence.flights:
                self._departed.remove(sequence)
                self._unseat(sequence)
            return None
        kept = sequence.extend(tokens) if work.samples else []
        sequence.computed += work.known + max(len(kept) - 1, 0)
        if work.absorbs:
            sequence.absorbed = sequence.computed + self._draft.lead
            if work.lag:
                self.pool.draftless.difference_update(sequence.pages)
        self._publish(sequence)
        return kept

    def _schedule_decodes(self, decoding: list[Sequence], prompt_rows: int) -> tuple[list[_Entry], bool]:
        """Also says whether it stopped short, to wait for the pages of a request that is in flight."""
        shares = self.speculation.guesses(decoding, self.pool.total * self._config.page_size, prompt_rows)
        drafters = self.speculation.drafters(decoding)
        entries: list[_Entry] = []
        for sequence, guesses in zip(decoding, shares, strict=True):
            # Victims are the youngest, so none has been scheduled yet.
            while sequence.seat >= 0 and not self._grow(sequence, sequence.longest + guesses):
                if sequence.flights or self.running[-1].flights or self._departed:
                    return entries, True
                self.preemptions += 1
                self.recompute(self.running[-1])
            if sequence.seat >= 0:
                entries.append((sequence, self._work(sequence, 1, guesses, True, sequence in drafters)))
        return entries, False

    def _chunk(self, sequence: Sequence, rows: int) -> Work:
        known = min(sequence.uncomputed, rows)
        work = self._work(sequence, known, 0, known == sequence.uncomputed, self.speculation.starts_drafting(sequence))
        start = len(sequence.tokens) - sequence.uncomputed
        first = max(start, sequence.unscored)
        if echo := sequence.tokens[first + 1 : min(start + known + 1, sequence.request.prompt_len)]:
            return dataclasses.replace(work, echo=echo, echo_row=first - start)
        return work

    def _work(self, sequence: Sequence, known: int, guesses: int, samples: bool, drafting: bool) -> Work:
        sampling, tree = sequence.request.sampling, self._draft.tree
        return Work(
            *(sequence.seat, known, guesses, samples),
            drafts=tree.guesses_at(self.speculation.depth) if tree and drafting and samples else 0,
            tree=sequence.proposed if guesses else None,
            absorbs=self.speculation.absorbs(sequence, drafting),
            lag=sequence.lag(self._draft.lead),
            penalised=sampling.penalised,
            logprobs=sampling.logprobs,
        )

    def _admit(self) -> Sequence | None:
        """Seats the first in line, if there are pages for all of its known tokens."""
        if not self.waiting or not self._seats:
            return None
        sequence, size = self.waiting[0], self._config.page_size
        inbound = sequence.route is Route.INBOUND
        # A request that is computed here needs some rows' logits, so those rows cannot come from the cache.
        reusable = len(sequence.tokens) - self._draft.overhang if inbound else len(sequence.tokens) - 1
        keys = self._keys(sequence, 0, min(reusable, sequence.unscored) // size)
        if not (acquired := self.pool.acquire(self._pages_for(len(sequence.tokens) + inbound), keys)):
            return None
        self.waiting.popleft()
        sequence.seat = self._seats.pop()
        sequence.pages, sequence.published = acquired
        hits = sequence.pages[: sequence.published]
        sequence.computed = len(hits) * size
        sequence.absorbed = next((i for i, page in enumerate(hits) if page in self.pool.draftless), len(hits)) * size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.request.prompt_len)
            sequence.queued_seconds = time.monotonic() - sequence.arrived
        if inbound:
            self.receiving.add(sequence)
        else:
            self.running.append(sequence)
        return sequence

    def _unseat(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        self._seats.append(sequence.seat)
        sequence.seat, sequence.pages, sequence.drafted, sequence.proposed = -1, [], Tree(), None
        sequence.computed = sequence.absorbed = sequence.granted = sequence.published = 0
        sequence.offered = []

    def _pages_for(self, slots: int) -> int:
        # A request as long as the pool still runs: what its drafter writes past the end goes to the sink page.
        return min(-(-(slots + self._draft.lookahead) // self._config.page_size), self.pool.total)

    def _grow(self, sequence: Sequence, slots: int) -> bool:
        missing = self._pages_for(slots) - len(sequence.pages)
        if missing > 0 and (acquired := self.pool.acquire(missing)):
            sequence.pages += acquired[0]
            return True
        return missing <= 0

    def _keys(self, sequence: Sequence, first: int, end: int) -> Iterable[bytes]:
        """Without a prefix cache, pages are still shared among the choices of one prompt."""
        scope = "" if self._config.prefix_cache else sequence.request.family
        if not self._config.prefix_cache and not scope:
            return ()
        return sequence.keys(first, end, self._config.page_size, self._draft.overhang, scope)

    def _publish(self, sequence: Sequence) -> None:
        size = self._config.page_size
        full = min(sequence.computed, len(sequence.tokens) - self._draft.overhang) // size
        for key in self._keys(sequence, sequence.published, full):
            self.pool.publish(page := sequence.pages[sequence.published], key)
            sequence.published += 1
            if sequence.absorbed < sequence.published * size:
                self.pool.draftless.add(page)
            else:
                self.pool.draftless.discard(page)

    def _plan(self, entries: list[_Entry], phase: Phase, depth: int) -> Plan:
        seatings, grants = [], []
        for s, work in entries:
            s.flights.append(work)
            if not s.granted:
                sampling, prompt_len = s.request.sampling, s.request.prompt_len
                seatings.append(Seating(s.seat, tuple(s.tokens), s.computed, sampling, prompt_len, s.absorbed))
            if s.granted < len(s.pages):
                grants.append(PageGrant(s.seat, s.granted, s.pages[s.granted :]))
                s.granted = len(s.pages)
        return Plan(seatings, grants, [work for _, work in entries], phase, depth)
