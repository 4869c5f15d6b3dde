"""A model's page tables, and their kinds' answers taken together.

Every table takes its pages from the one pool, so all pages have room for the same number of layers.
A request's pages are one list with an id from each table for its first `page_size` tokens, then for
the next, and so on. The padding page stands where a table has no page.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pdspec.cache.full import FullAttention
from pdspec.cache.kind import CacheKind
from pdspec.core.step import PADDING_PAGE

RESERVED_SNAPSHOTS = 2  # a prompt's and a response's


class Place(NamedTuple):
    """Where a layer's KV lies."""

    table: int
    layer: int  # within a page of that table


@dataclass(frozen=True)
class PageTables:
    """The first table also holds what a draft model keeps."""

    page_size: int
    kinds: tuple[CacheKind, ...] = (FullAttention(),)  # one for each table
    places: tuple[Place, ...] = ()  # one for each layer that has KV
    state_pages: int = 0  # that a hybrid model's request holds for its recurrent state
    snapshot_pages: int = 0  # that a copy of such a state takes

    def __str__(self) -> str:
        described = []
        for table, kind in enumerate(self.kinds):
            layers = [layer for layer, place in enumerate(self.places) if place.table == table]
            described.append(f"{kind.name} {layers}")
        return ", ".join(described)

    @property
    def count(self) -> int:
        return len(self.kinds)

    @property
    def layers_per_page(self) -> int:
        return 1 + max(place.layer for place in self.places)

    @property
    def reserve(self) -> int:
        """The pages of a pool beyond its tokens: room for one request's state, and its snapshots."""
        return self.state_pages + RESERVED_SNAPSHOTS * self.snapshot_pages

    @property
    def frees_pages(self) -> bool:
        """Whether a request may let go of some pages before it ends."""
        return any(kind != FullAttention() for kind in self.kinds)

    def slots(self, pool_pages: int) -> int:
        """How many tokens a pool of that size has a slot for in every table."""
        return (pool_pages - self.reserve) // self.count * self.page_size

    def first_live_pages(self, boundary: int) -> list[int]:
        """For each table, the earliest page that is needed to go on from page `boundary`."""
        return [kind.first_live_page(boundary, self.page_size) for kind in self.kinds]

    def live_pages(self, boundary: int, end: int) -> int:
        """How many pages a request holds that reaches to page `end`, and may go on from `boundary`."""
        return self.count * end - sum(self.first_live_pages(boundary))

    def live_entries(self, boundary: int, end: int) -> Iterator[tuple[int, int]]:
        """The page number and table of each of those, in the order of a request's list."""
        firsts = self.first_live_pages(boundary)
        for page in range(min(firsts), end):
            for table, first in enumerate(firsts):
                if page >= first:
                    yield page, table

    def usable_prefix(self, matched: int, is_cached: Callable[[int, int], bool]) -> int:
        """The longest prefix, of at most `matched` pages, that is usable in every table.

        `is_cached` takes a table and a page number.
        """
        table = 0
        satisfied = 0  # how many tables in a row have accepted `matched`
        while matched and satisfied < self.count:
            usable = self.kinds[table].usable_prefix(matched, partial(is_cached, table), self.page_size)
            if usable < matched:
                satisfied = 0
            satisfied += 1
            matched = usable
            table = (table + 1) % self.count
        return matched

    def regions(self, pages: Sequence[int], first: int, end: int, num_tokens: int) -> list[int]:
        """The part of a prompt's list from page `first` to `end`, less the pages that need not move."""
        moving = list(pages[first * self.count : end * self.count])
        for table, kind in enumerate(self.kinds):
            start = kind.regions(num_tokens, self.page_size).start
            for page in range(first, min(start, end)):
                moving[(page - first) * self.count + table] = PADDING_PAGE
        return moving

    def capacity(self, pool_pages: int, lookahead: int, context_length: int) -> int:
        """The tokens that a pool holds, or those of the longest request that it can run if more."""
        # A step of one token reaches this many pages past the last boundary.
        reach = 1 + -(-(1 + lookahead) // self.page_size)
        end = self.slots(pool_pages) // self.page_size
        while self.frees_pages and end * self.page_size < context_length:
            boundary = max(end + 1 - reach, 0)
            if self.live_pages(boundary, end + 1) > pool_pages:
                break
            end += 1
        return end * self.page_size


def real_pages(pages: Sequence[int]) -> list[int]:
    """Those that are not the padding page."""
    return [page for page in pages if page != PADDING_PAGE]
