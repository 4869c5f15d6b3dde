"""The pages of the seated requests: how they grow and shrink, enter the prefix cache, and reach the device."""

from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

import numpy as np

from pdspec.cache.pages import PagePool
from pdspec.core.config import SchedulerConfig
from pdspec.core.step import SINK_PAGE, Ints, PageGrant, Seating
from pdspec.scheduling.sequence import Sequence
from pdspec.scheduling.table import RequestTable
from pdspec.spec.policy import DraftNeeds

_Count = TypeVar("_Count", int, Ints)

# A stream's pages are given and published several at a time, so that most steps do neither.
_TOKENS_AHEAD = 64
_AHEAD_SHARE = 16  # pages given ahead take at most this part of those available
_UNPUBLISHED_TOKENS = 128


class KvManager:
    def __init__(self, config: SchedulerConfig, pool: PagePool, table: RequestTable, draft: DraftNeeds) -> None:
        self.pool = pool
        self.page_size = config.page_size
        self.pool_tokens = pool.total * config.page_size
        self._prefix_cache = config.prefix_cache
        self._table = table
        self._draft = draft
        self._changed: dict[Sequence, None] = {}  # the requests whose seat or pages the device has yet to hear of

    def pages_for(self, slots: _Count) -> _Count:
        # A request as long as the pool still runs: what its drafter writes past the end goes to the sink page.
        pages = (slots + (self.page_size - 1)) // self.page_size
        if isinstance(pages, int):
            return min(pages, self.pool.total)
        return np.minimum(pages, self.pool.total)

    def keys(self, sequence: Sequence, first: int, end: int) -> Iterable[bytes]:
        """Without a prefix cache, pages are still shared among the choices of one prompt."""
        scope = "" if self._prefix_cache else sequence.request.family
        if not self._prefix_cache and not scope:
            return ()
        return sequence.keys(first, end, self.page_size, self._draft.overhang, scope)

    def start(self, sequence: Sequence) -> None:
        """The request is about to run, so the device needs its tokens and pages."""
        self._changed[sequence] = None

    def grow(self, seats: Ints, pages: Ints) -> None:
        """Gives each seat at least so many pages. The pool must have them."""
        table = self._table
        missing = pages - table.page_count[seats]
        short = (missing > 0).nonzero()[0]
        if not len(short):
            return
        counts = missing[short].tolist()
        acquired = self.pool.acquire(sum(counts))
        assert acquired
        new_pages = iter(acquired[0])
        for seat, count in zip(seats[short].tolist(), counts, strict=True):
            sequence = table.sequences[seat]
            sequence.pages += islice(new_pages, count)
            self._changed[sequence] = None
        table.page_count[seats[short]] = pages[short]

    def grow_ahead(self, seats: Ints) -> None:
        """Gives all these streams the pages for many more tokens, if the pool can spare them."""
        table = self._table
        slots = np.minimum(table.longest(seats) + _TOKENS_AHEAD, table.max_len[seats] - 1)
        pages = self.pages_for(slots + self._draft.lead)
        if _AHEAD_SHARE * self.missing(seats, pages) <= self.pool.available:
            self.grow(seats, pages)

    def missing(self, seats: Ints, pages: Ints) -> int:
        """What `grow` would take from the pool."""
        return int(np.maximum(pages - self._table.page_count[seats], 0).sum())

    def trim(self, seats: Ints, pages: Ints) -> None:
        """Takes back what each seat has beyond so many pages. No step may be pending for it."""
        table = self._table
        for index in (table.page_count[seats] > pages).nonzero()[0].tolist():
            sequence = table.sequences[seats[index]]
            kept = int(pages[index])
            self.pool.release(sequence.pages[kept:])
            del sequence.pages[kept:]
            sequence.granted = min(sequence.granted, kept)
            table.page_count[sequence.seat] = kept
            self._changed[sequence] = None

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        self._changed.pop(sequence, None)
        sequence.pages = []
        sequence.hits = sequence.granted = sequence.mapped = 0

    def publish(self, seats: Ints, leaving: bool = False) -> None:
        """Offers the prefix cache the pages that these seats have filled.

        A prompt's are offered at once. An answer's may wait until it is `leaving`, as nobody has read it before then.
        """
        table = self._table
        full = np.minimum(table.computed, table.length - self._draft.overhang)[seats] // self.page_size
        published = table.published[seats] * self.page_size
        unpublished = full * self.page_size - published
        urgent = leaving | (published + self.page_size <= table.given_len[seats])
        filled = (unpublished >= np.where(urgent, 1, _UNPUBLISHED_TOKENS)).nonzero()[0]
        if not len(filled):
            return
        seats = seats[filled]
        columns = seats, table.published[seats], full[filled], table.absorbed[seats] // self.page_size
        for seat, first, end, with_draft in np.array(columns).T.tolist():
            self._publish(table.sequences[seat], first, end, with_draft)
        table.published[seats] = full[filled]

    def updates(self) -> tuple[list[Seating], list[PageGrant]]:
        """What the device must hear before the next step."""
        seatings = []
        grants = []
        for sequence in self._changed:
            if not sequence.mapped:
                seatings.append(self._seating(sequence))
            taken_back = [SINK_PAGE] * (sequence.mapped - len(sequence.pages))
            grants.append(PageGrant(sequence.seat, sequence.granted, sequence.pages[sequence.granted :] + taken_back))
            sequence.granted = sequence.mapped = len(sequence.pages)
        self._changed.clear()
        return seatings, grants

    def _seating(self, sequence: Sequence) -> Seating:
        seat = sequence.seat
        return Seating(
            seat,
            np.array(sequence.tokens, np.int64),
            computed=int(self._table.computed[seat]),
            sampling=sequence.request.sampling,
            prompt_len=sequence.request.prompt_len,
            absorbed=int(self._table.absorbed[seat]),
        )

    def _publish(self, sequence: Sequence, first: int, end: int, with_draft: int) -> None:
        """Pages `first` to `end`. Those before `with_draft` have their draft KV too."""
        for index, key in enumerate(self.keys(sequence, first, end), first):
            page = sequence.pages[index]
            self.pool.publish(page, key)
            if index < with_draft:
                self.pool.draftless.discard(page)
            else:
                self.pool.draftless.add(page)
