"""The work that a waiting request has a thread do: finding its prefix in the tiers, and reading it back."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from pdspec.cache.pages import CacheKey
from pdspec.scheduling.stored import StoredPrefix
from pdspec.tiers.threads import in_thread
from pdspec.tiers.tier import Entry, Tier, new_job

IsKept = Callable[[CacheKey], bool]


class Job:
    """The engine may abandon it at any moment, since a store may never answer."""

    def __init__(self, tiers: Sequence[Tier], draft_may_lag: bool, patience: float) -> None:
        """`patience` is the seconds after which computing the prefix would clearly have been faster."""
        self.tier = tiers[0]  # the one that it last called
        self.answered_at = time.monotonic()
        self.deadline = self.answered_at + patience
        self._id = new_job()
        self._tiers = tiers
        self._variants = (True, False) if draft_may_lag else (True,)
        self._abandoned = False

    def abandon(self) -> None:
        self._abandoned = True

    def _sources(self) -> Iterator[tuple[Tier, bool]]:
        """Where an entry may be, best first: a tier, and whether the entry has its draft KV."""
        for has_draft_kv in self._variants:
            for tier in self._tiers:
                if not self._abandoned:
                    yield tier, has_draft_kv

    def _call(self, tier: Tier, operation: str, entries: Sequence[Entry]) -> list[Entry]:
        self.tier = tier
        done = tier.call(self._id, operation, entries)
        self.answered_at = time.monotonic()
        return done


class Lookup(Job):
    future: Future[StoredPrefix]

    def start(self, find: Callable[[IsKept], StoredPrefix], is_in_pool: IsKept) -> None:
        self.future = in_thread(lambda: find(lambda key: is_in_pool(key) or self._is_stored(key)))

    def _is_stored(self, key: CacheKey) -> bool:
        return any(self._call(tier, "has", [Entry(key, (), variant)]) for tier, variant in self._sources())


class Read(Job):
    """It goes on past a miss, so that one read finds all that is damaged."""

    future: Future[None]

    def start(self, entries: list[Entry], held: list[int]) -> None:
        """`held` has the entries' pages, and those of the prefix that the pool had already."""
        self.entries = entries
        self.held = held
        self.filled: list[tuple[Entry, Tier]] = []
        self._copying = threading.Lock()
        self.future = in_thread(self._run)

    def abandon(self) -> None:
        """Once this returns, nothing more is written to the pool. It waits for a copy at most, never for a store."""
        super().abandon()
        with self._copying:
            pass

    def _run(self) -> None:
        missing = {entry.key: entry for entry in self.entries}
        for tier, has_draft_kv in self._sources():
            began = time.monotonic()
            pages = 0
            wanted = [entry._replace(has_draft_kv=has_draft_kv) for entry in missing.values()]
            for batch in tier.batches(wanted):
                for entry in self._fill(tier, batch):
                    del missing[entry.key]
                    pages += len(entry.pages)
                if self._abandoned:
                    return
            if pages:
                tier.measured(pages, time.monotonic() - began)

    def _fill(self, tier: Tier, batch: list[Entry]) -> list[Entry]:
        found = self._call(tier, "read", batch)
        with self._copying:
            filled = self._call(tier, "copy_in", [] if self._abandoned else found)
            self.filled += [(entry, tier) for entry in filled]
        return filled
