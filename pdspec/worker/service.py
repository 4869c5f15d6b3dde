"""Serves an engine over gRPC, and routes its events to the balancer whose requests they are."""

import asyncio
import contextlib
import dataclasses
import hmac
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import Any

import grpc

from pdspec.core import messages as m
from pdspec.core import tracing
from pdspec.core.config import Security
from pdspec.core.errors import ConfigError
from pdspec.core.worker import (
    BY_OPERATOR,
    CLAIM,
    COLOCATED,
    CORDONED,
    DECODE,
    DRAINING,
    MOVED,
    PREFILL,
    RELEASE,
    SERVING,
    START,
    Change,
    Move,
    TextAssets,
)
from pdspec.engine.engine import Engine
from pdspec.rpc import convert, worker_pb2, worker_pb2_grpc
from pdspec.rpc.streams import BOOT_ID_HEADER, CHANNEL_OPTIONS, TOKEN_HEADER, address
from pdspec.worker.outbox import Outbox

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

_SPAN_NAMES = {m.Generate: "generate", m.Prefill: "prefill", m.Reserve: "decode"}
# For requests that a balancer placed before it learnt of the drain.
_DRAIN_GRACE_SECONDS = 0.3
_DRAIN_POLL_SECONDS = 0.05
_CLAIM_SECONDS = 15.0
_NO_CLAIM = ("", 0.0)  # a balancer's id, and when its claim lapses


