"""Chooses which waiting requests get pages."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pdspec.scheduling.chunks import ChunkPolicy
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.table import RequestTable
from pdspec.scheduling.waiting import WaitingQueue
from pdspec.spec.policy import DraftNeeds

PATIENCE = 512  # the steps for which others may pass the first in line
_HEADROOM_TOKENS = 256  # that each stream can still grow by when another request is admitted
_HEADROOM_SHARE = 32  # but at most this part of the pool
_PAGES_IN_A_STEP = 4096  # looked up or seated. Each costs the host a few microseconds, for which the streams wait


@dataclass(slots=True)
class _Match:
    """How far a waiting request's prefix has been looked up. The next step goes on from there."""

    pages: int = 0
    shared: int = 0  # of those, the ones that others hold, and so cost the pool nothing
    complete: bool = False


class Admission:
    def __init__(self, kv: KvManager, table: RequestTable, chunks: ChunkPolicy, draft: DraftNeeds) -> None:
        self.waiting = WaitingQueue()
        self.unfinished = False  # whether the last call ran out of time, so that another is due even with no step
        self._kv = kv
        self._table = table
        self._chunks = chunks
        self._draft = draft
        self._growth = min(_HEADROOM_TOKENS, kv.pool_tokens // _HEADROOM_SHARE)
        self._matches: dict[Sequence, _Match] = {}
        self._deadlines: dict[Sequence, int] = {}  # the step from which nobody passes it
        self._step = 0
        self._allowance = 0  # what is left of _PAGES_IN_A_STEP

    def forget(self, sequence: Sequence) -> None:
        self._matches.pop(sequence, None)
        self._deadlines.pop(sequence, None)

    def admit(self, prompts: list[int], seats: int) -> Iterator[Sequence]:
        """Takes up to `seats` requests off the queue, and gives each the pages for all of its known tokens.

        `prompts` has the rows that each running prompt has left. The caller seats each request, and adds its rows
        there, before it asks for the next.
        """
        self._step += 1
        self._allowance = _PAGES_IN_A_STEP
        self.unfinished = False
        if not self.waiting or not seats:
            return
        headroom = self._headroom()
        first = True
        for sequence in self.waiting.candidates():
            overdue = first and (sequence.answering or self._step >= self._deadlines.get(sequence, self._step + 1))
            match = self._match(sequence)
            if not match.complete:
                self.unfinished = True
                return
            if (overdue or self._gets_rows(sequence, match, prompts)) and self._acquire(sequence, match, headroom):
                self.waiting.take(sequence)
                self.forget(sequence)
                yield sequence
                seats -= 1
                if not seats:
                    return
                headroom = self._headroom()
            elif overdue:
                return
            elif first:
                first = False
                self.waiting.put_first(sequence)
                self._deadlines.setdefault(sequence, self._step + PATIENCE)

    def _headroom(self) -> int:
        """The pages that the seated requests will soon need."""
        table = self._table
        streams = np.flatnonzero((table.page_count > 0) & ~table.outbound)
        soon = np.minimum(table.length[streams] + self._growth, table.max_len[streams] - 1) + self._draft.lead
        return int(np.maximum(self._kv.pages_for(soon) - table.page_count[streams], 0).sum())

    def _reusable(self, sequence: Sequence) -> int:
        """The pages that may come from the cache. A request that is computed here needs some rows' logits."""
        uncached = self._draft.overhang if sequence.route is Route.INBOUND else 1
        return min(len(sequence.tokens) - uncached, sequence.unscored) // self._kv.page_size

    def _match(self, sequence: Sequence) -> _Match:
        match = self._matches.setdefault(sequence, _Match())
        match.complete = False
        if self._allowance <= 0:
            return match
        pool = self._kv.pool
        for key in self._kv.keys(sequence, match.pages, self._reusable(sequence)):
            page = pool.lookup(key)
            if page is None:
                break
            match.pages += 1
            match.shared += pool.is_held(page)
            self._allowance -= 1
            if self._allowance <= 0:
                return match
        match.complete = True
        return match

    def _gets_rows(self, sequence: Sequence, match: _Match, prompts: list[int]) -> bool:
        if sequence.route is Route.INBOUND:  # a reservation needs none
            return True
        return self._chunks.has_room(prompts, len(sequence.tokens) - match.pages * self._kv.page_size)

    def _acquire(self, sequence: Sequence, match: _Match, headroom: int) -> bool:
        kv = self._kv
        first_token = sequence.route is Route.INBOUND
        count = kv.pages_for(len(sequence.tokens) + first_token + self._draft.lookahead)
        if count - match.shared + headroom > kv.pool.available:
            return False
        acquired = kv.pool.acquire(count, kv.keys(sequence, 0, self._reusable(sequence)), spare=headroom)
        if not acquired:  # the pages that it would have shared have been let go
            del self._matches[sequence]
            return False
        sequence.pages, sequence.hits = acquired
        self._allowance -= count
        return True
