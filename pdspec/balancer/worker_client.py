"""The balancer's connection to one worker, for as long as one session with it lasts."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc

from pdspec.balancer.prefixes import PrefixIndex
from pdspec.core import messages as m
from pdspec.core.config import Security
from pdspec.core.errors import RequestError, UnavailableError
from pdspec.core.request import Sampling
from pdspec.core.worker import MOVED, SERVING, Change, Move, TextAssets, WorkerInfo, WorkerStats
from pdspec.rpc import convert, worker_pb2, worker_pb2_grpc
from pdspec.rpc.streams import BOOT_ID_HEADER, CHANNEL_OPTIONS, TOKEN_HEADER, address, batches, taking_turns

Inbox = Callable[["WorkerClient", m.Event | None], None]  # None: the worker is lost
Session = Callable[[AsyncIterator[Any]], AsyncGenerator[Any, None]]  # from messages of Commands to those of Events

_CALL_SECONDS = 10
_STATS_SECONDS = 2
# About 10 ms of unpacking, beyond which it is done off the event loop. Only a prompt's logprobs make so much.
_LARGE_BATCH_BYTES = 192 << 10


class WorkerClient:
    info: WorkerInfo
    prefixes: PrefixIndex
    _events: AsyncGenerator[Any, None]

    def __init__(self, url: str) -> None:
        self.url = url
        self.state = SERVING
        self.retired = False  # by this balancer, which stays connected only until its requests are done
        self.lost = False
        self.moved = asyncio.Event()  # the worker has taken the other role, for which it needs a new session
        # Of this balancer's requests there: tokens to compute for prefill, tokens of pages for decode.
        self.load = 0
        self.inboxes: dict[str, Inbox] = {}
        self._outbox: asyncio.Queue[m.Command | None] = asyncio.Queue()
        self._calls: set[asyncio.Future[Any]] = set()

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(
        cls,
        url: str,
        host: str,
        port: int,
        security: Security,
        tls_name: str | None,
        own_session: Session | None = None,
    ) -> AsyncIterator["WorkerClient"]:
        """With a `tls_name`, the worker must show a certificate for it.

        A worker in this process gives its `own_session`, so that its tokens need not pass through gRPC.
        """
        async with _open_channel(address(host, port), security, tls_name) as channel:
            client = cls(url)
            try:
                client._open(channel, security.token)
                await client._ask_info(host)
                async with contextlib.aclosing(client._open_session(own_session)) as client._events:
                    # A session opens with the worker's state.
                    if first := await asyncio.wait_for(anext(client._events, None), _CALL_SECONDS):
                        client._deliver(convert.events.unpack(first))
                    await client._ask_info(host)  # its role may have changed before the session opened
                    yield client
            finally:
                client.close()
                # Closing the channel cancels its calls.
                # A change of role ends the session before its own response comes.
                if client._calls:
                    await asyncio.wait(client._calls)

    @property
    def usable(self) -> bool:
        return self.state == SERVING and not self.retired and not self.lost

    @property
    def max_len(self) -> int:
        """The most tokens, prompt and output together, that a request may have here."""
        return min(self.info.context_length, self.info.pool_tokens)

    async def relay(self) -> None:
        """Delivers the worker's events until the session ends."""
        async for batch in self._events:
            if batch.ByteSize() > _LARGE_BATCH_BYTES:
                self._deliver(await asyncio.to_thread(convert.events.unpack, batch))
            else:
                self._deliver(convert.events.unpack(batch))

    def send(self, command: m.Command) -> None:
        if isinstance(command, m.Generate | m.Prefill | m.Reserve) and self._would_ignore(command.request.sampling):
            problem = f"is not supported by the worker at {self.url}, which runs an older release"
            self.inboxes[command.id](self, m.Refused(command.id, "logprobs_after_temperature", problem))
            return
        self._outbox.put_nowait(command)

    async def text_assets(self) -> TextAssets:
        message = await self._call(self._stub.GetTextAssets)
        return convert.from_message(TextAssets, message)

    async def stats(self) -> WorkerStats:
        message = await self._call(self._stub.GetStats, seconds=_STATS_SECONDS)
        return convert.from_message(WorkerStats, message)

    async def configure(self, change: Change) -> None:
        await self._call(self._stub.Configure, convert.to_message(change))

    async def move(self, move: Move) -> None:
        await self._call(self._stub.Reassign, convert.to_message(move))

    def close(self) -> None:
        if not self.lost:
            self.lost = True
            self._outbox.put_nowait(None)
            for inbox in self.inboxes.values():
                inbox(self, None)

    def _would_ignore(self, sampling: Sampling) -> bool:
        """Protobuf drops a field that it does not know, so an older worker cannot refuse one itself."""
        if self.info.has_logprobs_after_temperature:
            return False
        return sampling.logprobs >= 0 and sampling.logprob_temperature != 1

    def _deliver(self, events: list[m.Event]) -> None:
        for event in events:
            if inbox := self.inboxes.get(event.id):
                inbox(self, event)
            elif isinstance(event, m.Status):
                self.state = event.state
                if event.state == MOVED:
                    self.moved.set()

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

    def _describe(self, info: WorkerInfo) -> None:
        self.info = info
        self.prefixes = PrefixIndex(info.pool_tokens, info.tiers)

    def _open(self, channel: grpc.aio.Channel, token: str | None) -> None:
        self._stub: Any = worker_pb2_grpc.WorkerStub(channel)  # type: ignore[no-untyped-call]
        self._headers: list[tuple[str, str | bytes]] = []
        if token:
            self._headers.append((TOKEN_HEADER, token.encode()))

    async def _ask_info(self, host: str) -> None:
        info = convert.from_message(WorkerInfo, await self._call(self._stub.Describe))
        if info.endpoint.host in ("0.0.0.0", "::"):
            endpoint = dataclasses.replace(info.endpoint, host=urlsplit(self.url).hostname or host)
            info = dataclasses.replace(info, endpoint=endpoint)
        self._describe(info)

    def _open_session(self, own_session: Session | None) -> AsyncGenerator[Any, None]:
        commands = (convert.commands.pack(batch) async for batch in batches(self._outbox))
        if own_session:
            return taking_turns(own_session(taking_turns(commands)))
        return self._grpc_session(commands)

    async def _grpc_session(self, commands: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
        headers = [*self._headers, (BOOT_ID_HEADER, self.info.endpoint.boot_id)]
        call = self._stub.Session(commands, metadata=headers)
        while (batch := await call.read()) is not grpc.aio.EOF:
            yield batch


def _open_channel(target: str, security: Security, tls_name: str | None) -> grpc.aio.Channel:
    options: list[tuple[str, Any]] = [*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
    if not tls_name:
        return grpc.aio.insecure_channel(target, options)
    options.append(("grpc.ssl_target_name_override", tls_name))
    roots = Path(security.authority).read_bytes() if security.authority else None
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(roots), options)