class WorkerService:
    def __init__(self, engine: Engine, text: TextAssets, security: Security) -> None:
        self.state = SERVING
        self._engine = engine
        self._text = text
        self._security = security
        self._sessions: set[Outbox] = set()
        # An id is owned from its first command until its Abort, which always comes.
        self._owners: dict[str, Outbox] = {}
        # Of the owned ids that are requests, and not probes or flushes.
        self._spans: dict[str, tracing.Span] = {}
        self._claim = _NO_CLAIM
        # The sessions that began in an earlier role, each with the task that ends it.
        self._moved: dict[Outbox, asyncio.Task[None]] = {}
        loop = asyncio.get_running_loop()
        engine.on_events = lambda events: loop.call_soon_threadsafe(self._route, events)

    async def start(self, host: str, port: int) -> tuple[grpc.aio.Server, int, int]:
        """The server, its port, and a loopback port without TLS for the worker's own HTTP routes."""
        server = grpc.aio.server(options=CHANNEL_OPTIONS)
        security = self._security
        worker_pb2_grpc.add_WorkerServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        try:
            if security.certificate and security.private_key:
                private_key = Path(security.private_key).read_bytes()
                certificate = Path(security.certificate).read_bytes()
                credentials = grpc.ssl_server_credentials([(private_key, certificate)])
                port = server.add_secure_port(address(host, port), credentials)
            else:
                port = server.add_insecure_port(address(host, port))
            own_port = server.add_insecure_port("127.0.0.1:0")
        except RuntimeError as error:
            raise ConfigError(f"cannot listen for gRPC on {address(host, port)}") from error
        await server.start()
        return server, port, own_port

    async def drain(self) -> None:
        """Tells each balancer to send no more, and returns once all that they had sent is done."""
        self._enter(DRAINING)
        await asyncio.sleep(_DRAIN_GRACE_SECONDS)
        while self._owners:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def Describe(self, request: Any, context: Context) -> Any:
        await self._authorise(context)
        return convert.to_message(self._engine.info)

    async def GetTextAssets(self, request: Any, context: Context) -> Any:
        await self._authorise(context)
        return convert.to_message(self._text)

    async def GetStats(self, request: Any, context: Context) -> Any:
        await self._authorise(context)
        engine = self._engine
        stats = dataclasses.replace(engine.stats, role=engine.info.role, state=self.state, claimed_by=self._claimant())
        return convert.to_message(stats)

    async def Configure(self, request: Any, context: Context) -> Any:
        await self._authorise(context)
        change = convert.from_message(Change, request)
        engine = self._engine
        if problem := self._objection(change):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
        log.info("An operator asks this worker to %s", change)
        if change.speculation:
            engine.speculation.enabled = change.speculation == "on"
        if change.role:
            self._take_role(change.role, BY_OPERATOR)
            for outbox in self._sessions:  # each balancer connects again, and finds the new role
                outbox.close()
        elif change.state:
            self._enter(change.state)
        return worker_pb2.Empty()

    async def Reassign(self, request: Any, context: Context) -> Any:
        await self._authorise(context)
        move = convert.from_message(Move, request)
        if problem := self._objection_to_move(move):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
        if move.step == CLAIM:
            self._claim = move.balancer, time.monotonic() + _CLAIM_SECONDS
        elif move.step == START:
            log.info("A balancer moves this worker to %s. %s", move.role, move.reason)
            self._take_role(move.role, move.reason)
            for outbox in self._sessions - self._moved.keys():
                outbox.put(m.Status("", MOVED))
                self._moved[outbox] = asyncio.create_task(self._end_when_idle(outbox))
        else:
            self._claim = _NO_CLAIM
        return worker_pb2.Empty()

    async def Session(self, requests: AsyncIterator[Any], context: Context) -> AsyncIterator[Any]:
        await self._authorise(context)
        if _header(context, BOOT_ID_HEADER) != self._engine.info.endpoint.boot_id:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the worker has restarted")
        async with contextlib.aclosing(self.run_session(requests)) as batches:
            async for batch in batches:
                yield batch

    async def run_session(self, requests: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
        """Takes one balancer's Commands, and gives its Events."""
        outbox = Outbox()
        outbox.put(m.Status("", self.state))
        self._sessions.add(outbox)
        reader = asyncio.create_task(self._read(requests, outbox))
        try:
            async for events in outbox.batches():
                yield convert.events.pack(events)
        finally:
            self._sessions.remove(outbox)
            if ending := self._moved.pop(outbox, None):
                ending.cancel()
            reader.cancel()

    def _objection(self, change: Change) -> str:
        if self.state == DRAINING:
            return "it is shutting down"
        if change.state not in ("", SERVING, CORDONED) or change.role not in ("", PREFILL, DECODE):
            return f"it does not know how to {change}"
        if change.role and self._engine.info.role == COLOCATED:
            return "a colocated worker has no transport, so it can take no other role"
        if change.role and (self.state != CORDONED or self._spans):
            return f"it is {self.state} with {len(self._spans)} requests; cordon it, and wait until it has none"
        return ""

    def _objection_to_move(self, move: Move) -> str:
        role = self._engine.info.role
        claimant = self._claimant()
        if move.step not in (CLAIM, START, RELEASE):
            return f"it does not know the step {move.step!r}"
        if move.step != RELEASE and self.state != SERVING:
            return f"it is {self.state}"
        if move.step != RELEASE and {role, move.role} != {PREFILL, DECODE}:
            return f"its role is {role}, from which it cannot move to {move.role}"
        if claimant and claimant != move.balancer:
            return "another balancer has claimed it"
        if move.step != CLAIM and not claimant:
            return "the claim on it has ended"
        return ""

    def _claimant(self) -> str:
        balancer, lapses_at = self._claim
        return balancer if time.monotonic() < lapses_at else ""

    def _take_role(self, role: str, reason: str) -> None:
        """The engine takes the commands of either role at any time, so its requests go on undisturbed."""
        engine = self._engine
        engine.info = dataclasses.replace(engine.info, role=role, role_reason=reason)
        self.state = SERVING
        self._claim = _NO_CLAIM

    async def _end_when_idle(self, outbox: Outbox) -> None:
        await asyncio.sleep(_DRAIN_GRACE_SECONDS)
        while outbox in self._owners.values():
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        # A request that is still on its way then moves on, and that does not count against --max-retries.
        outbox.put(m.Status("", DRAINING))
        outbox.close()

    def _enter(self, state: str) -> None:
        self.state = state
        for outbox in self._sessions:
            if outbox not in self._moved or state == DRAINING:
                outbox.put(m.Status("", state))

    async def _read(self, requests: AsyncIterator[Any], outbox: Outbox) -> None:
        try:
            async for batch in requests:
                for command in convert.commands.unpack(batch):
                    self._submit(command, outbox)
        finally:
            outbox.close()
            for id in [id for id, owner in self._owners.items() if owner is outbox]:
                self._submit(m.Abort(id), outbox)

    def _submit(self, command: m.Command, outbox: Outbox) -> None:
        if self._owners.setdefault(command.id, outbox) is not outbox:
            log.warning("Ignoring a command for %s, which belongs to another session", command.id)
            return
        if isinstance(command, m.Generate | m.Prefill | m.Reserve):
            self._begin_request(command)
        elif isinstance(command, m.Abort):
            del self._owners[command.id]
            if span := self._spans.pop(command.id, None):
                span.end()
        self._engine.submit(command)

    def _begin_request(self, command: m.Generate | m.Prefill | m.Reserve) -> None:
        name = _SPAN_NAMES[type(command)]
        request = command.request
        log.info(
            "Request %s: %s, from %d tokens",
            command.id,
            name,
            len(request.tokens),
            extra={"request": command.id},
        )
        self._spans[command.id] = tracing.start(name, request.trace, command.id)

    def _route(self, events: list[m.Event]) -> None:
        for event in events:
            if outbox := self._owners.get(event.id):
                outbox.put(event)

    async def _authorise(self, context: Context) -> None:
        token = self._security.token
        if not token:
            return
        offered = _header(context, TOKEN_HEADER)
        if not isinstance(offered, bytes) or not hmac.compare_digest(offered, token.encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the cluster token is missing or wrong")


def _header(context: Context, name: str) -> str | bytes | None:
    for key, value in context.invocation_metadata() or ():
        if key == name:
            return value
    return None
