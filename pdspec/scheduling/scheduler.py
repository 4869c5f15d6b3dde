"""Decides each step: which rows run, and who gives way when pages run out."""

import itertools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pdspec.core.config import SchedulerConfig
from pdspec.core.plan import Echo, Entries, Flags, Ints, Phase, Plan
from pdspec.scheduling.admission import Admission
from pdspec.scheduling.chunks import ChunkPolicy
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.pages import PagePool
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.speculation import Speculation
from pdspec.scheduling.table import RequestTable


@dataclass(slots=True)
class Schedule:
    plan: Plan
    batch: list[Sequence]  # one for each of the plan's entries
    prompt_rows: int = 0
    admitted: list[Sequence] = field(default_factory=list)  # just seated; for an inbound one, that is its reservation
    revoked: list[Sequence] = field(default_factory=list)  # reservations whose pages the streams needed


class Committed(NamedTuple):
    """What a step added to each of its requests."""

    live: Flags  # false for one that has gone, or that sat the step out
    first: Flags  # whether these are its first tokens on this worker
    finished: Flags
    counts: Ints
    tokens: list[tuple[int, ...]]


class _Rows(NamedTuple):
    """Some requests' part in the step that is being planned."""

    seats: Ints
    known: Ints
    guesses: Ints
    samples: Flags
    drafting: Flags


_NO_SEATS = np.zeros(0, np.int64)
_NO_ROWS = _Rows(_NO_SEATS, _NO_SEATS, _NO_SEATS, np.zeros(0, bool), np.zeros(0, bool))
_NO_PLAN = Plan.of()


