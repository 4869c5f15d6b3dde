"""Brings waiting requests' prefixes back from the tiers into the pool, where admission finds them."""

import concurrent.futures
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pdspec.cache.pages import CacheKey
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.sequence import Sequence
from pdspec.scheduling.stored import StoredPrefix
from pdspec.tiers.jobs import Lookup, Read
from pdspec.tiers.tier import Entry, Tier

# Reading is clearly slower than computing if it takes this many times as long, and these seconds more.
_CLEARLY_SLOWER = 2.0
SLACK_SECONDS = 0.05
SILENCE_SECONDS = 2.0  # for which a request waits for a store that says nothing
_READS_AT_ONCE = 4
_READS_OF_A_REQUEST = 2  # the second is for what was evicted again, or for a shorter prefix after a miss
# A lookup takes less than this on a local disk. The engine waits for it, or its request would miss a whole step.
_LOOKUP_SECONDS = 0.002
_MEASURED_TOKENS = 8192  # prompt tokens over which the cost of computing is averaged


@dataclass(slots=True)
class _Waiting:
    prefix: StoredPrefix | None = None
    reads_left: int = _READS_OF_A_REQUEST


class Reader:
    """It belongs to the engine's thread. A read holds its pages, and gives them up whenever it is asked."""

    def __init__(self, tiers: list[Tier], kv: KvManager, draft_may_lag: bool, wake: Callable[[], None]) -> None:
        self.is_paused = False  # while the tiers are being flushed
        self._tiers = tiers
        self._kv = kv
        self._pool = kv.pool
        self._draft_may_lag = draft_may_lag
        self._wake = wake
        self._waiting: dict[Sequence, _Waiting] = {}
        self._jobs: dict[Sequence, Lookup | Read] = {}  # the oldest first
        self._incoming: set[CacheKey] = set()
        self._may_wait = _LOOKUP_SECONDS  # what is left of that in this turn
        self._prompt_seconds = 0.0
        self._prompt_tokens = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def observe_prompt_step(self, num_tokens: int, seconds: float) -> None:
        kept = math.exp(-num_tokens / _MEASURED_TOKENS)
        self._prompt_seconds = kept * self._prompt_seconds + seconds
        self._prompt_tokens = kept * self._prompt_tokens + num_tokens

    def look_up(self, sequence: Sequence, reusable: int) -> int | None:
        waiting = self._waiting.setdefault(sequence, _Waiting())
        if waiting.prefix is None and sequence not in self._jobs:
            self._start_lookup(sequence, waiting, reusable)
        if sequence in self._jobs or waiting.prefix is None:
            return None
        return waiting.prefix.pages

    def read(self, sequence: Sequence, resumable: int, spare: int) -> bool:
        waiting = self._waiting[sequence]
        prefix = waiting.prefix
        if not prefix or not waiting.reads_left:
            return False
        found = {key: self._pool.pages_of(key) for key in prefix.keys}
        missing = [key for key, pages in found.items() if not pages]
        if not missing:
            return False
        if not self._incoming.isdisjoint(missing) or len(self._reads()) >= _READS_AT_ONCE:
            return True  # the end of another's read wakes the engine

        tables = self._kv.tables
        sizes = [tables.snapshot_pages if key.is_snapshot else 1 for key in missing]
        spared_pages = max(prefix.pages - resumable, len(missing) // tables.count)
        patience = self._patience(spared_pages * tables.page_size)
        tiers = [tier for tier in self._readable() if tier.seconds_to_read(sum(sizes)) <= patience]
        if not tiers:
            waiting.reads_left = 0
            return False

        present = [page for pages in found.values() for page in pages]
        self._pool.hold(present)
        acquired = self._pool.acquire(sum(sizes), spare=spare)
        if not acquired:
            self._pool.release(present)
            return False
        new_pages = iter(acquired[0])
        for key, size in zip(missing, sizes, strict=True):
            found[key] = tuple(next(new_pages) for _ in range(size))

        read = Read(tiers, self._draft_may_lag, max(patience, SILENCE_SECONDS))
        read.start([Entry(key, found[key]) for key in missing], [page for pages in found.values() for page in pages])
        read.future.add_done_callback(lambda _: self._wake())
        waiting.reads_left -= 1
        self._jobs[sequence] = read
        self._incoming.update(missing)
        return True

    def collect(self) -> None:
        """Takes what the threads have finished, and gives up on those that are too slow."""
        self._may_wait = _LOOKUP_SECONDS
        now = time.monotonic()
        for sequence, job in list(self._jobs.items()):
            if job.future.done():
                self._finish(sequence)
            elif now > min(job.deadline, job.answered_at + SILENCE_SECONDS):
                job.tier.rest("it is slower than computing, so it is not read for a while")
                self._give_up(sequence)

    def forget(self, sequence: Sequence) -> None:
        if sequence in self._jobs:
            self._give_up(sequence)
        self._waiting.pop(sequence, None)

    def give_way(self) -> bool:
        reads = self._reads()
        if reads:
            self._give_up(reads[-1])
        return bool(reads)

    def give_up_all(self) -> None:
        """Nothing that was read is kept."""
        for sequence in list(self._jobs):
            self._give_up(sequence, keep=False)

    def _reads(self) -> list[Sequence]:
        return [sequence for sequence, job in self._jobs.items() if isinstance(job, Read)]

    def _readable(self) -> list[Tier]:
        return [tier for tier in self._tiers if tier.is_readable and not self.is_paused]

    def _patience(self, num_tokens: int) -> float:
        """The seconds beyond which reading so many tokens is clearly slower than computing them."""
        if not self._prompt_tokens:
            return math.inf
        return _CLEARLY_SLOWER * num_tokens * self._prompt_seconds / self._prompt_tokens + SLACK_SECONDS

    def _start_lookup(self, sequence: Sequence, waiting: _Waiting, reusable: int) -> None:
        tiers = self._readable()
        if not tiers or not reusable:
            waiting.prefix = StoredPrefix()
            return
        patience = max(self._patience(reusable * self._kv.page_size), SILENCE_SECONDS)
        lookup = Lookup(tiers, self._draft_may_lag, patience)
        find = partial(self._kv.stored_prefix, sequence.for_another_thread(), reusable)
        lookup.start(find, lambda key: bool(self._pool.pages_of(key)))
        self._jobs[sequence] = lookup

        began = time.monotonic()
        concurrent.futures.wait([lookup.future], max(self._may_wait, 0))
        self._may_wait -= time.monotonic() - began
        if lookup.future.done():
            self._finish(sequence)
        else:
            lookup.future.add_done_callback(lambda _: self._wake())

    def _finish(self, sequence: Sequence) -> None:
        job = self._jobs.pop(sequence)
        waiting = self._waiting[sequence]
        if isinstance(job, Lookup):
            waiting.prefix = job.future.result()
            return
        self._end_read(job, job.filled)
        if len(job.filled) < len(job.entries) and waiting.reads_left:
            waiting.prefix = None

    def _give_up(self, sequence: Sequence, keep: bool = True) -> None:
        job = self._jobs.pop(sequence)
        job.abandon()
        if isinstance(job, Read):
            self._end_read(job, job.filled if keep else [])
        self._waiting[sequence].prefix = StoredPrefix()
        self._wake()

    def _end_read(self, read: Read, filled: list[tuple[Entry, Tier]]) -> None:
        tables = self._kv.tables
        for entry, tier in filled:
            if entry.key.is_snapshot:
                self._pool.publish_snapshot(entry.pages, entry.key.key)
            else:
                self._pool.note_draft_kv(entry.pages[0], entry.has_draft_kv)
                self._pool.publish(entry.pages[0], entry.key.key)
                tier.read_tokens += max(tables.page_size // tables.count, 1)
        self._pool.release(read.held)
        self._incoming.difference_update(entry.key for entry in read.entries)
