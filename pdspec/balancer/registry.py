"""Which workers are up, and which of them can serve together."""

import asyncio
import logging
import ssl
import time
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

import aiohttp
import grpc

from pdspec.balancer.pairs import Pairs
from pdspec.balancer.worker_client import Link
from pdspec.core.config import Security
from pdspec.core.errors import PdspecError, UnavailableError
from pdspec.core.worker import COLOCATED, DRAINING, PREFILL, PROTOCOL_VERSION, TextAssets

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_POLL_SECONDS = 0.01
_REJOIN_SECONDS = 10.0  # that an operator's call waits for a worker that is changing its role
_WARM_UP_SECONDS = 10.0  # that a new balancer, once it could serve, waits for the rest of its workers
_UNREACHED = "not reached yet"
_ENDED = "it ended the session"

ModelKey = tuple[str, ...]


def check_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        plain = url.isprintable() and not (parts.username or parts.path.strip("/") or parts.query or parts.fragment)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and plain
    except ValueError:
        return False


@dataclass(frozen=True, slots=True)
class Member:
    url: str  # of the worker's HTTP port
    role: str  # empty for any
    own_port: int | None = None  # a worker reaches its own engine at this loopback gRPC port
    tls_name: str | None = None  # on its certificate, if that is not the host in the URL


@dataclass(frozen=True, slots=True)
class Group:
    """The workers that can take a request for one model, as things stand."""

    model: ModelKey
    text: TextAssets
    decode: list[Link]  # or colocated

    @property
    def max_len(self) -> int:
        """The most tokens, prompt and answer together, that a request may have."""
        return max(min(link.info.context_length, link.info.pool_tokens) for link in self.decode)


