"""One attempt's commands to its workers, and their answers in one queue, so that losing either is noticed at once."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Self, TypeVar

from pdspec.balancer.worker_client import Link
from pdspec.core import messages as m
from pdspec.core.errors import GenerationError, OverloadedError, RequestError, UnavailableError

Expected = TypeVar("Expected", bound=m.Event)

_DECLINED = m.Tokens("", (), 0, 0, True)


class WorkerLostError(UnavailableError):
    def __init__(self, link: Link, how: str = "was lost") -> None:
        super().__init__(f"the worker at {link.url} {how}")
        self.link = link


class QueueFullError(OverloadedError):
    def __init__(self, link: Link, problem: str) -> None:
        super().__init__(problem)
        self.link = link


class Exchange:
    """However it ends, each worker is told to forget the id, and so to let go of all that it holds for it."""

    def __init__(self, name: str) -> None:
        self.id = f"{name}#{secrets.token_hex(4)}"
        self._inbox: asyncio.Queue[tuple[Link, m.Event | None]] = asyncio.Queue()
        self._taker: Callable[[m.Tokens], bool] | None = None
        self._failure: Exception | None = None
        self._loads: dict[Link, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for link in list(self._loads):
            self.leave(link)

    def join(self, link: Link, load: int = 0) -> None:
        link.inboxes[self.id] = self._receive
        link.load += load - self._loads.get(link, 0)
        self._loads[link] = load
        if link.lost:
            self._inbox.put_nowait((link, None))

    def add_load(self, link: Link, load: int) -> None:
        link.load += load
        self._loads[link] += load

    def leave(self, link: Link) -> None:
        link.load -= self._loads.pop(link)
        del link.inboxes[self.id]
        link.send(m.Abort(self.id))

    async def relay(self, take: Callable[[m.Tokens], bool]) -> None:
        """Gives `take` each step until it declines. Most steps reach it straight from the link, with no task woken."""
        try:
            while True:
                self._taker = take if self._inbox.empty() else None
                step = await self.expect(m.Tokens)
                if self._failure:
                    raise self._failure
                if step is _DECLINED or not take(step):
                    return
        finally:
            self._taker = None

    def _receive(self, link: Link, event: m.Event | None) -> None:
        if self._taker and isinstance(event, m.Tokens):
            try:
                if self._taker(event):
                    return
            except Exception as error:  # it is this request's, and must not end the link
                self._failure = error
            event = _DECLINED
        self._taker = None  # so that what follows waits its turn
        self._inbox.put_nowait((link, event))

    async def expect(self, *kinds: type[Expected]) -> Expected:
        link, event = await self._inbox.get()
        while link not in self._loads:
            link, event = await self._inbox.get()
        if isinstance(event, kinds):
            return event
        if isinstance(event, m.Refused):
            raise RequestError(event.field, event.problem) if event.field else QueueFullError(link, event.problem)
        if isinstance(event, m.Failed):
            raise GenerationError(event.problem)
        raise WorkerLostError(link, "was lost" if event is None else f"sent {type(event).__name__} out of turn")
