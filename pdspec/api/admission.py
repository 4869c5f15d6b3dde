"""Whose load a request is, and whether there is room for it to wait."""

import hashlib
import secrets
from collections import Counter
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from starlette.requests import Request

from pdspec.core.errors import OverloadedError

_BATCH_LANES = 4
_KEY = secrets.token_bytes(16)  # so that a name cannot be used to search for an API key


@dataclass(frozen=True, slots=True)
class Caller:
    address: str
    name: str  # of its address, its key and the body's `user` together; it reveals none of them


def identify(http: Request, user: object) -> Caller:
    """For a proxy that it trusts, the HTTP server has already taken the address from X-Forwarded-For."""
    address = http.client.host if http.client else ""
    marks = ascii((address, http.headers.get("authorization"), user))
    name = hashlib.blake2b(marks.encode(), key=_KEY, digest_size=8).hexdigest()
    return Caller(address, name)


class Admission:
    """Counts the choices that have no token yet: by address, by caller and by client.

    Many people can look like one caller, as behind a proxy. So a caller is several clients: one for its
    requests of one choice, which keep their order, and a few lanes for its batches. A batch takes the
    emptiest lane, so it does not wait behind another, yet many batches gain a caller only a few turns.
    """

    def __init__(self, limit: int) -> None:
        self.waiting = 0
        self._limit = limit
        self._by_address: Counter[str] = Counter()
        self._by_caller: Counter[str] = Counter()
        self._by_client: Counter[str] = Counter()

    def admit(self, caller: Caller, choices: int) -> "Ticket":
        """Once the limit is reached, admits only a request that is within a fair share of it."""
        client = caller.name
        if choices > 1:
            lanes = [f"{caller.name}/{lane}" for lane in range(_BATCH_LANES)]
            client = min(lanes, key=lambda lane: self._by_client[lane])
        if self.waiting >= self._limit:
            groups = self._groups(caller, client)
            if not any(self._within_share(counts, name, choices) for counts, name in groups):
                raise OverloadedError(f"the queue is full (--max-queued-requests {self._limit})")
        self.count(caller, client, choices)
        return Ticket(self, caller, client, choices)

    def count(self, caller: Caller, client: str, change: int) -> None:
        self.waiting += change
        for counts, name in self._groups(caller, client):
            counts[name] += change
            if not counts[name]:
                del counts[name]

    def _groups(self, caller: Caller, client: str) -> list[tuple[Counter[str], str]]:
        return [
            (self._by_address, caller.address),
            (self._by_caller, caller.name),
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

    def __init__(self, admission: Admission, caller: Caller, client: str, choices: int) -> None:
        self.client = client
        self._caller = caller
        self._admission = admission
        self._waiting = choices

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

    def close(self) -> None:
        self._release(self._waiting)

    def _release(self, choices: int) -> None:
        self._waiting -= choices
        self._admission.count(self._caller, self.client, -choices)