class Registry:
    def __init__(self, members: list[Member], security: Security, prefill_fallback: bool = True) -> None:
        self.members = {member.url: member for member in members}
        self.links: list[Link] = []
        self.pairs = Pairs()
        self._security = security
        self._prefill_fallback = prefill_fallback
        self._texts: dict[ModelKey, TextAssets] = {}
        self._problems = dict.fromkeys(self.members, _UNREACHED)
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._http: aiohttp.ClientSession | None = None
        self._warm_at: float | None = None
        self._rejoining: dict[str, float] = {}  # by when each worker that ended its session should be back

    async def run(self) -> None:
        """Keeps a link to each member, whatever the order in which they start, stop and restart."""
        token, trusted = self._security.token, ssl.create_default_context(cafile=self._security.authority)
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
                for keeper in self._keepers.values():
                    keeper.cancel()
                await asyncio.gather(*self._keepers.values(), return_exceptions=True)

    def add(self, member: Member) -> None:
        self.members[member.url] = member

    def remove(self, url: str) -> None:
        """The worker gets nothing new, and is dropped once its requests are done."""
        self.members.pop(url, None)
        self._tend()

    async def await_rejoins(self, url: str | None, leaving: Collection[Link] = ()) -> None:
        """Waits, for a bounded time, for the worker at `url`, or for all, to come back from a change of role.

        Such a worker ends its session, and is linked again. `leaving` are links whose sessions are about to end.
        """

        def away() -> bool:
            now = time.monotonic()
            due = [other for other, deadline in self._rejoining.items() if now < deadline]
            due += {link.url for link in leaving} - {link.url for link in self.links if link not in leaving}
            return any(url in (None, other) and other in self.members for other in due)

        deadline = time.monotonic() + _REJOIN_SECONDS
        while away() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    def note(self, url: str, problem: str | None) -> None:
        if problem is None:
            self._problems.pop(url, None)
        elif self._problems.get(url) != problem:
            log.warning("The worker at %s is not usable: %s", url, problem)
            self._problems[url] = problem

    def problems(self) -> list[str]:
        resting = [f"{link.url}: it is {link.state}" for link in self.links if not link.usable and not link.retired]
        return [f"{url}: {problem}" for url, problem in self._problems.items()] + resting + self.pairs.problems()

    def groups(self) -> list[Group]:
        """At least one group, or else an error that says what is missing."""
        if groups := [group for model in self._texts if (group := self.group(model))]:
            return groups
        raise UnavailableError("no workers can serve; " + "; ".join(self.problems() or ["there is no decode worker"]))

    def group(self, model: ModelKey, last_resort: bool = False) -> Group | None:
        """As a `last_resort`, a request that is bound to the model may go to a worker that is draining."""
        links = [link for link in self.links if link.info.role != PREFILL and link.info.fingerprint.model == model]
        links = [link for link in links if link.usable or (last_resort and link.state == DRAINING)]
        # A decode worker computes its own prompts only while none that has a prefill worker is up.
        whole = [link for link in links if self.is_whole(link)]
        decode = whole or links * self._prefill_fallback
        return Group(model, self._texts[model], decode) if decode else None

    def is_whole(self, link: Link) -> bool:
        """Whether a worker that decodes has what it was meant to have for prompts: itself, or a prefill worker."""
        return link.info.role == COLOCATED or bool(self.pairs.partners(link))

    def check_ready(self) -> None:
        """A new balancer first gives its other workers a moment, or decode would get a burst of prompts to compute."""
        groups, now = self.groups(), time.monotonic()
        self._warm_at = self._warm_at or now + _WARM_UP_SECONDS
        whole = any(self.is_whole(link) for group in groups for link in group.decode)
        if whole and len(self.links) >= len(self.members) and self.pairs.settled:
            self._warm_at = now
        if now < self._warm_at:
            raise UnavailableError("waiting for more workers; " + "; ".join(self.problems()))

    def _tend(self) -> None:
        for link in self.links:
            link.retired = link.url not in self.members
        for url, keeper in list(self._keepers.items()):
            if keeper.done():
                keeper.result()
            if url not in self.members and not any(link.url == url and link.inboxes for link in self.links):
                self._keepers.pop(url).cancel()
                self._problems.pop(url, None)
                self._rejoining.pop(url, None)
        for url in self.members.keys() - self._keepers.keys() if self._http else ():
            self._problems[url] = _UNREACHED
            self._keepers[url] = asyncio.create_task(self._keep_linked(self.members[url]))

    async def _keep_linked(self, member: Member) -> None:
        parts = urlsplit(member.url)
        host = "127.0.0.1" if member.own_port else parts.hostname or ""
        tls_name = (member.tls_name or host) if parts.scheme == "https" and not member.own_port else None
        while True:
            try:
                port = member.own_port or await self._ask_grpc_port(member.url, tls_name)
                async with Link.connect(member.url, host, port, self._security, tls_name) as link:
                    await self._use(member, link)
                problem = _ENDED
            except grpc.aio.AioRpcError as error:
                problem = f"the connection was lost ({error.code().name})"
            except aiohttp.ClientSSLError as error:
                problem = f"TLS failed: {error}"
            except aiohttp.ClientConnectionError:
                problem = _UNREACHED
            except (aiohttp.ClientError, TimeoutError, ValueError, PdspecError) as error:
                problem = str(error) or "it did not answer in time"
            self.note(member.url, problem)
            await asyncio.sleep(_POLL_SECONDS if problem == _ENDED else _RETRY_SECONDS)

    async def _use(self, member: Member, link: Link) -> None:
        info, model = link.info, link.info.fingerprint.model
        if info.fingerprint.protocol != PROTOCOL_VERSION:
            raise UnavailableError(
                f"its protocol is {info.fingerprint.protocol}, and this balancer's {PROTOCOL_VERSION}"
            )
        if member.role not in ("", info.launch_role):
            raise UnavailableError(
                f"it was given as {member.role}, but its --disaggregation-mode is {info.launch_role}"
            )
        text = self._texts.get(model) or await link.text_assets()
        if twin := next((other for other in self.links if other.info.endpoint.boot_id == info.endpoint.boot_id), None):
            raise UnavailableError(f"it is the same process as {twin.url}")
        self._texts[model] = text
        self.pairs.add(link, self.links)
        self.links.append(link)
        self._rejoining.pop(member.url, None)
        self.note(member.url, None)
        if not member.own_port:
            log.info("The %s worker at %s has joined", info.role, member.url)
        try:
            await link.relay()
            self._rejoining[member.url] = time.monotonic() + _REJOIN_SECONDS
        finally:
            link.close()
            self.links.remove(link)
            self.pairs.remove(link)
            if all(other.info.fingerprint.model != model for other in self.links):
                del self._texts[model]

    async def _ask_grpc_port(self, url: str, tls_name: str | None) -> int:
        assert self._http
        async with self._http.get(f"{url}/server_info", allow_redirects=False, server_hostname=tls_name) as response:
            if response.status == 503:  # it is starting
                raise UnavailableError(_UNREACHED)
            if response.status != 200:
                hint = "; give the balancer the same --cluster-token or --api-key" if response.status == 401 else ""
                raise UnavailableError(f"/server_info answered {response.status}{hint}")
            info = await response.json()
        if not isinstance(info, dict) or not isinstance(port := info.get("grpc_port"), int):
            raise UnavailableError("it is not a pdspec worker")
        return port
