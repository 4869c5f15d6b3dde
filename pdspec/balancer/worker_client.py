"""The balancer's connection to one worker, for as long as one session with it lasts."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc

from pdspec.balancer.prefixes import PrefixIndex
from pdspec.core import messages as m
from pdspec.core.config import Security
from pdspec.core.errors import RequestError, UnavailableError
from pdspec.core.worker import SERVING, Change, TextAssets, WorkerInfo, WorkerStats
from pdspec.rpc import convert, worker_pb2, worker_pb2_grpc
from pdspec.rpc.streams import BOOT_ID_HEADER, CHANNEL_OPTIONS, TOKEN_HEADER, address, batches

Inbox = Callable[["Link", m.Event | None], None]  # None: the worker is lost

_CALL_SECONDS = 10


class Link:
    info: WorkerInfo
    prefixes: PrefixIndex

    def __init__(self, url: str, channel: grpc.aio.Channel, token: str | None) -> None:
        self.url = url
        self.state = SERVING
        self.retired = False  # by this balancer, which keeps the link only until its requests are done
        self.lost = False
        self.load = 0  # of this balancer's requests there: tokens to compute for prefill, tokens of pages for decode
        self.inboxes: dict[str, Inbox] = {}
        self._stub: Any = worker_pb2_grpc.WorkerStub(channel)  # type: ignore[no-untyped-call]
        self._headers: list[tuple[str, str | bytes]] = [(TOKEN_HEADER, token.encode())] if token else []
        self._outbox: asyncio.Queue[m.Command | None] = asyncio.Queue()
        self._calls: set[asyncio.Future[Any]] = set()

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(
        cls, url: str, host: str, port: int, security: Security, tls_name: str | None
    ) -> AsyncIterator["Link"]:
        """With a `tls_name`, the worker must show a certificate for it."""
        options: list[tuple[str, Any]] = [*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
        if tls_name:
            roots = grpc.ssl_channel_credentials(Path(security.authority).read_bytes() if security.authority else None)
            channel = grpc.aio.secure_channel(
                address(host, port), roots, [*options, ("grpc.ssl_target_name_override", tls_name)]
            )
        else:
            channel = grpc.aio.insecure_channel(address(host, port), options)
        async with channel:
            link = cls(url, channel, security.token)
            try:
                await link._open(urlsplit(url).hostname or host)
                yield link
            finally:
                link.close()
                # Closing the channel cancels its calls. A change of role ends the session before its own reply comes.
                if link._calls:
                    await asyncio.wait(link._calls)

    @property
    def usable(self) -> bool:
        return self.state == SERVING and not self.retired and not self.lost

    async def relay(self) -> None:
        """Delivers the worker's events until the session ends."""
        while (batch := await self._session.read()) is not grpc.aio.EOF:
            self._deliver(batch)

    def send(self, command: m.Command) -> None:
        self._outbox.put_nowait(command)

    async def text_assets(self) -> TextAssets:
        return convert.from_message(TextAssets, await self._call(self._stub.GetTextAssets))

    async def stats(self) -> WorkerStats:
        return convert.from_message(WorkerStats, await self._call(self._stub.GetStats, seconds=2))

    async def configure(self, change: Change) -> None:
        await self._call(self._stub.Configure, convert.to_message(change))

    def close(self) -> None:
        if not self.lost:
            self.lost = True
            self._outbox.put_nowait(None)
            for inbox in self.inboxes.values():
                inbox(self, None)

    def _deliver(self, batch: Any) -> None:
        for event in convert.events.unpack(batch):
            if inbox := self.inboxes.get(event.id):
                inbox(self, event)
            elif isinstance(event, m.Status):
                self.state = event.state

    async def _call(self, method: Any, message: Any = None, seconds: float = _CALL_SECONDS) -> Any:
        if self.lost:
            raise UnavailableError(f"the worker at {self.url} was lost")
        ended = asyncio.get_running_loop().create_future()
        self._calls.add(ended)
        try:
            return await method(message or worker_pb2.Empty(), metadata=self._headers, timeout=seconds)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
                raise RequestError("url", f"the worker at {self.url} refused: {error.details()}") from error
            raise UnavailableError(f"the worker at {self.url} did not answer: {error.details()}") from error
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # It is the call that was cancelled, with its channel, and not the caller.
            raise UnavailableError(f"the worker at {self.url} was lost") from None
        finally:
            self._calls.remove(ended)
            ended.set_result(None)

    async def _open(self, host: str) -> None:
        info = convert.from_message(WorkerInfo, await self._call(self._stub.Describe))
        if info.endpoint.host in ("0.0.0.0", "::"):
            info = dataclasses.replace(info, endpoint=dataclasses.replace(info.endpoint, host=host))
        self.info, self.prefixes = info, PrefixIndex(info.pool_tokens)
        commands = (convert.commands.pack(batch) async for batch in batches(self._outbox))
        self._session = self._stub.Session(commands, metadata=[*self._headers, (BOOT_ID_HEADER, info.endpoint.boot_id)])
        if (first := await asyncio.wait_for(self._session.read(), _CALL_SECONDS)) is not grpc.aio.EOF:
            self._deliver(first)
