"""One call of `pdspec.Engine`: any number of requests, of which only so many are live at a time."""

import asyncio
import contextlib
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Protocol

from pdspec.api.frontend import Frontend
from pdspec.api.live_request import LiveRequest
from pdspec.api.origin import Origin
from pdspec.api.responses import collect
from pdspec.core.errors import PdspecError


class Writer(Protocol):
    live: LiveRequest

    def full_body(self) -> Any: ...


# What a route calls with the body that it has parsed.
Start = Callable[[Frontend, Any, Origin], Awaitable[Writer]]


class Batch:
    """Its caller's thread calls `wait`, and the event loop's calls the rest."""

    def __init__(self, start: Start, bodies: Sequence[Any], at_once: int, return_exceptions: bool) -> None:
        self.results: dict[int, Any] = {}  # by index, as each ends
        self.error: Exception | None = None  # what ended it early
        self._start_request = start
        self._bodies = bodies
        self._at_once = min(at_once, len(bodies))
        self._return_exceptions = return_exceptions
        self._indices = iter(range(len(bodies)))
        # Requests start in order, so that they draw the seeds that a server would give them.
        self._starting = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None
        # Released when the batch ends. An Event or a Future has a lock inside, which Ctrl-C can leave held.
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def start(self, frontend: Frontend) -> None:
        self._task = asyncio.create_task(self._run(frontend))
        self._task.add_done_callback(lambda _: self._unfinished.release())

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def wait(self, seconds: float) -> bool:
        """True once, when the batch has ended."""
        return self._unfinished.acquire(timeout=seconds)

    async def _run(self, frontend: Frontend) -> None:
        try:
            async with asyncio.TaskGroup() as lanes:
                for _ in range(self._at_once):
                    lanes.create_task(self._run_lane(frontend))
        except ExceptionGroup as errors:
            self.error = errors.exceptions[0]

    async def _run_lane(self, frontend: Frontend) -> None:
        for index in self._indices:
            try:
                with naming(index, len(self._bodies)):
                    self.results[index] = await self._respond(frontend, self._bodies[index])
            except PdspecError as error:
                if not self._return_exceptions:
                    raise
                self.results[index] = error

    async def _respond(self, frontend: Frontend, body: Any) -> Any:
        async with self._starting:
            request_id = body.rid or uuid.uuid4().hex
            writer = await self._start_request(frontend, body, Origin(request_id))
        return await collect(writer.live, writer.full_body)


@contextlib.contextmanager
def naming(index: int, batch_size: int) -> Iterator[None]:
    """Has an error's traceback say which request of a batch it is about."""
    try:
        yield
    except PdspecError as error:
        if batch_size > 1:
            error.add_note(f"It is the request at index {index} of the batch.")
        raise
