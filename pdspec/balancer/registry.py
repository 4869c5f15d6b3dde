"""Which workers are up, and which of them can serve together."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

import aiohttp
import grpc

from pdspec.balancer.pairs import Pairs
from pdspec.balancer.role_log import RoleLog
from pdspec.balancer.worker_client import Session, WorkerClient
from pdspec.core.config import Security
from pdspec.core.errors import PdspecError, UnavailableError
from pdspec.core.worker import COLOCATED, PREFILL, PROTOCOL_VERSION, TextAssets, WorkerInfo

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_POLL_SECONDS = 0.01
# How long an operator's call waits for a worker that is changing its role.
_REJOIN_SECONDS = 10.0
# How long a new balancer, once it could serve, waits for the rest of its workers.
_WARM_UP_SECONDS = 10.0
UNREACHED = "not reached yet"
_ENDED = "it ended the session"

ModelKey = tuple[str, ...]


def check_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return False
    has_extras = parts.username or parts.path.strip("/") or parts.query or parts.fragment
    if has_extras or not url.isprintable():
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname) and port != 0


@dataclass(frozen=True, slots=True)
class Member:
    url: str  # of the worker's HTTP port
    role: str  # empty for any
    own_port: int | None = None  # a worker reaches its own engine at this loopback gRPC port
    tls_name: str | None = None  # on its certificate, if that is not the host in the URL
    own_session: Session | None = None  # a worker's own, in this process; its other calls still use `own_port`


@dataclass(frozen=True, slots=True)
class Group:
    """The workers that can take a request for one model, as things stand."""

    model: ModelKey
    text: TextAssets
    decode: list[WorkerClient]  # or colocated

    @property
    def max_len(self) -> int:
        """The most tokens, prompt and output together, that a request may have."""
        return max(client.max_len for client in self.decode)


class Registry:
    def __init__(self, members: list[Member], security: Security, prefill_fallback: bool = True) -> None:
        self.members = {member.url: member for member in members}
        self.clients: list[WorkerClient] = []
        self.pairs = Pairs()
        self.role_log = RoleLog()
        self._security = security
        self._prefill_fallback = prefill_fallback
        self._texts: dict[ModelKey, TextAssets] = {}
        self._last_served: dict[str, WorkerInfo] = {}  # by each member that decodes, whether or not it is still up
        self._problems = dict.fromkeys(self.members, UNREACHED)
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._finishing: set[asyncio.Task[None]] = set()  # the sessions that moved workers had in their old roles
        self._http: aiohttp.ClientSession | None = None
        self._warm_at: float | None = None
        # By when each worker that ended its session should be back.
        self._rejoining: dict[str, float] = {}

    async def run(self) -> None:
        """Stays connected to each member, whatever the order in which they start, stop and restart."""
        token = self._security.token
        trusted = ssl.create_default_context(cafile=self._security.authority)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=trusted, force_close=True),
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=aiohttp.ClientTimeout(total=3),
        ) as self._http:
            try:
                while True:
                    self._tend()
                    await asyncio.sleep(_RETRY_SECONDS)
            finally:
                tasks = [*self._keepers.values(), *self._finishing]
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    def add(self, member: Member) -> None:
        self.members[member.url] = member

    def remove(self, url: str) -> None:
        """The worker gets nothing new, and is dropped once its requests are done."""
        self.members.pop(url, None)
        self._last_served.pop(url, None)
        self._tend()

    def join(self, client: WorkerClient, text: TextAssets) -> None:
        """Puts a connected worker to use."""
        info = client.info
        self._texts[info.fingerprint.model] = text
        self._last_served.pop(client.url, None)
        if client.url in self.members and info.role != PREFILL:
            self._last_served[client.url] = info
        self.pairs.add(client, self.clients)
        self.clients.append(client)
        self._rejoining.pop(client.url, None)
        self.note(client.url, None)

    async def await_rejoins(self, url: str | None, leaving: Collection[WorkerClient] = ()) -> None:
        """Waits, for a bounded time, for the worker at `url`, or for all, to come back from a change of role.

        Such a worker is connected again, in a new session.
        `leaving` are clients whose sessions are about to end.
        """

        def away() -> bool:
            now = time.monotonic()
            due = [other for other, deadline in self._rejoining.items() if now < deadline]
            rejoined = {client.url for client in self.clients if client not in leaving}
            due += [client.url for client in leaving if client.url not in rejoined]
            return any(url in (None, other) and other in self.members for other in due)

        deadline = time.monotonic() + _REJOIN_SECONDS
        while away() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    def note(self, url: str, problem: str | None) -> None:
        if problem is None:
            self._problems.pop(url, None)
        elif self._problems.get(url) != problem:
            if problem != _ENDED:  # which it does to change its role
                log.warning("The worker at %s is not usable: %s", url, problem)
            self._problems[url] = problem

    def problems(self) -> list[str]:
        problems = [f"{url}: {problem}" for url, problem in self._problems.items()]
        for client in self.clients:
            if not client.usable and not client.retired:
                problems.append(f"{client.url}: it is {client.state}")
        return problems + self.pairs.problems()

    def models(self) -> dict[str, WorkerInfo]:
        """By name. A model whose workers are down stays listed, so that no other answers in its place."""
        return {info.model_name: info for _, info in sorted(self._last_served.items())}

    def takes_images(self) -> bool:
        """Whether any model does."""
        return any(text.image_placeholder for text in self._texts.values())

    def groups(self, name: str | None = None) -> list[Group]:
        """At least one group, or else an error that says what is missing. A name that is not listed means any."""
        named = {info.fingerprint.model for info in self._last_served.values() if info.model_name == name}
        wanted = [model for model in self._texts if model in named or not named]
        if groups := [group for model in wanted if (group := self.group(model))]:
            return groups
        problems = self.problems() or ["there is no decode worker"]
        subject = f" {name}" if named else ""
        raise UnavailableError(f"no workers can serve{subject}; " + "; ".join(problems))

    def group(self, model: ModelKey, last_resort: bool = False) -> Group | None:
        """As a `last_resort`, a request that is bound to the model may go to a worker that takes no new ones.

        A model's last worker thus finishes what it has begun, whether it is draining, cordoned or removed.
        """

        def can_decode(client: WorkerClient) -> bool:
            if client.info.role == PREFILL or client.info.fingerprint.model != model:
                return False
            return client.usable or (last_resort and not client.lost)

        clients = list(filter(can_decode, self.clients))
        decode = list(filter(self.has_all_roles, clients))
        # A decode worker computes its own prompts only while none that has a prefill worker is up.
        if not decode and self._prefill_fallback:
            decode = clients
        if not decode:
            return None
        return Group(model, self._texts[model], decode)

    def is_replaced(self, model: ModelKey) -> bool:
        """Whether this model takes no new requests, while another does."""
        return not self.group(model) and any(self.group(other) for other in self._texts)

    def has_all_roles(self, client: WorkerClient) -> bool:
        """Whether a worker that decodes has what it was meant to have for prompts: itself, or a prefill worker."""
        return client.info.role == COLOCATED or bool(self.pairs.partners(client))

    def check_ready(self) -> None:
        """A new balancer first gives its other workers a moment, or decode would get a burst of prompts to compute."""
        groups = self.groups()
        now = time.monotonic()
        self._warm_at = self._warm_at or now + _WARM_UP_SECONDS
        has_all_roles = any(self.has_all_roles(client) for group in groups for client in group.decode)
        all_joined = len(self.clients) >= len(self.members)
        if has_all_roles and all_joined and self.pairs.settled:
            self._warm_at = now
        if now < self._warm_at:
            raise UnavailableError("waiting for more workers; " + "; ".join(self.problems()))

    def _tend(self) -> None:
        """Keeps one connecting task for each member, and for each former member that still has requests."""
        for client in self.clients:
            client.retired = client.url not in self.members
        for url, keeper in list(self._keepers.items()):
            if keeper.done():
                keeper.result()
            if url in self.members:
                continue
            if not any(client.url == url and client.inboxes for client in self.clients):
                self._keepers.pop(url).cancel()
                self._problems.pop(url, None)
                self._rejoining.pop(url, None)
        if not self._http:  # it is not running yet
            return
        for url in self.members.keys() - self._keepers.keys():
            self._problems[url] = UNREACHED
            self._keepers[url] = asyncio.create_task(self._keep_connected(self.members[url]))

    async def _keep_connected(self, member: Member) -> None:
        parts = urlsplit(member.url)
        host = parts.hostname or ""
        tls_name = None
        if member.own_port:
            host = "127.0.0.1"
        elif parts.scheme == "https":
            tls_name = member.tls_name or host
        while True:
            try:
                port = member.own_port or await self._fetch_grpc_port(member.url, tls_name)
                connection = WorkerClient.connect(member.url, host, port, self._security, tls_name, member.own_session)
                async with contextlib.AsyncExitStack() as session:
                    await self._use(member, await session.enter_async_context(connection), session)
                problem = _ENDED
            except grpc.aio.AioRpcError as error:
                problem = f"the connection was lost ({error.code().name})"
            except aiohttp.ClientSSLError as error:
                problem = f"TLS failed: {error}"
            except aiohttp.ClientConnectionError:
                problem = UNREACHED
            except (aiohttp.ClientError, TimeoutError, ValueError, PdspecError) as error:
                problem = str(error) or "it did not answer in time"
            self.note(member.url, problem)
            await asyncio.sleep(_POLL_SECONDS if problem == _ENDED else _RETRY_SECONDS)

    async def _use(self, member: Member, client: WorkerClient, session: contextlib.AsyncExitStack) -> None:
        """Until the session ends, or the worker moves to the other role."""
        info = client.info
        model = info.fingerprint.model
        _check_worker(member, info)
        text = self._texts.get(model) or await client.text_assets()
        for other in self.clients:
            if other.info.endpoint.boot_id == info.endpoint.boot_id:
                raise UnavailableError(f"it is the same process as {other.url}")
        self.join(client, text)
        self.role_log.joined(member.url, info)
        if not member.own_port:
            log.info("The %s worker at %s has joined", info.role, member.url)
        relay = asyncio.create_task(_relay(client))
        session.push_async_callback(_stop, relay)
        moved = asyncio.create_task(client.moved.wait())
        try:
            await asyncio.wait([relay, moved], return_when=asyncio.FIRST_COMPLETED)
            if relay.done():
                relay.result()
            else:
                finishing = asyncio.create_task(_finish(relay, session.pop_all()))
                self._finishing.add(finishing)
                finishing.add_done_callback(self._finishing.discard)
            self._rejoining[member.url] = time.monotonic() + _REJOIN_SECONDS
        finally:
            moved.cancel()
            self.clients.remove(client)
            self.pairs.remove(client)
            if all(other.info.fingerprint.model != model for other in self.clients):
                del self._texts[model]

    async def _fetch_grpc_port(self, url: str, tls_name: str | None) -> int:
        assert self._http
        request = self._http.get(f"{url}/server_info", allow_redirects=False, server_hostname=tls_name)
        async with request as response:
            if response.status == 503:  # it is starting
                raise UnavailableError(UNREACHED)
            if response.status != 200:
                problem = f"/server_info answered {response.status}"
                if response.status == 401:
                    problem += "; give the balancer the same --cluster-token or --api-key"
                raise UnavailableError(problem)
            info = await response.json()
        port = info.get("grpc_port") if isinstance(info, dict) else None
        if not isinstance(port, int):
            raise UnavailableError("it is not a pdspec worker")
        return port


async def _relay(client: WorkerClient) -> None:
    try:
        await client.relay()
    finally:
        client.close()


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


async def _finish(relay: asyncio.Task[None], session: contextlib.AsyncExitStack) -> None:
    """The worker ends the session after its last request. If it is lost instead, its new session reports that."""
    async with session:
        with contextlib.suppress(grpc.aio.AioRpcError):
            await relay


def _check_worker(member: Member, info: WorkerInfo) -> None:
    protocol = info.fingerprint.protocol
    if protocol != PROTOCOL_VERSION:
        raise UnavailableError(f"its protocol is {protocol}, and this balancer's {PROTOCOL_VERSION}")
    if member.role not in ("", info.launch_role):
        problem = f"it was given as {member.role}, but its --disaggregation-mode is {info.launch_role}"
        raise UnavailableError(problem)
