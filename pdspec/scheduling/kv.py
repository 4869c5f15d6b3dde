"""The admitted requests' pages: how they grow, shrink, enter the prefix cache and reach the device."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, takewhile
from typing import TypeVar

import numpy as np

from pdspec.cache.pages import CacheKey, PagePool, table_key
from pdspec.cache.tables import PageTables
from pdspec.core.config import SchedulerConfig
from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.messages import StatePages
from pdspec.core.step import PADDING_PAGE, Ints, NewRequest, PageGrant, SnapshotGrant, StateGrant
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.stored import StoredPrefix
from pdspec.scheduling.table import RequestTable

_Count = TypeVar("_Count", int, Ints)

# A stream's pages are given and published several at a time, so that most steps do neither.
_TOKENS_AHEAD = 64
_AHEAD_SHARE = 16  # pages given ahead take at most this part of those available
_UNPUBLISHED_TOKENS = 128


class KvManager:
    """A request gets the pages for its prompt at admission, and keeps them to its end.

    A request's count of pages is that of one page table. All of its tables grow together, so each
    of those pages costs the pool `tables.count`.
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
        self.tables = tables
        self.pool = pool
        self.page_size = config.page_size
        self.pool_tokens = tables.capacity(pool.total, draft.lookahead, context_length)
        self._max_pages = self.pool_tokens // config.page_size
        self._prefix_cache = config.prefix_cache
        self._table = table
        self._draft = draft
        self._changed: dict[Sequence, None] = {}  # new to the device, or with pages that are

    def pages_for(self, slots: _Count) -> _Count:
        # A request as long as the pool still runs. What its drafter writes past the end goes to
        # the padding page.
        pages = (slots + (self.page_size - 1)) // self.page_size
        if isinstance(pages, int):
            return min(pages, self._max_pages)
        return np.minimum(pages, self._max_pages)

    def keys(self, sequence: Sequence, first: int, end: int) -> Iterable[bytes]:
        """Without a prefix cache, pages are still shared among the choices of one prompt."""
        scope = "" if self._prefix_cache else sequence.request.parallel_samples_id
        if not self._prefix_cache and not scope:
            return ()
        return sequence.keys(first, end, self.page_size, self._draft.tokens_after_page, scope)

    def pages_to_admit(self, sequence: Sequence, shared: int) -> int:
        """What the pool must have for a waiting request, whose first `shared` pages others hold."""
        return self._prompt_pages(sequence) - shared

    def resumable(self, sequence: Sequence, matched: int) -> int:
        """How many pages a waiting request need not compute, if the first `matched` are cached."""
        return matched

    def stored_prefix(self, sequence: Sequence, reusable: int, is_kept: Callable[[CacheKey], bool]) -> StoredPrefix:
        """Of at most `reusable` pages. Another thread calls it, so it reads nothing that changes."""
        keys = tuple(takewhile(is_kept, map(CacheKey, self.keys(sequence, 0, reusable))))
        return StoredPrefix(len(keys), keys)

    def keys_in_use(self, sequence: Sequence) -> Iterator[CacheKey]:
        """Of all that an admitted request's next turn would need, the first page last."""
        yield from reversed(self._live_keys(sequence, int(self._table.published[sequence.req_index])))

    def follows_another(self, sequence: Sequence, resumable: int, reusable: int) -> bool:
        """Whether a waiting request should stay so, as a running prompt will soon spare it more than `resumable`."""
        return False

    def acquire(self, sequence: Sequence, reusable: int, spare: int) -> bool:
        """Gives a waiting request its pages, unless that would leave under `spare` available.

        Up to `reusable` of them come from the prefix cache.
        """
        keys = self.keys(sequence, 0, reusable)
        acquired = self.pool.acquire(self._prompt_pages(sequence), keys, spare)
        if not acquired:
            return False
        sequence.pages, sequence.hits = acquired
        return True

    def add_request(self, sequence: Sequence) -> None:
        """The request has acquired its pages, and now has its index too."""
        self._table.page_count[sequence.req_index] = len(sequence.pages) // self.tables.count

    def cached_tokens(self, sequence: Sequence) -> int:
        """Those that a request which was just admitted would not have to compute here."""
        return sequence.hits * self.page_size

    def pages_with_draft_kv(self, sequence: Sequence) -> int:
        """How many of the pages that it found in the cache, from the first, a draft model has read."""
        if not self.pool.draftless:
            return sequence.hits
        hits = sequence.pages[: sequence.hits * self.tables.count : self.tables.count]
        gaps = (index for index, page in enumerate(hits) if page in self.pool.draftless)
        return next(gaps, sequence.hits)

    def headroom(self, growth: int) -> int:
        """The pages that the admitted requests need to grow by so many tokens."""
        return self._room_to_grow(growth, self._table.page_count)

    def fit_chunks(self, req_indices: list[int], shares: list[int]) -> list[int]:
        """How much of each prompt's share of the next step it has pages for. The oldest comes first."""
        return shares

    def advance(self, req_indices: Ints) -> None:
        """These requests have computed more tokens."""
        self.publish(req_indices)

    def start(self, sequence: Sequence) -> None:
        """The request is about to run, so the device needs its tokens and pages."""
        self._changed[sequence] = None

    def grow(self, req_indices: Ints, pages: Ints) -> None:
        """Gives each request at least so many pages. The pool must have them."""
        table = self._table
        missing = pages - table.page_count[req_indices]
        short = (missing > 0).nonzero()[0]
        if not len(short):
            return
        counts = (missing[short] * self.tables.count).tolist()
        acquired = self.pool.acquire(sum(counts))
        assert acquired
        new_pages = iter(acquired[0])
        for req_index, count in zip(req_indices[short].tolist(), counts, strict=True):
            sequence = table.sequences[req_index]
            sequence.pages += islice(new_pages, count)
            self._changed[sequence] = None
        table.page_count[req_indices[short]] = pages[short]

    def grow_ahead(self, req_indices: Ints) -> None:
        """Gives all these streams the pages for many more tokens, if the pool can spare them."""
        table = self._table
        slots = np.minimum(table.longest(req_indices) + _TOKENS_AHEAD, table.max_len[req_indices] - 1)
        pages = self.pages_for(slots + self._draft.draft_slots_ahead)
        if _AHEAD_SHARE * self.missing(req_indices, pages) <= self.pool.available:
            self.grow(req_indices, pages)

    def missing(self, req_indices: Ints, pages: Ints) -> int:
        """What `grow` would take from the pool."""
        missing = np.maximum(pages - self._table.page_count[req_indices], 0)
        return int(missing.sum()) * self.tables.count

    def trim(self, req_indices: Ints, pages: Ints) -> None:
        """Takes back what each request has beyond so many pages. No step may be pending for it."""
        table = self._table
        for index in (table.page_count[req_indices] > pages).nonzero()[0].tolist():
            sequence = table.sequences[req_indices[index]]
            kept = int(pages[index]) * self.tables.count
            self.pool.release(sequence.pages[kept:])
            del sequence.pages[kept:]
            sequence.granted = min(sequence.granted, kept)
            table.page_count[sequence.req_index] = pages[index]
            self._changed[sequence] = None

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        self._changed.pop(sequence, None)
        sequence.pages = []
        sequence.hits = 0
        sequence.granted = 0
        sequence.mapped = 0

    def publish(self, req_indices: Ints, leaving: bool = False) -> None:
        """Offers the prefix cache the pages that these requests have filled.

        A prompt's are offered at once. A response's may wait until it is `leaving`, as nobody has
        read it before then.
        """
        table = self._table
        final = np.minimum(table.computed, table.length - self._draft.tokens_after_page)
        full = final[req_indices] // self.page_size
        published = table.published[req_indices] * self.page_size
        unpublished = full * self.page_size - published
        urgent = leaving | (published + self.page_size <= table.given_len[req_indices])
        due = unpublished >= np.where(urgent, 1, _UNPUBLISHED_TOKENS)
        filled = (due & table.finite[req_indices]).nonzero()[0]
        if not len(filled):
            return
        req_indices = req_indices[filled]
        draft_pages = table.draft_computed[req_indices] // self.page_size
        columns = req_indices, table.published[req_indices], full[filled], draft_pages
        for req_index, first, end, with_draft in np.array(columns).T.tolist():
            self._publish(table.sequences[req_index], first, end, with_draft)
        table.published[req_indices] = full[filled]

    def updates(self) -> tuple[list[NewRequest], list[PageGrant]]:
        """What the device must hear before the next step."""
        new_requests = []
        grants = []
        for sequence in self._changed:
            if not sequence.mapped:
                new_requests.append(self._new_request(sequence))
            taken_back = [PADDING_PAGE] * (sequence.mapped - len(sequence.pages))
            pages = sequence.pages[sequence.granted :] + taken_back
            grants.append(PageGrant(sequence.req_index, sequence.granted, pages))
            sequence.granted = sequence.mapped = len(sequence.pages)
        self._changed.clear()
        return new_requests, grants

    def state_updates(
        self, req_indices: Ints, num_scheduled_tokens: Ints, num_draft_tokens: Ints
    ) -> tuple[list[StateGrant], list[SnapshotGrant]]:
        """What the device must hear about the recurrent states of the next step's requests."""
        return [], []

    def states_to_send(self, sequence: Sequence) -> tuple[StatePages, ...]:
        """The recurrent states that go with an outbound prompt's last pages."""
        return ()

    def states_to_receive(self, sequence: Sequence, offered: tuple[StatePages, ...]) -> tuple[StatePages, ...]:
        """Where a reservation wants the recurrent states that come with its last pages."""
        return ()

    def _prompt_pages(self, sequence: Sequence) -> int:
        slots = len(sequence.tokens) + self._draft.lookahead
        if sequence.route is Route.INBOUND:
            slots += 1  # for the first token, which comes with the KV
        return self.pages_for(slots)

    def _room_to_grow(self, growth: int, page_counts: Ints) -> int:
        table = self._table
        streams = np.flatnonzero((page_counts > 0) & ~table.outbound)
        lengths = np.minimum(table.length[streams] + growth, table.max_len[streams] - 1)
        pages = self.pages_for(lengths + self._draft.draft_slots_ahead)
        missing = np.maximum(pages - page_counts[streams], 0)
        return int(missing.sum()) * self.tables.count

    def _new_request(self, sequence: Sequence) -> NewRequest:
        req_index = sequence.req_index
        return NewRequest(
            req_index,
            np.array(sequence.tokens, np.int64),
            computed=int(self._table.computed[req_index]),
            sampling=sequence.request.sampling,
            prompt_len=sequence.request.prompt_len,
            draft_computed=int(self._table.draft_computed[req_index]),
            images=sequence.request.images,
        )

    def _publish(self, sequence: Sequence, first: int, end: int, with_draft: int) -> None:
        """Pages `first` to `end`. Those before `with_draft` have their draft KV too."""
        for index, key in enumerate(self.keys(sequence, first, end), first):
            page = sequence.pages[index]
            self.pool.note_draft_kv(page, index < with_draft)
            self.pool.publish(page, key)

    def _live_keys(self, sequence: Sequence, boundary: int) -> tuple[CacheKey, ...]:
        """Of the pages, in every table, that a request needs to go on from page `boundary`."""
        keys = list(self.keys(sequence, 0, boundary))
        entries = self.tables.live_entries(len(keys), len(keys))
        return tuple(CacheKey(table_key(keys[page], table)) for page, table in entries)
