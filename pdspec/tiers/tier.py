"""One cache tier over all of a worker's ranks, and what has been seen of its health and its speed."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from pdspec.cache.pages import CacheKey
from pdspec.cache.tables import PageTables
from pdspec.core.worker import TierInfo, TierStats
from pdspec.distributed.channel import TierCall, TierReply
from pdspec.tiers.shard import Shard

log = logging.getLogger(__name__)

# Has the other ranks make the same call.
Delegate = Callable[[TierCall], list[Future[TierReply]]]

REST_SECONDS = 10.0  # for which a tier that was too slow is not read, and a problem is reported
_STUCK_SECONDS = 10.0  # after which a call that has not returned is a problem
_BATCH_BYTES = 32 << 20
_BATCH_SHARE = 8  # but at most this part of the tier
_BATCH_ENTRIES = 256
_MEASURED_READS = 3

_jobs = itertools.count()


class Entry(NamedTuple):
    """A page or a snapshot, and where it lies in the pool."""

    key: CacheKey
    pages: tuple[int, ...] = ()
    has_draft_kv: bool = True  # a standalone draft model may not have read it; see PagePool.draftless

    @property
    def stored_key(self) -> bytes:
        return bytes([self.key.is_snapshot, self.has_draft_kv]) + self.key.key


def new_job() -> int:
    """Names a run of calls, one after another."""
    return next(_jobs)


class Tier:
    """Any thread may use it."""

    def __init__(self, shard: Shard, delegate: Delegate, ranks: int) -> None:
        self.name = shard.store.name
        self.read_tokens = 0
        self._shard = shard
        self._delegate = delegate
        self._ranks = ranks
        self._stores = 1 if shard.store.is_durable else ranks  # ranks share a folder, and each has its own memory
        self._written_bytes = 0
        self._damaged_entries = 0
        self._used_bytes = 0
        self._calls: dict[int, float] = {}  # when each that is under way began, by job
        self._reads: deque[tuple[float, float]] = deque(maxlen=_MEASURED_READS)  # when, and seconds for a page
        self._rests_until = 0.0
        self._problem = ""
        self._problem_until = 0.0

    @property
    def capacity_pages(self) -> int:
        return self._shard.store.capacity * self._stores // (self._shard.page_bytes * self._ranks)

    @property
    def is_readable(self) -> bool:
        return time.monotonic() >= self._rests_until and not self._is_stuck

    @property
    def stats(self) -> TierStats:
        problem = self._problem if time.monotonic() < self._problem_until else ""
        if self._is_stuck:
            problem = f"it has not answered for over {_STUCK_SECONDS:g} s"
        return TierStats(
            name=self.name,
            used_bytes=self._used_bytes,
            capacity_bytes=self._shard.store.capacity * self._stores,
            read_tokens=self.read_tokens,
            written_bytes=self._written_bytes,
            damaged_entries=self._damaged_entries,
            problem=problem,
        )

    def describe(self, tables: PageTables) -> TierInfo:
        tokens = self.capacity_pages // tables.count * tables.page_size
        gigabytes = self.stats.capacity_bytes / 1e9
        log.info("The %s tier holds up to %d tokens (%.2f GB)", self.name, tokens, gigabytes)
        return TierInfo(self.name, tokens, self._shard.shared_id)

    def call(self, job: int, operation: str, entries: Sequence[Entry]) -> list[Entry]:
        """Those entries for which it worked on every rank. Rank 0 answers `has` for all."""
        replies = self._replies(job, operation, entries)
        worked = map(all, zip(*(reply.worked for reply in replies), strict=True))
        done = list(itertools.compress(entries, worked))
        if operation == "write":
            self._written_bytes += sum(len(entry.pages) for entry in done) * self._shard.page_bytes * self._ranks
        return done

    def clear(self, job: int) -> str:
        """Empty, or what went wrong."""
        problems = [reply.problem for reply in self._replies(job, "clear", ())]
        self.count_bytes()
        return max(problems)

    def count_bytes(self) -> None:
        try:
            self._used_bytes = self._shard.store.used_bytes() * self._stores
        except OSError as error:
            self.report(error.strerror or repr(error))

    def batches(self, entries: Iterable[Entry]) -> Iterator[list[Entry]]:
        """Each is as much as one call should move."""
        room = min(_BATCH_BYTES // self._shard.page_bytes, self.capacity_pages // _BATCH_SHARE, _BATCH_ENTRIES)
        batch: list[Entry] = []
        pages = 0
        for entry in entries:
            if batch and pages + len(entry.pages) > room:
                yield batch
                batch = []
                pages = 0
            batch.append(entry)
            pages += len(entry.pages)
        if batch:
            yield batch

    def measured(self, pages: int, seconds: float) -> None:
        self._reads.append((time.monotonic(), seconds / pages))

    def seconds_to_read(self, pages: int) -> float:
        """By the best of the last few reads. They go stale, so a tier that was slow is tried again."""
        if len(self._reads) < _MEASURED_READS or time.monotonic() > self._reads[-1][0] + REST_SECONDS:
            return 0.0
        return pages * min(seconds for _, seconds in list(self._reads))

    def rest(self, problem: str) -> None:
        self._rests_until = time.monotonic() + REST_SECONDS
        self.report(problem)

    def report(self, problem: str) -> None:
        now = time.monotonic()
        if problem != self._problem or now >= self._problem_until:
            log.warning("The %s tier has a problem, which costs only speed: %s", self.name, problem)
        self._problem = problem
        self._problem_until = now + REST_SECONDS

    @property
    def _is_stuck(self) -> bool:
        now = time.monotonic()
        return now - min(self._calls.copy().values(), default=now) > _STUCK_SECONDS

    def _replies(self, job: int, operation: str, entries: Sequence[Entry]) -> list[TierReply]:
        keys = [entry.stored_key for entry in entries]
        call = TierCall(self.name, job, operation, keys, [entry.pages for entry in entries])
        self._calls[job] = time.monotonic()
        others = [] if operation == "has" else self._delegate(call)
        replies = [self._shard.call(call), *(future.result() for future in others)]
        del self._calls[job]
        if damaged := sum(reply.damaged for reply in replies):
            self._damaged_entries += damaged
            self.report("some entries were damaged, and have been removed")
        for reply in replies:
            if reply.problem:
                self.report(reply.problem)
        return replies
