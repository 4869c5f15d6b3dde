"""What the scheduler and the engine ask of cache tiers. This is the answer of a worker that has none."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from pdspec.cache.pages import CacheKey
from pdspec.core.messages import Event, Flushed
from pdspec.core.worker import TierStats
from pdspec.scheduling.sequence import Sequence


class StoredPrefix(NamedTuple):
    """The longest prefix that a request could go on from, if the pool had all that the tiers have."""

    pages: int = 0
    keys: tuple[CacheKey, ...] = ()  # of all that this needs, the first page first


class NoTiers:
    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None  # any thread calls it, when the engine should take a turn

    @property
    def is_busy(self) -> bool:
        """Whether something has a deadline, so that the engine must take turns even with no command."""
        return False

    @property
    def stats(self) -> tuple[TierStats, ...]:
        return ()

    def look_up(self, sequence: Sequence, reusable: int) -> int | None:
        """How many of a waiting request's first `reusable` pages it need not compute.

        None while they are being found or read.
        """
        return 0

    def read(self, sequence: Sequence, resumable: int, spare: int) -> bool:
        """Starts to read those that the pool lacks, if that pays and leaves `spare` pages available.

        Says whether the request should wait. With the pool alone it would go on from page `resumable`.
        """
        return False

    def forget(self, sequence: Sequence) -> None:
        """The request waits no longer."""

    def give_way(self) -> bool:
        """Frees the pages of a read, if there is one."""
        return False

    def keep(self, keys: Iterable[CacheKey]) -> None:
        """A request that is leaving has used these. The last is to be kept longest."""

    def after_step(self, num_prompt_tokens: int, seconds: float) -> None:
        """A step has been read."""

    def collect(self) -> list[Event]:
        """Takes what has finished since the last turn."""
        return []

    def flush(self, id: str) -> list[Event]:
        """Once the pool has been. The event that ends it comes from here, or later from `collect`."""
        return [Flushed(id)]

    def close(self) -> None:
        pass