class Scheduler:
    """Streams come first, then prompts, then new requests.

    When pages run out, drafts shrink first. Then reservations give way, and last the youngest request, which is
    computed again later.
    """

    def __init__(self, config: SchedulerConfig, pool: PagePool, speculation: Speculation) -> None:
        self.speculation = speculation
        self.pool = pool
        self.table = RequestTable(config.max_running, speculation.most_guesses, speculation.needs.lead)
        self.receiving: set[Sequence] = set()  # inbound requests that were given a reservation
        self.preemptions = 0
        self.recomputed_tokens = 0
        self._draft = speculation.needs
        self._kv = KvManager(config, pool, self.table, self._draft)
        self._chunks = ChunkPolicy(config.chunk_rows)
        self._admission = Admission(self._kv, self.table, self._chunks, self._draft)
        self.waiting = self._admission.waiting
        self._arrived: list[Sequence] = []  # running, but yet to grow their first trees
        self._departed: set[Sequence] = set()  # removed, but with a step pending
        self._seats = list(reversed(range(config.max_running)))
        self._admissions = itertools.count()
        self._gave_way = False

    @property
    def seated(self) -> int:
        return len(self.table.sequences) - len(self._departed)

    @property
    def unfinished(self) -> bool:
        """Whether the last schedule left something that the next may do, even if no command comes."""
        return self._admission.unfinished or self._gave_way

    def computed(self, sequence: Sequence) -> int:
        seat = sequence.seat
        return int(self.table.computed[seat]) if seat >= 0 else 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            self._admission.forget(sequence)
        self.receiving.discard(sequence)
        if sequence in self._arrived:
            self._arrived.remove(sequence)
        if sequence.seat < 0:
            return
        self.table.running[sequence.seat] = False
        if self.table.pending_steps[sequence.seat]:
            self._departed.add(sequence)
        else:
            self._unseat(sequence)

    def recompute(self, sequence: Sequence) -> None:
        """Takes back a request's pages and puts it first in line. Whatever of it is still cached will be found."""
        self.remove(sequence)
        if sequence.route is Route.INBOUND:
            sequence.route = Route.LOCAL
        self.waiting.put_first(sequence)

    def receive(self, sequence: Sequence) -> None:
        """Starts an inbound request whose KV has arrived for all but its last token."""
        table = self.table
        seat = sequence.seat
        computed = len(sequence.tokens) - 1
        if table.absorbed[seat] == table.computed[seat]:  # the pages that came have their draft half
            table.absorbed[seat] = computed
        table.computed[seat] = computed
        table.length[seat] = len(sequence.tokens)
        table.running[seat] = True
        sequence.route = Route.LOCAL
        self.receiving.remove(sequence)
        self._kv.start(sequence)
        self._kv.publish(np.array([seat]))
        self._arrived.append(sequence)

    def resume(self) -> Schedule:
        """Grows the first trees of the requests just received, so that their first step already speculates."""
        if not self._arrived:
            return Schedule(_NO_PLAN, [])
        seats = np.array([sequence.seat for sequence in self._arrived])
        self._arrived = []
        seats = seats[self.speculation.starts_drafting(self.table, seats)]
        zeros = np.zeros(len(seats), np.int64)
        rows = _Rows(seats, zeros, zeros, samples=zeros != 0, drafting=zeros == 0)
        return self._launch(rows, Phase.RESUME, self.speculation.deepest)

    def schedule(self, pages_returning: bool = False) -> Schedule:
        """`pages_returning` says that reads which nobody waits for are about to give their pages back."""
        revoked: list[Sequence] = []
        self._gave_way = False
        decoding, prompts = self.table.active()
        if not self._make_room(decoding, revoked, pages_returning):
            if self.table.pending_steps.any():
                return Schedule(_NO_PLAN, [])
            has_pages = self._least_pages(decoding) <= self.table.page_count[decoding]
            decoding = decoding[self.table.running[decoding] & has_pages]
            schedule = self._launch(self._decode_rows(decoding, 0, lean=True), Phase.DECODE, self.speculation.depth)
            schedule.revoked = revoked
            return schedule

        chunks, admitted = self._prompt_rows(prompts)
        prompt_rows = int(chunks.known.sum())
        rows = self._decode_rows(decoding, prompt_rows)
        if prompt_rows:
            rows = _Rows._make(np.concatenate(both) for both in zip(rows, chunks, strict=True))
        schedule = self._launch(rows, Phase.PROMPT if prompt_rows else Phase.DECODE, self.speculation.depth)
        schedule.prompt_rows = prompt_rows
        schedule.admitted = admitted
        return schedule

    def commit(self, schedule: Schedule, tokens: Ints, counts: Ints) -> Committed:
        """Takes the oldest pending step's tokens: [requests, width], of which each request has its count."""
        table = self.table
        work = schedule.plan.work
        seats = work.seats
        table.land(schedule.plan)
        live = table.running[seats] & (work.known + work.absorbs > 0)
        sampled = live & (work.samples > 0)
        lengths = table.length[seats]
        room = table.max_len[seats] - lengths
        counts = np.minimum(counts, room) * sampled
        finished = sampled & (counts == room)

        kept = _rows_of(tokens, counts)
        for entry, (sequence, new) in enumerate(zip(schedule.batch, kept, strict=True)):
            if not sequence.stops.isdisjoint(new):
                count = 1 + next(index for index, token in enumerate(new) if token in sequence.stops)
                kept[entry] = new = new[:count]
                counts[entry] = count
                finished[entry] = True
            sequence.tokens += new
        for entry in finished.nonzero()[0].tolist():
            schedule.batch[entry].finished = True

        table.length[seats] = lengths + counts
        table.computed[seats] += work.known + np.maximum(counts - 1, 0)
        self._absorbed(schedule, live)
        self._kv.publish(seats[live])
        for sequence in [each for each in self._departed if not table.pending_steps[each.seat]]:
            self._departed.remove(sequence)
            self._unseat(sequence)
        return Committed(live, sampled & (lengths == table.given_len[seats]), finished, counts, kept)

    def _absorbed(self, schedule: Schedule, live: Flags) -> None:
        work = schedule.plan.work
        absorbing = live & (work.absorbs > 0)
        seats = work.seats[absorbing]
        self.table.absorbed[seats] = self.table.computed[seats] + self._draft.lead
        if self.pool.draftless:
            for entry in np.flatnonzero(absorbing & (work.lag > 0)).tolist():
                self.pool.draftless.difference_update(schedule.batch[entry].pages)

    def _least_pages(self, seats: Ints) -> Ints:
        """For a step with no drafts."""
        return self._kv.pages_for(self.table.longest(seats) + self._draft.lead)

    def _make_room(self, decoding: Ints, revoked: list[Sequence], pages_returning: bool) -> bool:
        """Gives each stream the pages for its next token. Says whether it could, with nobody giving way."""
        table = self.table

        def fits(seats: Ints) -> bool:
            needs = self._least_pages(seats)
            if np.maximum(needs - table.page_count[seats], 0).sum() > self.pool.available:
                return False
            self._kv.grow(seats, needs)
            return True

        if fits(decoding):
            return True
        if table.pending_steps.any():  # once those are read, bounds become lengths, and some requests may have ended
            return False
        self._kv.trim(decoding, self._least_pages(decoding))
        while not fits(decoding[table.running[decoding]]):
            if reservations := [sequence for sequence in self.receiving if sequence.seat >= 0]:
                revoked.append(self._revoke(max(reservations, key=_seniority)))
            elif revoked or pages_returning:  # the reads into a reservation's pages have yet to let go of them
                break
            else:
                self._preempt(max(table.sequences.values(), key=_seniority))
        return False

    def _revoke(self, sequence: Sequence) -> Sequence:
        """It stays among the receiving, so that its hand-over ends as usual. It is then computed here."""
        self.preemptions += 1
        self._gave_way = True
        sequence.lost_tokens = sequence.request.prompt_len
        self._unseat(sequence)
        return sequence

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._gave_way = True
        sequence.lost_tokens = self.computed(sequence)
        self.recompute(sequence)

    def _decode_rows(self, seats: Ints, prompt_rows: int, lean: bool = False) -> _Rows:
        """The streams have the pages for their next token. With `lean`, they get no more for their drafts."""
        if not len(seats):
            self.speculation.depth = self.speculation.deepest
            return _NO_ROWS
        ones = np.ones(len(seats), np.int64)
        guesses = self.speculation.guesses(self.table, seats, self._kv.pool_tokens, prompt_rows)
        drafting = self.speculation.drafters(self.table, seats)
        if self.speculation.most_guesses:
            guesses, drafting = self._fit_drafts(seats, guesses, drafting, 0 if lean else self.pool.available)
        return _Rows(seats, ones, guesses, ones > 0, drafting)

    def _fit_drafts(self, seats: Ints, guesses: Ints, drafting: Flags, available: int) -> tuple[Ints, Flags]:
        """Finds pages for the guesses, and for the draft model to grow its trees in. What has none is left out."""
        table = self.table
        longest = table.longest(seats)
        wanted = self._kv.pages_for(longest + guesses + np.where(drafting, self._draft.lookahead, self._draft.lead))
        missing = np.maximum(wanted - table.page_count[seats], 0)
        if missing.sum() <= available:
            self._kv.grow(seats, wanted)
            return guesses, drafting
        oldest_first = np.argsort(table.seniority[seats])
        served = np.empty(len(seats), bool)
        served[oldest_first] = missing[oldest_first].cumsum() <= available
        self._kv.grow(seats[served], wanted[served])
        whole = served | (missing == 0)
        spare_slots = table.page_count[seats] * self._kv.page_size - longest - self._draft.lead
        return np.where(whole, guesses, np.clip(spare_slots, 0, guesses)), drafting & whole

    def _prompt_rows(self, prompts: Ints) -> tuple[_Rows, list[Sequence]]:
        """Admits new requests, and shares out the step's prompt rows."""
        table = self.table
        seats = sorted(prompts.tolist(), key=table.seniority.__getitem__)
        left = [table.uncomputed(seat) for seat in seats]
        admitted = []
        for sequence in self._admission.admit(left, len(self._seats)):
            self._seat(sequence)
            admitted.append(sequence)
            if sequence.route is not Route.INBOUND:
                seats.append(sequence.seat)
                left.append(table.uncomputed(sequence.seat))
        if not seats:
            return _NO_ROWS, admitted
        known = np.array(self._chunks.share(left))
        chosen = known > 0
        samples = (known == left)[chosen]
        running = np.array(seats)[chosen]
        drafting = self.speculation.starts_drafting(table, running)
        return _Rows(running, known[chosen], np.zeros_like(running), samples, drafting), admitted

    def _seat(self, sequence: Sequence) -> None:
        size = self._kv.page_size
        computed = sequence.hits * size
        absorbed = computed
        if draftless := self.pool.draftless:
            hits = sequence.pages[: sequence.hits]
            absorbed = next((index * size for index, page in enumerate(hits) if page in draftless), computed)
        if sequence.seniority is None:
            sequence.seniority = next(self._admissions)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(computed, sequence.request.prompt_len)
            sequence.queued_seconds = time.monotonic() - sequence.arrived
        self.recomputed_tokens += max(sequence.lost_tokens - computed, 0)
        sequence.lost_tokens = 0
        sequence.seat = self._seats.pop()
        self.table.seat(sequence, computed, absorbed)
        if sequence.route is Route.INBOUND:
            self.receiving.add(sequence)
        else:
            self._kv.start(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        self._kv.release(sequence)
        self.table.unseat(sequence.seat)
        self._seats.append(sequence.seat)
        sequence.seat = -1

    def _launch(self, rows: _Rows, phase: Phase, depth: int) -> Schedule:
        """Makes the plan, and counts it as pending."""
        if not len(rows.seats):
            return Schedule(_NO_PLAN, [])
        table = self.table
        seats = rows.seats
        grows = rows.drafting if phase is Phase.RESUME else rows.drafting & rows.samples
        tree = self._draft.tree
        # Only a model that needs nothing but tokens may lag, and not over pages that are to be handed over.
        absorbs = rows.drafting | table.outbound[seats] | (not self._draft.lead)
        entries = Entries(
            seats=seats,
            known=rows.known,
            guesses=rows.guesses,
            samples=rows.samples.astype(np.int64),
            absorbs=absorbs.astype(np.int64),
            masked=(table.constrained[seats] & rows.samples).astype(np.int64),
            drafts=grows * (tree.guesses_at(depth) if tree else 0),
            lag=table.lag(seats),
            options=(table.options | (table.length < table.min_len))[seats].astype(np.int64),
            logprobs=table.logprobs[seats],
        )
        columns = np.array(entries)
        if tree:
            columns = columns.take(np.argsort(~grows, kind="stable"), axis=1)
        seatings, grants = self._kv.updates()
        plan = Plan(columns, seatings, grants, phase, depth)
        batch = [table.sequences[seat] for seat in plan.work.seats.tolist()]
        if phase is Phase.PROMPT:
            plan.echoes = self._echoes(plan.work, batch)
        table.launch(plan)
        return Schedule(plan, batch)

    def _echoes(self, work: Entries, batch: list[Sequence]) -> list[Echo]:
        """The prompt tokens that this step's rows must score."""
        echoes = []
        for entry in np.flatnonzero(work.logprobs >= 0).tolist():
            sequence = batch[entry]
            start = self.computed(sequence) + int(self.table.pending_known[sequence.seat])
            first = max(start, sequence.unscored)
            end = min(start + int(work.known[entry]) + 1, sequence.request.prompt_len)
            if tokens := sequence.tokens[first + 1 : end]:
                echoes.append(Echo(entry, first - start, tokens))
        return echoes


def _rows_of(tokens: Ints, counts: Ints) -> list[tuple[int, ...]]:
    """The first `counts` of each row. Under load most rows have one token, and those take the quick way."""
    rows: list[tuple[int, ...]] = list(zip(tokens[:, 0].tolist(), strict=True))
    others = (counts != 1).nonzero()[0]
    for entry, row, count in zip(others.tolist(), tokens[others].tolist(), counts[others].tolist(), strict=True):
        rows[entry] = tuple(row[:count])
    return rows


def _seniority(sequence: Sequence) -> int:
    return sequence.seniority or 0
