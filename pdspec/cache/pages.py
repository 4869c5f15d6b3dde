"""Who holds each page, and the prefix cache."""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pdspec.core.step import PADDING_PAGE


def root_key(*names: str) -> bytes:
    return hashlib.sha256(repr(names).encode()).digest()


def page_key(previous: bytes, tokens: Sequence[int], images: str = "") -> bytes:
    """Names a page by all that its KV depends on: the key of the page before it, its own tokens, and their images."""
    return hashlib.sha256(previous + array("i", tokens).tobytes() + images.encode()).digest()


def table_key(key: bytes, table: int) -> bytes:
    """The key of one page table's page for the tokens that `key` names."""
    if not table:
        return key
    return key + bytes([table])


class CacheKey(NamedTuple):
    """Names a page, or the snapshot at that page's end."""

    key: bytes
    is_snapshot: bool = False


class Published(NamedTuple):
    pages: tuple[int, ...]
    stamp: int  # differs each time that the pages are published
    has_draft_kv: bool


class PagePool:
    """Each page is free, held (by requests, leases or transfers), or cached for its contents.

    Only full, committed pages get keys, and nobody writes to those, so sharing needs no copies.
    A snapshot of a recurrent state is several pages under one key, which are held and evicted together.

    Other threads may call `pages_of`, `find` and `is_unchanged`.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.draftless: set[int] = set()  # published pages that a standalone draft model has not read
        self.on_published: Callable[[CacheKey], None] = lambda key: None  # for each new page, but no snapshot
        self._free = list(range(PADDING_PAGE + total, PADDING_PAGE, -1))
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self._snapshots: dict[bytes | None, tuple[int, ...]] = {}
        self._snapshot_by_page: dict[int, bytes] = {}
        self._stamps: dict[int, int] = {}  # by page; each is set before its key
        self._next_stamp = itertools.count()

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def lookup(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)

    def match(self, keys: Iterable[bytes]) -> int:
        """How many of `keys` are cached, from the first."""
        return sum(1 for _ in itertools.takewhile(self._page_by_key.__contains__, keys))

    def snapshot(self, key: bytes | None) -> tuple[int, ...]:
        """Its pages, if it is cached."""
        return self._snapshots.get(key, ())

    def pages_of(self, key: CacheKey) -> tuple[int, ...]:
        """Empty, unless it is cached."""
        if key.is_snapshot:
            return self.snapshot(key.key)
        page = self.lookup(key.key)
        return () if page is None else (page,)

    def find(self, key: CacheKey) -> Published | None:
        pages = self.pages_of(key)
        if not pages:
            return None
        return Published(pages, self._stamps[pages[0]], key.is_snapshot or pages[0] not in self.draftless)

    def is_unchanged(self, key: CacheKey, before: Published | None) -> bool:
        """Whether its pages have stayed published since `find` gave `before`, so that nobody has written to them."""
        now = self.find(key)
        return bool(now and before and now.pages == before.pages and now.stamp == before.stamp)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def acquire(self, count: int, keys: Iterable[bytes] = (), spare: int = 0) -> tuple[list[int], int] | None:
        """Holds `count` pages, or none if that would leave under `spare` available.

        The first come from the cache for as long as it has `keys`. Returns the pages, and how many
        came from the cache.
        """
        pages = []
        for key in keys:
            if key not in self._page_by_key:
                break
            pages.append(self._page_by_key[key])
        hits = len(pages)
        unheld_hits = sum(page in self._cached for page in pages)
        if count - hits + spare > self.available - unheld_hits:
            return None
        self.hold(pages)
        for _ in range(count - hits):
            page = self._free.pop() if self._free else self._evict()
            self._holders[page] = 1
            pages.append(page)
        return pages, hits

    def hold(self, pages: Iterable[int]) -> None:
        """Adds a holder to pages that are held or cached."""
        for page in pages:
            if page in self._cached:
                del self._cached[page]
                self._holders[page] = 0
            self._holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix outlives what follows it
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_by_page or page in self._snapshot_by_page:
                self._cached[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offers a held page to later requests. If another page has that key already, that one stays."""
        if key not in self._page_by_key:
            self._stamps[page] = next(self._next_stamp)
            self._page_by_key[key] = page
            self._key_by_page[page] = key
            self.on_published(CacheKey(key))

    def note_draft_kv(self, page: int, present: bool) -> None:
        """Before the page is published."""
        if present:
            self.draftless.discard(page)
        else:
            self.draftless.add(page)

    def discard(self, key: bytes) -> None:
        """Frees the page that has this key, unless somebody holds it."""
        page = self._page_by_key.get(key, PADDING_PAGE)
        if page in self._cached:
            del self._cached[page], self._page_by_key[key], self._key_by_page[page]
            self._free.append(page)

    def publish_snapshot(self, pages: tuple[int, ...], key: bytes) -> bool:
        """Offers held pages to later requests. Says whether it is the first snapshot with that key, which stays."""
        if key in self._snapshots:
            return False
        self._stamps[pages[0]] = next(self._next_stamp)
        self._snapshots[key] = pages
        self._snapshot_by_page.update(dict.fromkeys(pages, key))
        return True

    def forget_snapshot(self, key: bytes | None) -> None:
        """Its pages are free once nobody holds them."""
        for page in self._snapshots.pop(key, ()):
            del self._snapshot_by_page[page]
            if page in self._cached:
                del self._cached[page]
                self._free.append(page)

    def touch(self, key: bytes | None) -> None:
        """Counts a snapshot as just used."""
        pages = self.snapshot(key)
        if pages and not self.is_held(pages[0]):
            for page in pages:
                self._cached.move_to_end(page)

    def flush(self) -> None:
        self._free += self._cached
        self._cached.clear()
        self._page_by_key.clear()
        self._key_by_page.clear()
        self._snapshots.clear()
        self._snapshot_by_page.clear()

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        if page in self._snapshot_by_page:
            self.forget_snapshot(self._snapshot_by_page[page])
        else:
            del self._page_by_key[self._key_by_page.pop(page)]
        return page
