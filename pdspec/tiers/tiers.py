"""A worker's cache tiers, as its engine and its scheduler see them."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future

from pdspec.cache.pages import CacheKey
from pdspec.core import messages as m
from pdspec.core.worker import TierStats
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.sequence import Sequence
from pdspec.scheduling.stored import NoTiers
from pdspec.tiers.reader import Reader
from pdspec.tiers.tier import Tier
from pdspec.tiers.writer import Writer

FLUSH_SECONDS = 60.0
_CLOSE_SECONDS = 5.0  # for which a worker that is stopping lets its last pages be written


class Tiers(NoTiers):
    def __init__(self, tiers: list[Tier], kv: KvManager, draft_may_lag: bool) -> None:
        super().__init__()
        self._tiers = tiers
        self._reader = Reader(tiers, kv, draft_may_lag, lambda: self.wake())
        self._writers = [Writer(tier, kv.pool) for tier in tiers]
        self._published: list[CacheKey] = []  # since the writers last heard
        self._flushes: dict[str, tuple[float, list[Future[str]]]] = {}  # deadlines and results, by id
        self._clearing: list[Future[str]] = []  # the latest flush's results, also after its deadline
        self._offering = threading.Lock()  # as any thread may wait until they are written
        kv.pool.on_published = self._published.append

    @property
    def is_busy(self) -> bool:
        return self._reader.is_busy or bool(self._flushes)

    @property
    def stats(self) -> tuple[TierStats, ...]:
        return tuple(tier.stats for tier in self._tiers)

    def look_up(self, sequence: Sequence, reusable: int) -> int | None:
        return self._reader.look_up(sequence, reusable)

    def read(self, sequence: Sequence, resumable: int, spare: int) -> bool:
        return self._reader.read(sequence, resumable, spare)

    def forget(self, sequence: Sequence) -> None:
        self._reader.forget(sequence)

    def give_way(self) -> bool:
        return self._reader.give_way()

    def keep(self, keys: Iterable[CacheKey]) -> None:
        self._published += keys

    def after_step(self, num_prompt_tokens: int, seconds: float) -> None:
        if num_prompt_tokens:
            self._reader.observe_prompt_step(num_prompt_tokens, seconds)
        self._offer()

    def collect(self) -> list[m.Event]:
        self._reader.is_paused = not all(future.done() for future in self._clearing)
        self._reader.collect()
        self._offer()
        events = [event for id in self._flushes if (event := self._end_of_flush(id))]
        for event in events:
            del self._flushes[event.id]
        return events

    def flush(self, id: str) -> list[m.Event]:
        self._reader.give_up_all()
        self._clearing = [writer.flush() for writer in self._writers]
        self._flushes[id] = time.monotonic() + FLUSH_SECONDS, self._clearing
        for future in self._clearing:
            future.add_done_callback(lambda _: self.wake())
        return []

    def wait_until_written(self, seconds: float) -> bool:
        """All that the engine has published so far. Says whether it has been."""
        self._offer()
        deadline = time.monotonic() + seconds
        return all(writer.wait(deadline - time.monotonic()) for writer in self._writers)

    def close(self) -> None:
        self._reader.give_up_all()
        self.wait_until_written(_CLOSE_SECONDS)
        for writer in self._writers:
            writer.close()

    def _offer(self) -> None:
        with self._offering:
            if keys := self._published.copy():
                for writer in self._writers:
                    writer.offer(keys)
                del self._published[: len(keys)]

    def _end_of_flush(self, id: str) -> m.Event | None:
        deadline, results = self._flushes[id]
        for tier, result in zip(self._tiers, results, strict=True):
            if not result.done() and time.monotonic() < deadline:
                return None
            problem = result.result() if result.done() else f"it has not answered in {FLUSH_SECONDS:g} s"
            if problem:
                return m.Failed(id, f"the pool was flushed, but the {tier.name} tier was not: {problem}")
        return m.Flushed(id)
