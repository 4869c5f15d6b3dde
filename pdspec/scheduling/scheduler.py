"""Decides each step: which rows run, and who gives way when pages run out."""

import itertools
import time

import numpy as np

from pdspec.cache.pages import PagePool
from pdspec.core.config import SchedulerConfig
from pdspec.core.step import Flags, Ints, Phase
from pdspec.scheduling.admission import Admission
from pdspec.scheduling.chunks import ChunkPolicy
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.steps import NO_ROWS, Committed, Rows, Schedule, Steps
from pdspec.scheduling.table import RequestTable
from pdspec.spec.policy import Speculation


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
        self._steps = Steps(self.table, self._kv, self._draft)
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
        if self.table.running[sequence.seat]:
            self._kv.publish(np.array([sequence.seat]), leaving=True)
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
            return Schedule.empty()
        seats = np.array([sequence.seat for sequence in self._arrived])
        self._arrived = []
        seats = seats[self.speculation.starts_drafting(self.table, seats)]
        zeros = np.zeros(len(seats), np.int64)
        rows = Rows(seats, zeros, zeros, samples=zeros != 0, drafting=zeros == 0)
        return self._steps.launch(rows, Phase.RESUME, self.speculation.deepest)

    def schedule(self, pages_returning: bool = False) -> Schedule:
        """`pages_returning` says that reads which nobody waits for are about to give their pages back."""
        revoked: list[Sequence] = []
        self._gave_way = False
        decoding, prompts = self.table.active()
        if not self._make_room(decoding, revoked, pages_returning):
            if self.table.pending_steps.any():
                return Schedule.empty()
            has_pages = self._least_pages(decoding) <= self.table.page_count[decoding]
            decoding = decoding[self.table.running[decoding] & has_pages]
            schedule = self._steps.launch(
                self._decode_rows(decoding, 0, lean=True), Phase.DECODE, self.speculation.depth
            )
            schedule.revoked = revoked
            return schedule

        chunks, admitted = self._prompt_rows(prompts)
        prompt_rows = int(chunks.known.sum())
        rows = self._decode_rows(decoding, prompt_rows)
        if prompt_rows:
            rows = Rows._make(np.concatenate(both) for both in zip(rows, chunks, strict=True))
        schedule = self._steps.launch(rows, Phase.PROMPT if prompt_rows else Phase.DECODE, self.speculation.depth)
        schedule.prompt_rows = prompt_rows
        schedule.admitted = admitted
        return schedule

    def commit(self, schedule: Schedule, tokens: Ints, counts: Ints) -> Committed:
        """Takes the oldest pending step's tokens: [requests, width], of which each request has its count."""
        committed = self._steps.commit(schedule, tokens, counts)
        for sequence in [each for each in self._departed if not self.table.pending_steps[each.seat]]:
            self._departed.remove(sequence)
            self._unseat(sequence)
        return committed

    def _least_pages(self, seats: Ints) -> Ints:
        """For a step with no drafts."""
        return self._kv.pages_for(self.table.longest(seats) + self._draft.lead)

    def _make_room(self, decoding: Ints, revoked: list[Sequence], pages_returning: bool) -> bool:
        """Gives each stream the pages for its next token. Says whether it could, with nobody giving way."""
        table = self.table

        def fits(seats: Ints) -> bool:
            needs = self._least_pages(seats)
            missing = self._kv.missing(seats, needs)
            if missing > self.pool.available:
                return False
            if missing:
                self._kv.grow(seats, needs)
                self._kv.grow_ahead(seats)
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

    def _decode_rows(self, seats: Ints, prompt_rows: int, lean: bool = False) -> Rows:
        """The streams have the pages for their next token. With `lean`, they get no more for their drafts."""
        if not len(seats):
            self.speculation.depth = self.speculation.deepest
            return NO_ROWS
        ones = np.ones(len(seats), np.int64)
        guesses = self.speculation.guesses(self.table, seats, self._kv.pool_tokens, prompt_rows)
        drafting = self.speculation.drafters(self.table, seats)
        if self.speculation.most_guesses:
            guesses, drafting = self._fit_drafts(seats, guesses, drafting, 0 if lean else self.pool.available)
        return Rows(seats, ones, guesses, ones > 0, drafting)

    def _fit_drafts(self, seats: Ints, guesses: Ints, drafting: Flags, available: int) -> tuple[Ints, Flags]:
        """Finds pages for the guesses, and for the draft model to grow its trees in. What has none is left out."""
        table = self.table
        longest = table.longest(seats)
        wanted = self._kv.pages_for(longest + guesses + np.where(drafting, self._draft.lookahead, self._draft.lead))
        missing = np.maximum(wanted - table.page_count[seats], 0)
        if not missing.any():
            return guesses, drafting
        if missing.sum() <= available:
            self._kv.grow(seats, wanted)
            self._kv.grow_ahead(seats)
            return guesses, drafting
        oldest_first = np.argsort(table.seniority[seats])
        served = np.empty(len(seats), bool)
        served[oldest_first] = missing[oldest_first].cumsum() <= available
        self._kv.grow(seats[served], wanted[served])
        whole = served | (missing == 0)
        spare_slots = table.page_count[seats] * self._kv.page_size - longest - self._draft.lead
        return np.where(whole, guesses, np.clip(spare_slots, 0, guesses)), drafting & whole

    def _prompt_rows(self, prompts: Ints) -> tuple[Rows, list[Sequence]]:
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
            return NO_ROWS, admitted
        known = np.array(self._chunks.share(left))
        chosen = known > 0
        samples = (known == left)[chosen]
        running = np.array(seats)[chosen]
        drafting = self.speculation.starts_drafting(table, running)
        return Rows(running, known[chosen], np.zeros_like(running), samples, drafting), admitted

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


def _seniority(sequence: Sequence) -> int:
    return sequence.seniority or 0
