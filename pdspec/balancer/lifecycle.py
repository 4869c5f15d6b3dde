"""The life of a request: placement, the decision to split, and fail-over."""

import asyncio
import logging
import time
from collections.abc import Sequence

from pdspec.balancer.attempt import Attempt, QueueFullError, WorkerLostError
from pdspec.balancer.catch_up import CatchUp
from pdspec.balancer.kv_transfer import transfer_kv
from pdspec.balancer.metrics import Metrics
from pdspec.balancer.placement import POLICIES, not_overloaded
from pdspec.balancer.registry import Group, ModelKey, Registry
from pdspec.balancer.request_state import RequestState, Stage
from pdspec.balancer.worker_client import WorkerClient
from pdspec.core import messages as m
from pdspec.core.config import BalancerConfig
from pdspec.core.errors import ImageError, OverloadedError, RequestError, UnavailableError
from pdspec.core.images import ImageFile
from pdspec.core.request import Request
from pdspec.core.worker import COLOCATED, DRAINING

log = logging.getLogger(__name__)

# Of a prompt, that must be cached on decode for decode to compute the rest itself.
_MIN_CACHED_SHARE = 0.8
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
        self._catch_up = CatchUp()
        self._prefill_policy = POLICIES[config.prefill_policy or config.policy]()
        self._decode_policy = POLICIES[config.decode_policy or config.policy]()

    def choose_group(self, name: str | None) -> Group:
        """In an upgrade, two models share a name. Of those that have both roles, the least loaded is chosen."""

        def cost(group: Group) -> tuple[bool, int]:
            lacks_prefill = not any(map(self.registry.has_all_roles, group.decode))
            return lacks_prefill, min(client.load for client in group.decode)

        return min(self.registry.groups(name), key=cost)

    async def serve(self, model: ModelKey, state: RequestState) -> None:
        """Runs until the request ends or its `on_tokens` declines. Cancelling it frees the request on every worker."""
        try:
            await state.await_turn()
            await self._attempt_until_done(model, state)
        finally:
            state.end()

    async def preprocess(self, model: ModelKey, key: str, file: ImageFile, neighbours: Sequence[str]) -> m.Preprocessed:
        """On the worker that is likeliest to compute the prompt, whose images have the keys `neighbours`."""

        def cost(client: WorkerClient) -> tuple[int, int]:
            return -sum(each in client.prefixes.images for each in neighbours), client.load

        deaths = 0
        while True:
            group = await self._await_group(model)
            prefill = [client for decode in group.decode for client in self.registry.pairs.partners(decode)]
            client = min(not_overloaded(prefill or group.decode), key=cost)
            client.prefixes.add_images([key])
            try:
                with Attempt("image") as attempt:
                    attempt.join(client, load=1)
                    client.send(m.Preprocess(attempt.id, key, file))
                    return await attempt.expect(m.Preprocessed)
            except RequestError as error:
                raise ImageError(error.problem) from None
            except WorkerLostError as error:
                deaths = self._count_death(deaths, error)

    async def _attempt_until_done(self, model: ModelKey, state: RequestState) -> None:
        deaths = 0
        full: set[WorkerClient] = set()  # the workers that have refused it since it last waited for room
        refusal = ""
        while True:
            group = await self._await_group(model)
            try:
                with Attempt(state.id, state.request) as attempt:
                    await self._attempt(group, state, attempt, full)
                return
            except _NoPrefillError:
                continue
            except QueueFullError as error:
                full.add(error.client)
                refusal = str(error)
                state.enter(Stage.QUEUED)
            except _AllFullError:
                if not await state.await_room():
                    raise OverloadedError(refusal) from None
                full.clear()
            except WorkerLostError as error:
                deaths = self._count_death(deaths, error)
                log.warning("Request %s moves on, as %s while it was %s", state.id, error, state.stage)
                self.metrics.failovers.labels(state.stage).inc()
                state.failovers += 1
                state.enter(Stage.QUEUED)

    def _count_death(self, deaths: int, error: WorkerLostError) -> int:
        """Gives up after a few, as it may be this very request that kills them."""
        if error.client.state != DRAINING:
            deaths += 1
        if deaths > self.config.max_retries:
            raise UnavailableError(f"{error}; {deaths} have now died under this request") from error
        return deaths

    async def _await_group(self, model: ModelKey) -> Group:
        registry = self.registry
        deadline = time.monotonic() + self.config.failover_seconds
        while True:
            if group := registry.group(model) or registry.group(model, last_resort=True):
                return group
            if time.monotonic() > deadline:
                problems = "; ".join(registry.problems())
                raise UnavailableError(f"no worker of this request's model is left; {problems}")
            await asyncio.sleep(_POLL_SECONDS)

    async def _attempt(self, group: Group, state: RequestState, attempt: Attempt, full: set[WorkerClient]) -> None:
        request = state.remainder()
        generate = m.Generate(attempt.id, request)
        holder = state.samples.worker if state.samples else None
        if holder and holder.usable and holder not in full and not _may_need_tower(holder, request):
            state.release_next_sample(holder)
            await self._run_on_one(holder, "sibling", state, attempt, generate)
            return

        keys = state.prefix_keys()
        candidates = _large_enough(group.decode, request, request.max_len, state)
        decode = self._decode_policy(self._with_room(candidates, full), keys, request.images)
        partners = self._partners(decode, request, state, full)
        if not partners:
            route = "colocated" if decode.info.role == COLOCATED else "no_prefill"
            decode.prefixes.add(keys)
            await self._run_on_one(decode, route, state, attempt, generate)
        elif request.max_len <= len(request.tokens) + 1:  # there will be nothing to decode
            prefill = self._prefill_policy(partners, keys, request.images)
            prefill.prefixes.add(keys)
            await self._run_on_one(prefill, "prefill_only", state, attempt, m.Prefill(attempt.id, request))
        else:
            await self._reserve_and_run(decode, request, keys, state, attempt, full)

    async def _reserve_and_run(
        self,
        decode: WorkerClient,
        request: Request,
        keys: list[int],
        state: RequestState,
        attempt: Attempt,
        full: set[WorkerClient],
    ) -> None:
        """Decode's pages come first, always, so that no two requests each hold one side and wait for the other."""
        num_tokens = len(request.tokens)
        attempt.join(decode, num_tokens)
        state.workers = [decode.url]
        decode.prefixes.add(keys)
        decode.send(m.Reserve(attempt.id, request))
        reserved = await attempt.expect(m.Reserved)

        # The prefill workers may have changed during the wait.
        partners = self._partners(decode, request, state, full)
        if not partners and not self.config.prefill_fallback:
            raise _NoPrefillError
        has_new_image = any(image.end > reserved.cached_tokens for image in request.images)
        if self._is_mostly_cached(num_tokens, reserved.cached_tokens) and not has_new_image:
            if partners and not state.tokens:
                self._catch_up.offer(request, keys, partners)
            await self._run_on_one(decode, "cached", state, attempt, m.Compute(attempt.id))
            return
        if not partners:
            await self._run_on_one(decode, "no_prefill", state, attempt, m.Compute(attempt.id))
            return

        prefill = self._prefill_policy(partners, keys, request.images)
        attempt.join(prefill, num_tokens - prefill.prefixes.cached_tokens(keys))
        prefill.prefixes.add(keys)
        self._begin("split", state, [prefill, decode])
        prefill.send(m.Prefill(attempt.id, request))
        pulled = await transfer_kv(state, attempt, prefill, decode)
        prefill.prefixes.add_computed(keys)
        if not pulled:
            return
        if pulled.error:
            self.registry.pairs.doubt(prefill, decode, f"a transfer failed: {pulled.error}")
        state.enter(Stage.DECODING)
        state.release_next_sample(decode)
        await _relay(decode, state, attempt)

    async def _run_on_one(
        self,
        client: WorkerClient,
        route: str,
        state: RequestState,
        attempt: Attempt,
        command: m.Command,
    ) -> None:
        """Has one worker do all that is left."""
        attempt.join(client, len(state.request.tokens) + len(state.tokens))
        self._begin(route, state, [client])
        client.send(command)
        wants_more = state.commit(await attempt.expect(m.Tokens))
        # Other choices of the prompt cannot decode on a prefill worker.
        state.release_next_sample(None if isinstance(command, m.Prefill) else client)
        if wants_more:
            await _relay(client, state, attempt)
        else:
            client.prefixes.add_computed(state.prefix_keys())

    def _begin(self, route: str, state: RequestState, clients: list[WorkerClient]) -> None:
        """The first of `clients` computes the prompt."""
        self.metrics.placements.labels(route).inc()
        if route != "cached":  # there it has the images' pages, and encodes none
            clients[0].prefixes.add_images(image.key for image in state.request.images)
        state.workers = [client.url for client in clients]
        state.enter(Stage.PREFILLING)

    def _is_mostly_cached(self, num_tokens: int, num_cached: int) -> bool:
        most_uncached = self.config.local_prefill_tokens
        if most_uncached == 0 or num_tokens - num_cached > most_uncached:
            return False
        return num_cached >= _MIN_CACHED_SHARE * num_tokens

    def _with_room(self, clients: list[WorkerClient], full: set[WorkerClient]) -> list[WorkerClient]:
        """The workers that decode, less those that are full and those whose prefill workers all are."""
        if not full:
            return clients

        def has_room(client: WorkerClient) -> bool:
            partners = self.registry.pairs.partners(client)
            prefill_is_full = bool(partners) and full.issuperset(partners)
            return client not in full and not prefill_is_full

        with_room = list(filter(has_room, clients))
        if not with_room:
            raise _AllFullError
        return with_room

    def _partners(
        self,
        decode: WorkerClient,
        request: Request,
        state: RequestState,
        full: set[WorkerClient],
    ) -> list[WorkerClient]:
        """The prefill workers that could compute the prompt for `decode`. If none, it computes its own."""
        partners = self.registry.pairs.partners(decode)
        if not partners:
            return []
        num_tokens = len(request.tokens)
        if state.tokens:
            # It has grown since it was accepted, and must not be refused now.
            partners = [client for client in partners if _can_hold(client, request, num_tokens)]
            return [client for client in partners if client not in full]
        partners = _large_enough(partners, request, num_tokens, state)
        with_room = [client for client in partners if client not in full]
        if not with_room:
            raise _AllFullError
        return with_room


