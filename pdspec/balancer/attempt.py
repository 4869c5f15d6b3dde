"""One attempt's commands to its workers, and their events in one queue, so that losing either is noticed at once."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Self, TypeVar

from pdspec.balancer.worker_client import WorkerClient
from pdspec.core import messages as m
from pdspec.core.errors import GenerationError, OverloadedError, RequestError, UnavailableError
from pdspec.core.request import Request

Expected = TypeVar("Expected", bound=m.Event)

# Queued in place of a step after which `on_tokens` wanted no more.
_DECLINED = m.Tokens("", (), 0, 0, True)


class WorkerLostError(UnavailableError):
    def __init__(self, client: WorkerClient, how: str = "was lost") -> None:
        super().__init__(f"the worker at {client.url} {how}")
        self.client = client


class QueueFullError(OverloadedError):
    def __init__(self, client: WorkerClient, problem: str) -> None:
        super().__init__(problem)
        self.client = client


class Attempt:
    """However it ends, each worker is told to forget the id, and so to let go of all that it holds for it."""

    def __init__(self, name: str, request: Request | None = None) -> None:
        """Any worker that asks is sent the file of an image in `request`."""
        self._request = request
        self.id = f"{name}#{secrets.token_hex(4)}"
        self._inbox: asyncio.Queue[tuple[WorkerClient, m.Event | None]] = asyncio.Queue()
        self._on_tokens: Callable[[m.Tokens], bool] | None = None
        self._failure: Exception | None = None
        self._loads: dict[WorkerClient, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for client in list(self._loads):
            self.leave(client)

    def join(self, client: WorkerClient, load: int = 0) -> None:
        """Listens to a worker, and sets what this attempt adds to its load. It may be called again."""
        client.inboxes[self.id] = self._receive
        client.load += load - self._loads.get(client, 0)
        self._loads[client] = load
        if client.lost:
            self._inbox.put_nowait((client, None))

    def add_load(self, client: WorkerClient, load: int) -> None:
        client.load += load
        self._loads[client] += load

    def leave(self, client: WorkerClient) -> None:
        client.load -= self._loads.pop(client)
        del client.inboxes[self.id]
        client.send(m.Abort(self.id))

    async def relay(self, on_tokens: Callable[[m.Tokens], bool]) -> None:
        """Calls `on_tokens` with each step until it declines.

        Most steps reach it straight from the worker client, with no task woken.
        """
        try:
            while True:
                self._on_tokens = on_tokens if self._inbox.empty() else None
                step = await self.expect(m.Tokens)
                if self._failure:
                    raise self._failure
                if step is _DECLINED or not on_tokens(step):
                    return
        finally:
            self._on_tokens = None

    def _receive(self, client: WorkerClient, event: m.Event | None) -> None:
        if self._on_tokens and isinstance(event, m.Tokens):
            try:
                if self._on_tokens(event):
                    return
            except Exception as error:
                # It is this request's, and must not end the session with the worker.
                self._failure = error
            event = _DECLINED
        elif self._request and isinstance(event, m.ImageWanted):
            client.send(event.answer(self._request))
            return
        self._on_tokens = None  # so that what follows waits its turn
        self._inbox.put_nowait((client, event))

    async def expect(self, *kinds: type[Expected]) -> Expected:
        client, event = await self._inbox.get()
        while client not in self._loads:  # the attempt has left that worker
            client, event = await self._inbox.get()
        if isinstance(event, kinds):
            return event
        if event is None:
            raise WorkerLostError(client)
        if isinstance(event, m.Refused):
            if event.field:
                raise RequestError(event.field, event.problem)
            raise QueueFullError(client, event.problem)
        if isinstance(event, m.Failed):
            raise GenerationError(event.problem)
        raise WorkerLostError(client, f"sent {type(event).__name__} out of turn")
