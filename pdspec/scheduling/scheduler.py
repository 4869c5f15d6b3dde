"""Decides each step: which tokens run, and who gives way when pages run out."""

import itertools
import time

import numpy as np

from pdspec.cache.pages import PagePool
from pdspec.cache.tables import PageTables
from pdspec.core.config import SchedulerConfig
from pdspec.core.step import Flags, Ints, Phase
from pdspec.scheduling.admission import Admission
from pdspec.scheduling.chunks import ChunkPolicy
from pdspec.scheduling.hybrid import HybridKvManager
from pdspec.scheduling.images import ImageCache
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.policy import SpeculationPolicy
from pdspec.scheduling.sequence import Route, Sequence, Status
from pdspec.scheduling.sliding import SlidingKvManager
from pdspec.scheduling.steps import NOTHING_SCHEDULED, Committed, Schedule, Scheduled, Steps
from pdspec.scheduling.stored import NoTiers
from pdspec.scheduling.table import RequestTable


class Scheduler:
    """Streams come first, then prompts, then new requests.

    When pages run out, drafts shrink first. Then reads from cache tiers give way, then
    reservations, and last the youngest request, which is computed again later.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        pool: PagePool,
        speculation: SpeculationPolicy,
        tables: PageTables | None = None,
        context_length: int = 0,
        image_placeholder: int | None = None,
    ) -> None:
        """By default the model has one page table, and keeps every token."""
        self.tables = tables or PageTables(config.page_size)
        self.speculation = speculation
        self.pool = pool
        self._draft = speculation.needs
        self.table = RequestTable(config.max_running, speculation.max_draft_tokens, self._draft.draft_slots_ahead)
        self.preemptions = 0
        self.recomputed_tokens = 0
        self.kv = _manager_of(self.tables)(config, pool, self.table, self._draft, self.tables, context_length)
        self.pool_tokens = self.kv.pool_tokens  # no longer request fits
        self.images = ImageCache(self.table, image_placeholder, self._draft.tokens_after_page)
        self._steps = Steps(self.table, self.kv, self._draft, self.images)
        self._chunks = ChunkPolicy(config.chunk_size)
        self._admission = Admission(self.kv, self._chunks, self._draft, self.images)
        self.waiting = self._admission.waiting
        self._arrived: list[Sequence] = []  # running, but yet to grow their first trees
        self._leaving: set[Sequence] = set()
        self._free_indices = list(reversed(range(config.max_running)))
        self._admissions = itertools.count()
        self._revoked: list[Sequence] = []  # this and the next gave way in the latest schedule
        self._preempted: list[Sequence] = []

    @property
    def tiers(self) -> NoTiers:
        return self._admission.tiers

    @tiers.setter
    def tiers(self, tiers: NoTiers) -> None:
        self._admission.tiers = tiers

    @property
    def num_admitted(self) -> int:
        return len(self.table.sequences) - len(self._leaving)

    @property
    def unfinished(self) -> bool:
        """Whether the last schedule left something that the next may do, even if no command comes."""
        return self._admission.unfinished or bool(self._revoked or self._preempted)

    def computed(self, sequence: Sequence) -> int:
        if not sequence.admitted:
            return 0
        return int(self.table.computed[sequence.req_index])

    def add(self, sequence: Sequence) -> None:
        sequence.status = Status.WAITING
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.status is Status.WAITING:
            self.waiting.remove(sequence)
            self._admission.forget(sequence)
        if sequence in self._arrived:
            self._arrived.remove(sequence)
        if not sequence.admitted:
            sequence.status = Status.REMOVED
            return
        if sequence.status is Status.RUNNING:
            self.kv.publish(np.array([sequence.req_index]), leaving=True)
        self.table.running[sequence.req_index] = False
        if self.table.pending_steps[sequence.req_index]:
            sequence.status = Status.LEAVING
            self._leaving.add(sequence)
        else:
            self._free_request(sequence, Status.REMOVED)

    def preempt(self, sequence: Sequence) -> None:
        """Takes a running request's pages for the others. No step may be pending for it."""
        self.preemptions += 1
        self._preempted.append(sequence)
        sequence.lost_tokens = self.computed(sequence)
        self.recompute(sequence)

    def recompute(self, sequence: Sequence) -> None:
        """Takes back a request's pages and puts it first in line. It will find what is still cached."""
        self.remove(sequence)
        if sequence.route is Route.INBOUND:
            sequence.route = Route.LOCAL
        sequence.status = Status.WAITING
        self.waiting.put_first(sequence)

    def receive(self, sequence: Sequence) -> None:
        """Starts an inbound request whose KV has arrived for all but its last token."""
        table = self.table
        req_index = sequence.req_index
        computed = len(sequence.tokens) - 1
        if table.draft_computed[req_index] == table.computed[req_index]:
            table.draft_computed[req_index] = computed  # the pages that came have their draft KV
        table.computed[req_index] = computed
        table.length[req_index] = len(sequence.tokens)
        table.running[req_index] = True
        sequence.route = Route.LOCAL
        sequence.status = Status.RUNNING
        self.kv.start(sequence)
        self.kv.advance(np.array([req_index]))
        self._arrived.append(sequence)

    def resume(self) -> Schedule:
        """Grows the first trees of the requests just received, so that their first step speculates."""
        if not self._arrived:
            return Schedule.empty()
        req_indices = np.array([sequence.req_index for sequence in self._arrived])
        self._arrived = []
        req_indices = req_indices[self.speculation.starts_drafting(self.table, req_indices)]
        zeros = np.zeros(len(req_indices), np.int64)
        everyone = np.ones(len(req_indices), bool)
        scheduled = Scheduled(req_indices, zeros, zeros, samples=~everyone, drafting=everyone)
        return self._steps.launch(scheduled, Phase.RESUME, self.speculation.deepest)

    def schedule(self, pages_returning: bool = False) -> Schedule:
        """`pages_returning` says that abandoned reads are about to give their pages back."""
        self._revoked = []
        self._preempted = []
        schedule = self._schedule(pages_returning)
        schedule.revoked = self._revoked
        schedule.preempted = self._preempted
        return schedule

    def commit(self, schedule: Schedule, tokens: Ints, counts: Ints) -> Committed:
        """Takes the oldest pending step's tokens, [requests, nodes], and how many of each count."""
        committed = self._steps.commit(schedule, tokens, counts)
        gone = [each for each in self._leaving if not self.table.pending_steps[each.req_index]]
        for sequence in gone:
            self._leaving.remove(sequence)
            self._free_request(sequence, Status.REMOVED)
        return committed

    def _schedule(self, pages_returning: bool) -> Schedule:
        decoding, prompts = self.table.active()
        if not self._make_room(decoding, pages_returning):
            if self.table.pending_steps.any():
                return Schedule.empty()
            has_pages = self._least_pages(decoding) <= self.table.page_count[decoding]
            decoding = decoding[self.table.running[decoding] & has_pages]
            scheduled = self._schedule_decodes(decoding, 0, lean=True)
            return self._steps.launch(scheduled, Phase.DECODE, self.speculation.depth)

        chunks, admitted = self._schedule_prompts(prompts)
        num_prompt_tokens = int(chunks.num_scheduled_tokens.sum())
        scheduled = self._schedule_decodes(decoding, num_prompt_tokens)
        phase = Phase.DECODE
        if num_prompt_tokens:
            phase = Phase.PROMPT
            scheduled = Scheduled._make(np.concatenate(both) for both in zip(scheduled, chunks, strict=True))
        schedule = self._steps.launch(scheduled, phase, self.speculation.depth)
        schedule.num_prompt_tokens = num_prompt_tokens
        schedule.admitted = admitted
        if len(prompts) and not schedule.batch and not admitted:
            self._unblock_prompts(pages_returning)
        return schedule

    def _least_pages(self, req_indices: Ints) -> Ints:
        """For a step with no drafts."""
        return self.kv.pages_for(self.table.longest(req_indices) + self._draft.draft_slots_ahead)

    def _make_room(self, decoding: Ints, pages_returning: bool) -> bool:
        """Gives each stream the pages for its next token. Says whether it could, with nobody giving way."""
        table = self.table

        def fits(req_indices: Ints) -> bool:
            needs = self._least_pages(req_indices)
            missing = self.kv.missing(req_indices, needs)
            if missing > self.pool.available:
                return False
            if missing:
                self.kv.grow(req_indices, needs)
                self.kv.grow_ahead(req_indices)
            return True

        if fits(decoding):
            return True
        if table.pending_steps.any():
            # Once those are read, bounds become lengths, and some requests may have ended.
            return False
        self.kv.trim(decoding, self._least_pages(decoding))
        while not fits(decoding[table.running[decoding]]):
            if not self._give_way(pages_returning):
                break
        return False

    def _unblock_prompts(self, pages_returning: bool) -> None:
        """No prompt has pages for another token, and no stream is running that could free some.

        A request that is alone just waits, as the rest of the pool is then held by KV transfers.
        """
        if self.num_admitted > 1 and not self.table.pending_steps.any():
            self._give_way(pages_returning)

    def _give_way(self, pages_returning: bool) -> bool:
        """Takes one request's pages, unless it is better to wait. Says whether it did."""
        if self.tiers.give_way():
            return True
        admitted = self.table.sequences.values()
        if reservations := [each for each in admitted if each.status is Status.RESERVED]:
            self._revoke(max(reservations, key=_seniority))
        elif self._revoked or pages_returning:
            return False  # the reads into a reservation's pages have yet to let go of them
        else:
            self.preempt(max(admitted, key=_seniority))
        return True

    def _revoke(self, sequence: Sequence) -> None:
        """Takes a reservation's pages. Its KV transfer ends as usual, and it is then computed here."""
        self.preemptions += 1
        self._revoked.append(sequence)
        sequence.lost_tokens = sequence.request.prompt_len
        self._free_request(sequence, Status.REVOKED)

    def _schedule_decodes(self, req_indices: Ints, num_prompt_tokens: int, lean: bool = False) -> Scheduled:
        """The streams have the pages for their next token. With `lean`, they get no more for their drafts."""
        if not len(req_indices):
            self.speculation.depth = self.speculation.deepest
            return NOTHING_SCHEDULED
        ones = np.ones(len(req_indices), np.int64)
        num_draft_tokens = self.speculation.num_draft_tokens(
            self.table, req_indices, self.kv.pool_tokens, num_prompt_tokens
        )
        drafting = self.speculation.drafters(self.table, req_indices, num_prompt_tokens)
        if np.count_nonzero(num_draft_tokens) or np.count_nonzero(drafting):
            available = 0 if lean else self.pool.available // self.tables.count
            num_draft_tokens, drafting = self._fit_drafts(req_indices, num_draft_tokens, drafting, available)
        return Scheduled(req_indices, ones, num_draft_tokens, ones > 0, drafting)

    def _fit_drafts(
        self, req_indices: Ints, num_draft_tokens: Ints, drafting: Flags, available: int
    ) -> tuple[Ints, Flags]:
        """Finds pages for the draft tokens and for growing the next trees. What has none is left out."""
        table = self.table
        longest = table.longest(req_indices)
        draft_slots = np.where(drafting, self._draft.lookahead, self._draft.draft_slots_ahead)
        wanted = self.kv.pages_for(longest + num_draft_tokens + draft_slots)
        missing = np.maximum(wanted - table.page_count[req_indices], 0)
        if not missing.any():
            return num_draft_tokens, drafting
        if missing.sum() <= available:
            self.kv.grow(req_indices, wanted)
            self.kv.grow_ahead(req_indices)
            return num_draft_tokens, drafting
        oldest_first = np.argsort(table.seniority[req_indices])
        served = np.empty(len(req_indices), bool)
        served[oldest_first] = missing[oldest_first].cumsum() <= available
        self.kv.grow(req_indices[served], wanted[served])
        fits = served | (missing == 0)
        slots = table.page_count[req_indices] * self.kv.page_size
        spare_slots = slots - longest - self._draft.draft_slots_ahead
        fewer = np.clip(spare_slots, 0, num_draft_tokens)
        return np.where(fits, num_draft_tokens, fewer), drafting & fits

    def _schedule_prompts(self, prompts: Ints) -> tuple[Scheduled, list[Sequence]]:
        """Admits new requests, and shares out the step's prompt tokens."""
        table = self.table
        req_indices = sorted(prompts.tolist(), key=table.seniority.__getitem__)
        left = [table.uncomputed(req_index) for req_index in req_indices]
        admitted = []
        for sequence in self._admission.admit(left, len(self._free_indices)):
            self._add_request(sequence)
            admitted.append(sequence)
            if sequence.route is not Route.INBOUND and not table.awaits_images[sequence.req_index]:
                req_indices.append(sequence.req_index)
                left.append(table.uncomputed(sequence.req_index))
        if not req_indices:
            return NOTHING_SCHEDULED, admitted
        num_scheduled_tokens = np.array(self.kv.fit_chunks(req_indices, self._chunks.share(left)))
        chosen = num_scheduled_tokens > 0
        samples = (num_scheduled_tokens == left)[chosen]
        running = np.array(req_indices)[chosen]
        drafting = self.speculation.starts_drafting(table, running)
        no_drafts = np.zeros_like(running)
        return Scheduled(running, num_scheduled_tokens[chosen], no_drafts, samples, drafting), admitted

    def _add_request(self, sequence: Sequence) -> None:
        size = self.kv.page_size
        computed = sequence.hits * size
        draft_computed = self.kv.pages_with_draft_kv(sequence) * size
        if sequence.seniority is None:
            sequence.seniority = next(self._admissions)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(self.kv.cached_tokens(sequence), sequence.request.prompt_len)
            sequence.queued_seconds = time.monotonic() - sequence.arrived
        self.recomputed_tokens += max(sequence.lost_tokens - computed, 0)
        sequence.lost_tokens = 0
        sequence.req_index = self._free_indices.pop()
        self.table.add_request(sequence, computed, draft_computed)
        self.kv.add_request(sequence)
        if sequence.route is Route.INBOUND:
            sequence.status = Status.RESERVED
        else:
            sequence.status = Status.RUNNING
            self.kv.start(sequence)
            self.images.hold(sequence, computed)

    def _free_request(self, sequence: Sequence, status: Status) -> None:
        sequence.status = status
        self.tiers.keep(self.kv.keys_in_use(sequence))
        self.kv.release(sequence)
        self.images.release(sequence)
        self.table.remove_request(sequence.req_index)
        self._free_indices.append(sequence.req_index)
        sequence.req_index = -1


def _manager_of(tables: PageTables) -> type[KvManager]:
    if tables.state_pages:
        return HybridKvManager
    return SlidingKvManager if tables.frees_pages else KvManager


def _seniority(sequence: Sequence) -> int:
    return sequence.seniority or 0
