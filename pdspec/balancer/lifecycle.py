"""The life of an answer: placement, the choice to split, and fail-over."""

import asyncio
import logging
import time

from pdspec.balancer.attempt import Exchange, QueueFullError, WorkerLostError
from pdspec.balancer.kv_transfer import hand_over
from pdspec.balancer.metrics import Metrics
from pdspec.balancer.placement import POLICIES
from pdspec.balancer.registry import Group, ModelKey, Registry
from pdspec.balancer.request_state import DECODING, PREFILLING, QUEUED, Journey
from pdspec.balancer.worker_client import Link
from pdspec.core import messages as m
from pdspec.core.config import BalancerConfig
from pdspec.core.errors import OverloadedError, RequestError, UnavailableError
from pdspec.core.request import Request
from pdspec.core.worker import COLOCATED, DRAINING

log = logging.getLogger(__name__)

_MOSTLY = 0.8  # of a prompt, cached on decode, for decode to compute the rest itself
_POLL_SECONDS = 0.05


class _NoPrefillError(Exception):
    """The last prefill worker left while the request waited for decode's pages."""


class _AllFullError(Exception):
    """Every worker that could take the request has refused it for a full queue."""


class Dispatcher:
    def __init__(self, registry: Registry, config: BalancerConfig) -> None:
        self.registry = registry
        self.config = config
        self.metrics = Metrics()
        self._policy = POLICIES[config.policy]()

    def choose_group(self) -> Group:
        """During an upgrade there are two models. The one that is whole and least loaded takes the next request."""

        def rank(group: Group) -> tuple[bool, int]:
            whole = any(self.registry.is_whole(link) for link in group.decode)
            return not whole, min(link.load for link in group.decode)

        return min(self.registry.groups(), key=rank)

    async def serve(self, model: ModelKey, journey: Journey) -> None:
        """Runs until the answer ends or its sink declines. Cancelling it frees the request on every worker."""
        deaths = 0
        full: set[Link] = set()  # the workers that have refused it since it last waited for room
        refusal = ""
        window = journey.window
        try:
            if journey.family:
                await journey.family.turn.acquire()
                journey.leading = True
            if window:
                await window.enter(journey.index, journey.request.prompt_len)
            while True:
                try:
                    with Exchange(journey.id) as exchange:
                        return await self._attempt(await self._await_group(model), journey, exchange, full)
                except _NoPrefillError:
                    continue
                except QueueFullError as error:
                    full.add(error.link)
                    refusal = str(error)
                    journey.enter(QUEUED)
                except _AllFullError:
                    if not window or not await window.await_room(journey.index, journey.request.prompt_len):
                        raise OverloadedError(refusal) from None
                    full.clear()
                except WorkerLostError as error:
                    deaths += error.link.state != DRAINING
                    if deaths > self.config.max_retries:  # it may be this very request that kills them
                        raise UnavailableError(f"{error}; {deaths} have now died under this request") from error
                    log.warning("Request %s moves on, as %s while it was %s", journey.id, error, journey.stage)
                    self.metrics.failovers.labels(journey.stage).inc()
                    journey.moves += 1
                    journey.enter(QUEUED)
        finally:
            journey.enter(journey.stage)
            journey.ended = True
            journey.settle(None)
            if window:
                window.leave(journey.index)

    async def _await_group(self, model: ModelKey) -> Group:
        deadline = time.monotonic() + self.config.failover_seconds
        while not (group := self.registry.group(model) or self.registry.group(model, last_resort=True)):
            if time.monotonic() > deadline:
                raise UnavailableError(
                    "no worker of this request's model is left; " + "; ".join(self.registry.problems())
                )
            await asyncio.sleep(_POLL_SECONDS)
        return group

    async def _attempt(self, group: Group, journey: Journey, exchange: Exchange, full: set[Link]) -> None:
        request = journey.remainder()
        home = journey.family.home if journey.family else None
        if home and home.usable and home not in full:
            journey.settle(home)
            return await self._whole(home, "sibling", journey, exchange, m.Generate(exchange.id, request))

        keys = journey.prefix_keys()
        able = _able(group.decode, request, request.max_len, journey)
        decode = self._policy(self._with_room(able, full), keys)
        if not (partners := self._partners(decode, request, journey, full)):
            route = "colocated" if decode.info.role == COLOCATED else "no_prefill"
            decode.prefixes.add(keys)
            return await self._whole(decode, route, journey, exchange, m.Generate(exchange.id, request))
        if request.max_len <= len(request.tokens) + 1:  # there will be nothing to decode
            (prefill := self._policy(partners, keys)).prefixes.add(keys)
            return await self._whole(prefill, "prefill_only", journey, exchange, m.Prefill(exchange.id, request))

        # Decode's pages come first, always, so that no two requests each hold one side and wait for the other.
        exchange.join(decode, len(request.tokens))
        journey.workers = [decode.url]
        decode.prefixes.add(keys)
        decode.send(m.Reserve(exchange.id, request))
        cached = (await exchange.expect(m.Reserved)).cached_tokens
        partners = self._partners(decode, request, journey, full)
        missing = len(request.tokens) - cached
        if not partners and not self.config.prefill_fallback:
            raise _NoPrefillError
        local = 0 < self.config.local_prefill_tokens >= missing and cached >= _MOSTLY * len(request.tokens)
        if local or not partners:
            return await self._whole(
                decode, "cached" if local else "no_prefill", journey, exchange, m.Compute(exchange.id)
            )

        prefill = self._policy(partners, keys)
        exchange.join(prefill, len(request.tokens) - prefill.prefixes.cached_tokens(keys))
        prefill.prefixes.add(keys)
        self._begin("split", journey, [prefill, decode])
        prefill.send(m.Prefill(exchange.id, request))
        if pulled := await hand_over(journey, exchange, prefill, decode):
            if pulled.error:
                self.registry.pairs.doubt(prefill, decode, f"a transfer failed: {pulled.error}")
            journey.enter(DECODING)
            journey.settle(decode)
            await _relay(decode, journey, exchange)

    async def _whole(self, link: Link, route: str, journey: Journey, exchange: Exchange, command: m.Command) -> None:
        """Has one worker do all that is left."""
        exchange.join(link, len(journey.request.tokens) + len(journey.tokens))
        self._begin(route, journey, [link])
        link.send(command)
        more = journey.commit(await exchange.expect(m.Tokens))
        journey.settle(None if isinstance(command, m.Prefill) else link)
        if more:
            await _relay(link, journey, exchange)

    def _begin(self, route: str, journey: Journey, links: list[Link]) -> None:
        self.metrics.placements.labels(route).inc()
        journey.workers = [link.url for link in links]
        journey.enter(PREFILLING)

    def _with_room(self, links: list[Link], full: set[Link]) -> list[Link]:
        """The workers that decode, less those that are full and those whose prefill workers all are."""
        if not full:
            return links

        def has_room(link: Link) -> bool:
            partners = self.registry.pairs.partners(link)
            return link not in full and not (partners and full.issuperset(partners))

        if roomy := list(filter(has_room, links)):
            return roomy
        raise _AllFullError

    def _partners(self, decode: Link, request: Request, journey: Journey, full: set[Link]) -> list[Link]:
        partners = self.registry.pairs.partners(decode)
        if journey.tokens:  # it has grown since it was accepted, and must not be refused now
            return [link for link in partners if _holds(link, request, len(request.tokens)) and link not in full]
        if not partners:
            return []
        if roomy := [link for link in _able(partners, request, len(request.tokens), journey) if link not in full]:
            return roomy
        raise _AllFullError


async def _relay(link: Link, journey: Journey, exchange: Exchange) -> None:
    def take(step: m.Tokens) -> bool:
        exchange.add_load(link, len(step.tokens))
        return journey.commit(step)

    await exchange.relay(take)
    link.prefixes.add(journey.prefix_keys())


def _holds(link: Link, request: Request, tokens: int) -> bool:
    return link.info.pool_tokens >= tokens and link.info.context_length >= request.max_len


def _able(links: list[Link], request: Request, tokens: int, journey: Journey) -> list[Link]:
    if able := [link for link in links if _holds(link, request, tokens)]:
        return able
    largest = max(min(link.info.pool_tokens, link.info.context_length) for link in links)
    problem = f"needs {tokens} tokens, but no {links[0].info.role} worker holds over {largest}"
    raise UnavailableError(f"the request {problem}") if journey.moves else RequestError("prompt", problem)


async def flush(link: Link) -> None:
    with Exchange("flush") as exchange:
        exchange.join(link)
        link.send(m.Flush(exchange.id))
        link.prefixes.clear()
        await exchange.expect(m.Flushed)