async def flush(client: WorkerClient) -> None:
    with Attempt("flush") as attempt:
        attempt.join(client)
        client.send(m.Flush(attempt.id))
        client.prefixes.clear()
        await attempt.expect(m.Flushed)


async def _relay(client: WorkerClient, state: RequestState, attempt: Attempt) -> None:
    def on_tokens(step: m.Tokens) -> bool:
        attempt.add_load(client, len(step.tokens))
        return state.commit(step)

    await attempt.relay(on_tokens)
    client.prefixes.add_computed(state.prefix_keys())


def _may_need_tower(holder: WorkerClient, request: Request) -> bool:
    """A later choice computes the prompt's last page again, which may hold part of an image that prefill encoded."""
    return bool(request.images) and holder.info.role != COLOCATED


def _can_hold(client: WorkerClient, request: Request, num_tokens: int) -> bool:
    return client.info.pool_tokens >= num_tokens and client.info.context_length >= request.max_len


def _large_enough(
    clients: list[WorkerClient],
    request: Request,
    num_tokens: int,
    state: RequestState,
) -> list[WorkerClient]:
    """At least one worker, or else an error."""
    if able := [client for client in clients if _can_hold(client, request, num_tokens)]:
        return able
    largest = max(client.max_len for client in clients)
    problem = f"needs {num_tokens} tokens, but no {clients[0].info.role} worker holds over {largest}"
    if state.failovers:
        raise UnavailableError(f"the request {problem}")
    raise RequestError("prompt", problem)
