"""The pages that a prefill worker keeps for a peer to read."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class _Lease:
    pages: list[int]
    deadline: float


class Leases:
    """Any thread may renew or end a lease, so that a peer's confirmation never waits for a step.

    The pages come back through `collect`, on the engine's thread.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._lock = threading.Lock()
        self._live: dict[str, _Lease] = {}
        self._ended: list[Sequence[int]] = []

    def __len__(self) -> int:
        return len(self._live) + len(self._ended)

    def grant(self, id: str, pages: Sequence[int], first: bool) -> None:
        """Adds pages to a lease. One that has lapsed stays so, as its pages may have been reused."""
        with self._lock:
            deadline = time.monotonic() + self.seconds
            if lease := self._live.get(id):
                lease.pages += pages
                lease.deadline = deadline
            elif first:
                self._live[id] = _Lease(list(pages), deadline)
            else:
                self._ended.append(pages)

    def renew(self, id: str) -> None:
        with self._lock:
            if lease := self._live.get(id):
                lease.deadline = time.monotonic() + self.seconds

    def end(self, id: str) -> bool:
        """Whether the lease held its pages until now."""
        with self._lock:
            lease = self._live.pop(id, None)
            if lease:
                self._ended.append(lease.pages)
            return lease is not None

    def collect(self) -> list[Sequence[int]]:
        """The pages of each lease that has ended or lapsed since the last call."""
        with self._lock:
            ended = self._ended
            self._ended = []
            now = time.monotonic()
            lapsed = [id for id, lease in self._live.items() if lease.deadline < now]
            for id in lapsed:
                ended.append(self._live.pop(id).pages)
            return ended
