"""The pages that a prefill worker keeps for a peer to read."""

import threading
import time
from collections.abc import Sequence


class Leases:
    """Any thread may renew or end a lease, so that a peer's confirmation never waits for a long prompt's step.

    The pages come back through `collect`, on the engine's thread.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._lock = threading.Lock()
        self._live: dict[str, tuple[Sequence[int], float]] = {}
        self._ended: list[Sequence[int]] = []

    def __len__(self) -> int:
        return len(self._live) + len(self._ended)

    def grant(self, id: str, pages: Sequence[int], first: bool) -> None:
        """Adds pages to a lease. One that has lapsed stays so, since its earlier pages may have been used again."""
        with self._lock:
            if first or id in self._live:
                self._live[id] = [*self._live.get(id, ((), 0))[0], *pages], time.monotonic() + self.seconds
            else:
                self._ended.append(pages)

    def renew(self, id: str) -> None:
        with self._lock:
            if id in self._live:
                self._live[id] = self._live[id][0], time.monotonic() + self.seconds

    def end(self, id: str) -> bool:
        """Whether the lease held its pages until now."""
        with self._lock:
            if lease := self._live.pop(id, None):
                self._ended.append(lease[0])
            return lease is not None

    def collect(self) -> list[Sequence[int]]:
        """The pages of each lease that has ended or lapsed since the last call."""
        with self._lock:
            lapsed = [id for id, (_, deadline) in self._live.items() if deadline < time.monotonic()]
            ended, self._ended = self._ended + [self._live.pop(id)[0] for id in lapsed], []
            return ended
