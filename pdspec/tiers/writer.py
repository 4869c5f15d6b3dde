"""Keeps a tier up with the prefix cache, from a thread of its own."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from pdspec.cache.pages import CacheKey, PagePool, Published
from pdspec.tiers.tier import Entry, Tier, new_job

_IDLE_SECONDS = 2.0  # after which it looks at what other workers have added to the store
_GATHER_SECONDS = 0.02  # for which it lets keys gather, so that a busy engine wakes it less often


class Writer:
    """It holds no pages, so a slow store cannot starve the pool.

    It copies a page, and keeps the copy only if the page stayed published throughout. What is
    evicted before its turn is not stored.
    """

    def __init__(self, tier: Tier, pool: PagePool) -> None:
        self._tier = tier
        self._pool = pool
        self._job = new_job()
        self._changed = threading.Condition()
        self._offered: OrderedDict[CacheKey, None] = OrderedDict()  # the last is to be evicted last
        self._flushes: list[Future[str]] = []
        self._is_writing = False
        self._closed = False
        threading.Thread(target=self._run, name=f"write-{tier.name}", daemon=True).start()

    def offer(self, keys: Iterable[CacheKey]) -> None:
        """Has the tier store these, or count them as just used."""
        with self._changed:
            was_empty = not self._offered
            for key in keys:
                self._offered[key] = None
                self._offered.move_to_end(key)
            while len(self._offered) > 2 * self._pool.total:  # so many cannot all be in the pool
                self._offered.popitem(last=False)
            if was_empty:
                self._changed.notify_all()

    def flush(self) -> Future[str]:
        """Empties the tier. The result is empty, or what went wrong."""
        future: Future[str] = Future()
        with self._changed:
            self._flushes.append(future)
            self._changed.notify_all()
        return future

    def wait(self, seconds: float) -> bool:
        """Until all that was offered has been written. Says whether it has."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._offered and not self._is_writing, seconds)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while not self._closed:
            self._tier.count_bytes()
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._offered or self._flushes or self._closed, _IDLE_SECONDS)
                self._changed.wait_for(lambda: self._flushes or self._closed, _GATHER_SECONDS)
                keys, self._offered = self._offered, OrderedDict()
                self._is_writing = True
            self._clear_if_asked()
            for batch in self._tier.batches(self._entries(keys)):
                self._write(batch)
                self._clear_if_asked()

    def _clear_if_asked(self) -> None:
        with self._changed:
            flushes, self._flushes = self._flushes, []
        if flushes:
            problem = self._tier.clear(self._job)
            for future in flushes:
                future.set_result(problem)

    def _entries(self, keys: Iterable[CacheKey]) -> Iterator[Entry]:
        for key in keys:
            if not self._closed and (found := self._pool.find(key)):
                yield _entry(key, found)

    def _write(self, batch: list[Entry]) -> None:
        tier = self._tier
        stored = set(tier.call(self._job, "touch", batch))
        before = {entry.key: self._pool.find(entry.key) for entry in batch if entry not in stored}
        wanted = [_entry(key, found) for key, found in before.items() if found]
        if not wanted:
            return
        copied = tier.call(self._job, "copy_out", wanted)
        unchanged = [entry for entry in copied if self._pool.is_unchanged(entry.key, before[entry.key])]
        tier.call(self._job, "write", unchanged)
        tier.call(self._job, "touch", batch)  # in their order, old and new alike


def _entry(key: CacheKey, found: Published) -> Entry:
    return Entry(key, found.pages, found.has_draft_kv)
