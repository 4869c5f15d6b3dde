"""What workers' statistics say of the load on each role. It has no clock and no connection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pdspec.core.worker import PREFILL, WorkerInfo, WorkerStats

_BACKLOGGED = 0.9  # the least load of a prefill worker whose queue outlasts a reading


@dataclass(frozen=True, slots=True)
class Reading:
    """One worker at one moment."""

    url: str
    time: float  # monotonic
    info: WorkerInfo
    state: str
    stats: WorkerStats
    partners: frozenset[str]  # the URLs of the serving workers with which it has a pair that works

    @property
    def can_move(self) -> bool:
        """An older worker cannot be claimed, and does not measure its work."""
        return bool(self.stats.role)

    @property
    def max_len(self) -> int:
        return min(self.info.context_length, self.info.pool_tokens)


class Load(NamedTuple):
    """Of one worker or, summed, of a role."""

    work: float = 0.0  # in workers: 1 is all that one worker can do. It grows in step with the rate of requests
    queued: float = 0.0  # requests that wait for this role, and not for the other
    kv_use: float = 0.0  # by streams, in pools
    prompt_rate: float = 0.0  # this and the next are prefill's, in tokens a second: those of the prompts that it ended
    queue_growth: float = 0.0

    @property
    def demand(self) -> float:
        """The work that is arriving. It is more than what is done while a queue grows, and less while one clears."""
        if not self.prompt_rate:
            return self.work
        return self.work * max(1 + self.queue_growth / self.prompt_rate, 0)


def total(loads: Sequence[Load]) -> Load:
    return Load(*map(sum, zip(*loads, strict=True)))


def load_between(earlier: Reading, later: Reading) -> Load:
    seconds = later.time - earlier.time
    stats = later.stats
    busy = (stats.step_seconds - earlier.stats.step_seconds) / seconds
    work = (stats.work_seconds - earlier.stats.work_seconds) / seconds
    if later.info.role == PREFILL:
        if not later.can_move:
            work = busy
        ended_tokens = stats.prompt_tokens - earlier.stats.prompt_tokens
        # It was never idle, so time outside its steps went on the host's work, or on waiting for a core or for pages.
        if earlier.stats.queued_tokens > ended_tokens:
            work = max(work, _BACKLOGGED)
        queue_growth = (stats.queued_tokens - earlier.stats.queued_tokens) / seconds
        return Load(work, stats.queued_requests, prompt_rate=ended_tokens / seconds, queue_growth=queue_growth)

    # While prefill is behind, decode is full of reservations. Only its streams are its own load.
    streams = float(stats.running_requests)
    if later.can_move and busy:
        streams = (stats.stream_seconds - earlier.stats.stream_seconds) / seconds / busy
    elif later.can_move:
        streams = 0.0
    own_share = min(streams / max(stats.running_requests, 1), 1.0)
    pages = stats.free_pages + stats.cached_pages + stats.held_pages
    kv_use = own_share * stats.held_pages / pages
    most_streams = later.info.max_running_requests
    fullness = max(kv_use, min(streams / most_streams, 1.0) if most_streams else 0.0)
    # A full worker can take no more, so all of its time is then needed, with the steps' fixed cost.
    return Load(work + fullness * (busy - work), own_share * stats.queued_requests, kv_use)
