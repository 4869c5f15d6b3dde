"""Drops the connection of a client that stops sending or reading. uvicorn would wait for it for ever."""

import asyncio
import contextlib
import logging
import socket
import struct
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

log = logging.getLogger(__name__)

# How long a request may take to arrive, and a finished response may go unread.
_PATIENCE_SECONDS = 60.0
# A large body earns that time again with each such part, so a slow link is not cut off, but a trickle is.
_PROGRESS_BYTES = 1 << 20
_MAX_HEAD_BYTES = 1 << 20
# After the deadline, for the response that says so.
_GRACE_SECONDS = 5.0
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Connection(HttpToolsProtocol):
    """One timer watches what the client sends, and another what it has yet to read. Neither sees a stream's events."""

    def __init__(self, *, request_seconds: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._app = self.app
        self.app = self._run_app
        self._request_seconds = request_seconds
        self._patience = min(_PATIENCE_SECONDS, request_seconds)
        self._in_head = False
        self._received = 0  # bytes of the request that is arriving, since it last earned more time
        self._arrival_timer: asyncio.TimerHandle | None = None
        self._reading_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch_idleness()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in (self._arrival_timer, self._reading_timer, self.timeout_keep_alive_task):
            if timer:
                timer.cancel()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._received += len(data)
        if self._in_head and self._received > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's line and headers are over the limit of {_MAX_HEAD_BYTES} bytes.")
        self._watch_idleness()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True
        self._watch_arrival()

    def on_headers_complete(self) -> None:
        self._in_head = False
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._arrival_timer:
            self._arrival_timer.cancel()
            self._arrival_timer = None

    async def _run_app(self, scope: Any, receive: Any, send: Any) -> None:
        cycle = send.__self__  # `self.cycle` may be that of a later, pipelined request
        self._watch_reading(self._request_seconds + _GRACE_SECONDS)
        try:
            await self._app(scope, receive, send)
        finally:
            self._watch_reading(self._patience)
        if not cycle.response_complete and not cycle.disconnected:
            cycle.disconnected = True  # or uvicorn would log an error of the application's
            self._drop("it had not read its response by the deadline")

    def _watch_idleness(self) -> None:
        """uvicorn starts its timer only at the end of a response, and any later byte stops it."""
        is_responding = self.cycle and not self.cycle.response_complete
        if not (is_responding or self._arrival_timer or self.timeout_keep_alive_task):
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def _watch_arrival(self) -> None:
        self._received = 0
        self._arrival_timer = self.loop.call_later(self._patience, self._check_arrival)

    def _check_arrival(self) -> None:
        is_wanted = not self._in_head and not self.cycle.response_complete
        if self.pipeline or (is_wanted and self._received >= _PROGRESS_BYTES):  # a pipelined request waits for us
            self._watch_arrival()
        else:
            self._drop("its request did not arrive in time")

    def _watch_reading(self, seconds: float) -> None:
        if self._reading_timer:
            self._reading_timer.cancel()
        if self in self.connections:  # a timer would keep a closed connection in memory
            self._reading_timer = self.loop.call_later(seconds, self._check_reading, self._unsent())

    def _check_reading(self, unsent_before: int) -> None:
        unsent = self._unsent()
        if 0 < unsent < unsent_before:
            self._watch_reading(self._patience)
        elif unsent:
            self._drop("it is not reading its response")

    def _unsent(self) -> int:
        return self.transport.get_write_buffer_size()

    def _drop(self, reason: str) -> None:
        """A plain close would wait for what is unsent, first here and then in the kernel."""
        log.info("Dropping the connection from %s, as %s", self.client[0] if self.client else "a client", reason)
        if sock := self.transport.get_extra_info("socket"):
            with contextlib.suppress(OSError):  # it may have closed already
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.transport.abort()
