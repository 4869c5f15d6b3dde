"""Whose load a request is, and whether there is room for it to wait."""

import sys
from collections import Counter
from types import TracebackType
from typing import Self

from pdspec.api.origin import Origin
from pdspec.core.errors import OverloadedError

_BATCH_LANES = 4


class Admission:
    """Counts the choices that have no token yet: by address, by caller and by client.

    Many people can look like one caller, as behind a proxy. So a caller is several clients: one for its
    requests of one choice, which keep their order, and a few lanes for its batches. A batch takes the
    emptiest lane, so it does not wait behind another, yet many batches gain a caller only a few turns.
    """

    def __init__(self, limit: int, max_image_bytes: int = sys.maxsize) -> None:
        self.waiting = 0
        self.image_bytes = 0  # of the files that live requests keep
        self._max_image_bytes = max_image_bytes
        self._limit = limit
        self._by_address: Counter[str] = Counter()
        self._by_caller: Counter[str] = Counter()
        self._by_client: Counter[str] = Counter()

    def admit(self, origin: Origin, choices: int) -> "Ticket":
        """Once the limit is reached, admits only a request that is within a fair share of it."""
        client = origin.caller
        if choices > 1:
            lanes = [f"{origin.caller}/{lane}" for lane in range(_BATCH_LANES)]
            client = min(lanes, key=lambda lane: self._by_client[lane])
        if self.waiting >= self._limit:
            groups = self._groups(origin, client)
            if not any(self._within_share(counts, name, choices) for counts, name in groups):
                raise OverloadedError(f"the queue is full (--max-queued-requests {self._limit})")
        self.count(origin, client, choices)
        return Ticket(self, origin, client, choices)

    def count(self, origin: Origin, client: str, change: int) -> None:
        self.waiting += change
        for counts, name in self._groups(origin, client):
            counts[name] += change
            if not counts[name]:
                del counts[name]

    def hold_image(self, size: int) -> None:
        if self.image_bytes + size > self._max_image_bytes:
            raise OverloadedError(f"the requests under way hold the limit of {self._max_image_bytes} bytes of images")
        self.image_bytes += size

    def release_images(self, size: int) -> None:
        self.image_bytes -= size

    def _groups(self, origin: Origin, client: str) -> list[tuple[Counter[str], str]]:
        return [
            (self._by_address, origin.address),
            (self._by_caller, origin.caller),
            (self._by_client, client),
        ]

    def _within_share(self, counts: Counter[str], name: str, choices: int) -> bool:
        """Whether there would be room if nobody had more waiting than this one is about to have.

        The k-th largest is admitted only up to limit / (k - 1) choices, so the total stays bounded.
        """
        own = counts[name] + choices
        return sum(min(count, own) for count in counts.values()) < self._limit


class Ticket:
    """A request's places among the waiting. As a context, it gives them up on an error."""

    def __init__(self, admission: Admission, origin: Origin, client: str, choices: int) -> None:
        self.client = client
        self._origin = origin
        self._admission = admission
        self._waiting = choices
        self._image_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error:
            self.close()

    def release_one(self) -> None:
        """One choice has its first token."""
        self._release(1)

    def hold_image(self, size: int) -> None:
        """A file is kept until the request ends, as a worker may have to encode it again."""
        self._admission.hold_image(size)
        self._image_bytes += size

    def close(self) -> None:
        self._release(self._waiting)
        self._admission.release_images(self._image_bytes)
        self._image_bytes = 0

    def _release(self, choices: int) -> None:
        self._waiting -= choices
        self._admission.count(self._origin, self.client, -choices)
