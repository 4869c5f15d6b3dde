"""The policies that choose one worker among those that could take a request."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Sequence

from pdspec.balancer.worker_client import WorkerClient
from pdspec.core.images import Image
from pdspec.core.worker import PREFILL

# Given the workers, the request's prefix keys, and its images.
Policy = Callable[[Sequence[WorkerClient], Sequence[int], Sequence[Image]], WorkerClient]

# To decode, a cached token spares a prefill and a transfer, while a token of load only makes steps a little longer.
_DECODE_CACHE_WEIGHT = 8
# A worker with more than this many times the least load, plus the slack, is passed over.
_IMBALANCE = 2
_SLACK_TOKENS = 4096


def not_overloaded(clients: Sequence[WorkerClient]) -> list[WorkerClient]:
    """Every prompt may share one system message, and that must not send them all to one worker."""
    least = min(client.load for client in clients)
    return [client for client in clients if client.load <= _IMBALANCE * least + _SLACK_TOKENS]


def _cache_aware() -> Policy:
    """The least load, counting a cached prefix or image as load that the request will not bring."""

    def cost(client: WorkerClient, keys: Sequence[int], images: Sequence[Image]) -> tuple[int, float]:
        weight = 1 if client.info.role == PREFILL else _DECODE_CACHE_WEIGHT
        saving = weight * client.prefixes.worth(keys)
        saving += sum(image.end - image.start for image in images if image.key in client.prefixes.images)
        tie_break = random.random()
        return client.load - saving, tie_break

    def choose(clients: Sequence[WorkerClient], keys: Sequence[int], images: Sequence[Image]) -> WorkerClient:
        return min(not_overloaded(clients), key=lambda client: cost(client, keys, images))

    return choose


def _round_robin() -> Policy:
    turns: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)

    def choose(clients: Sequence[WorkerClient], keys: Sequence[int], images: Sequence[Image]) -> WorkerClient:
        turn = next(turns[clients[0].info.role])
        return clients[turn % len(clients)]

    return choose


def _power_of_two() -> Policy:
    def choose(clients: Sequence[WorkerClient], keys: Sequence[int], images: Sequence[Image]) -> WorkerClient:
        sampled = random.sample(clients, min(2, len(clients)))
        return min(sampled, key=lambda client: client.load)

    return choose


def _random() -> Policy:
    return lambda clients, keys, images: random.choice(clients)


POLICIES = {
    "cache_aware": _cache_aware,
    "round_robin": _round_robin,
    "power_of_two": _power_of_two,
    "random": _random,
}
