"""The policies that choose one worker among those that could take a request."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Sequence

from pdspec.balancer.worker_client import Link
from pdspec.core.worker import PREFILL

# Given the workers, and the request's prefix keys.
Policy = Callable[[Sequence[Link], Sequence[int]], Link]

# To decode, a cached token spares a prefill and a transfer, while a token of load only makes steps a little longer.
_DECODE_CACHE_WEIGHT = 8
_IMBALANCE, _SLACK_TOKENS = 2, 4096


def _cache_aware() -> Policy:
    """The least load, counting a cached prefix as load that the request will not bring."""

    def cost(link: Link, keys: Sequence[int]) -> tuple[int, float]:
        weight = 1 if link.info.role == PREFILL else _DECODE_CACHE_WEIGHT
        return link.load - weight * link.prefixes.cached_tokens(keys), random.random()

    def choose(links: Sequence[Link], keys: Sequence[int]) -> Link:
        # Every prompt may share one system message, and that must not draw them all to one worker.
        least = min(link.load for link in links)
        fair = [link for link in links if link.load <= _IMBALANCE * least + _SLACK_TOKENS]
        return min(fair, key=lambda link: cost(link, keys))

    return choose


def _round_robin() -> Policy:
    turns: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)
    return lambda links, keys: links[next(turns[links[0].info.role]) % len(links)]


def _power_of_two() -> Policy:
    return lambda links, keys: min(random.sample(links, min(2, len(links))), key=lambda link: link.load)


def _random() -> Policy:
    return lambda links, keys: random.choice(links)


POLICIES = {"cache_aware": _cache_aware, "round_robin": _round_robin, "power_of_two": _power_of_two, "random": _random}
