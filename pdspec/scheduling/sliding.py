"""The admitted requests' pages, for a model in which some layers stop reading old tokens."""

import bisect
import functools
from collections.abc import Callable

import numpy as np

from pdspec.cache.kind import last_boundary
from pdspec.cache.pages import CacheKey, PagePool, table_key
from pdspec.cache.tables import PageTables, real_pages
from pdspec.core.config import SchedulerConfig
from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.step import PADDING_PAGE, Ints, NewRequest, PageGrant
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.stored import StoredPrefix
from pdspec.scheduling.table import RequestTable

_PENDING_CHUNKS = 2  # of one prompt: a step is scheduled while the last is pending


class SlidingKvManager(KvManager):
    """A request lets go of the pages that no later token reads, and a prompt gets its pages by chunk.

    So a prompt is *owed* pages, which admission leaves free. Streams may still take those, and a
    page that is let go may stay held by another request. The prompt's chunks then shrink.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        pool: PagePool,
        table: RequestTable,
        draft: DraftNeeds,
        tables: PageTables,
        context_length: int,
    ) -> None:
        super().__init__(config, pool, table, draft, tables, context_length)
        self._chunk_size = config.chunk_size
        # Each request holds what it needs to go on from this page, and nothing earlier.
        self._boundaries = np.zeros(config.max_running, np.int64)
        # Up to this boundary nothing is let go, so short requests cost the host nothing here.
        self._last_idle_boundary = -1 + bisect.bisect_left(
            range(self._max_pages + 1), True, key=lambda boundary: any(tables.first_live_pages(boundary))
        )
        self._freed: dict[Sequence, list[range]] = {}  # parts of its list that the device has yet to hear of

    def pages_to_admit(self, sequence: Sequence, shared: int) -> int:
        # Of the tables that slide, the request will soon be past the pages that it shares.
        keeping = self.tables.first_live_pages(self._max_pages).count(0)
        return self._peak(sequence, boundary=0) - shared * keeping

    def stored_prefix(self, sequence: Sequence, reusable: int, is_kept: Callable[[CacheKey], bool]) -> StoredPrefix:
        pages = self._usable_prefix(sequence, reusable, functools.cache(lambda key: is_kept(CacheKey(key))))
        return StoredPrefix(pages, self._live_keys(sequence, pages))

    def acquire(self, sequence: Sequence, reusable: int, spare: int) -> bool:
        hits = self._usable_prefix(sequence, reusable, self.pool.lookup)
        boundary = self._first_boundary(sequence, hits)
        end = self._prompt_pages(sequence)
        if sequence.route is not Route.INBOUND:
            end = self.pages_for(hits * self.page_size + 1 + self._draft.lookahead)

        entries = list(self.tables.live_entries(boundary, end))
        prefix_keys = list(self.keys(sequence, 0, hits))
        keys = [table_key(prefix_keys[page], table) for page, table in entries if page < hits]
        owed = max(self._peak(sequence, boundary) - len(entries), 0)
        acquired = self.pool.acquire(len(entries), keys, spare + owed)
        if not acquired:
            return False
        sequence.hits = hits
        sequence.pages = [PADDING_PAGE] * (end * self.tables.count)
        for (page, table), page_id in zip(entries, acquired[0], strict=True):
            sequence.pages[page * self.tables.count + table] = page_id
        return True

    def add_request(self, sequence: Sequence) -> None:
        super().add_request(sequence)
        boundary = self._first_boundary(sequence, sequence.hits)
        self._boundaries[sequence.req_index] = max(boundary, self._last_idle_boundary)

    def headroom(self, growth: int) -> int:
        table = self._table
        prompts = np.flatnonzero(table.running & (table.length - table.computed > 1))
        reach = table.page_count.copy()
        owed = 0
        for req_index in prompts.tolist():
            sequence = table.sequences[req_index]
            boundary = int(self._boundaries[req_index])
            end = int(table.page_count[req_index])
            held = self.tables.live_pages(min(boundary, end), end)
            owed += max(self._peak(sequence, boundary) - held, 0)
            reach[req_index] = max(self._prompt_pages(sequence), end)
        return owed + self._room_to_grow(growth, reach)

    def fit_chunks(self, req_indices: list[int], shares: list[int]) -> list[int]:
        table = self._table
        lookahead = self._draft.lookahead
        fitted = []
        for req_index, share in zip(req_indices, shares, strict=True):
            start = table.next_position(req_index)
            affordable = int(table.page_count[req_index]) + self.pool.available // self.tables.count
            if self.pages_for(start + share + lookahead) > affordable:
                share = max(affordable * self.page_size - lookahead - start, 0)
            if share:
                pages = self.pages_for(start + share + lookahead)
                self.grow(np.array([req_index]), np.array([pages]))
            fitted.append(share)
        return fitted

    def advance(self, req_indices: Ints) -> None:
        """Goes by the steps that have been read. A pending one starts no earlier than those end."""
        super().advance(req_indices)
        boundaries = (self._table.computed[req_indices] - 1) // self.page_size
        moved = (boundaries > self._boundaries[req_indices]).nonzero()[0]
        for req_index, boundary in zip(req_indices[moved].tolist(), boundaries[moved].tolist(), strict=True):
            self._slide(req_index, boundary)

    def release(self, sequence: Sequence) -> None:
        sequence.pages = real_pages(sequence.pages)
        self._freed.pop(sequence, None)
        super().release(sequence)

    def updates(self) -> tuple[list[NewRequest], list[PageGrant]]:
        new_requests, grants = super().updates()
        for sequence, parts in self._freed.items():
            for part in parts:
                grants.append(PageGrant(sequence.req_index, part.start, sequence.pages[part.start : part.stop]))
        self._freed.clear()
        return new_requests, grants

    def _slide(self, req_index: int, boundary: int) -> None:
        sequence = self._table.sequences[req_index]
        count = self.tables.count
        old_firsts = self.tables.first_live_pages(int(self._boundaries[req_index]))
        new_firsts = self.tables.first_live_pages(boundary)
        self._boundaries[req_index] = boundary
        if self._table.published[req_index] < max(new_firsts):
            self.publish(np.array([req_index]), leaving=True)

        entries: list[int] = []
        parts = set()
        for table, (old, new) in enumerate(zip(old_firsts, new_firsts, strict=True)):
            if new > old:
                entries += range(old * count + table, new * count, count)
                parts.add(range(old * count, new * count))
        self._freed.setdefault(sequence, []).extend(parts)
        # The earliest go first, so that the cache keeps the pages of the latest window longest.
        entries.sort(reverse=True)
        self.pool.release([sequence.pages[entry] for entry in entries])
        for entry in entries:
            sequence.pages[entry] = PADDING_PAGE

    def _publish(self, sequence: Sequence, first: int, end: int, with_draft: int) -> None:
        count = self.tables.count
        for index, key in enumerate(self.keys(sequence, first, end), first):
            pages = sequence.pages[index * count : (index + 1) * count]
            self.pool.note_draft_kv(pages[0], index < with_draft)
            for table, page in enumerate(pages):
                if page != PADDING_PAGE:
                    self.pool.publish(page, table_key(key, table))

    def _usable_prefix(self, sequence: Sequence, reusable: int, has: Callable[[bytes], object]) -> int:
        def is_cached(table: int, page: int) -> bool:
            keys = self.keys(sequence, page, page + 1)  # none, without a prefix cache
            return any(has(table_key(key, table)) for key in keys)

        return self.tables.usable_prefix(reusable, is_cached)

    def _first_boundary(self, sequence: Sequence, hits: int) -> int:
        """A reservation computes none of its prompt, so it needs only the pages that will move."""
        if sequence.route is Route.INBOUND:
            return max(hits, last_boundary(len(sequence.tokens), self.page_size))
        return hits

    def _peak(self, sequence: Sequence, boundary: int) -> int:
        """The pages that a request holds at the end of its prompt, if it is at `boundary` now."""
        computed = len(sequence.tokens)
        if sequence.route is not Route.INBOUND:
            computed -= _PENDING_CHUNKS * self._chunk_size
        boundary = max(boundary, last_boundary(computed, self.page_size))
        end = self._prompt_pages(sequence)
        return min(self.tables.live_pages(min(boundary, end), end), self.pool.total)
