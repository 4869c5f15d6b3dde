"""An estimate of what a worker has cached, from what this balancer has sent there. An error costs only time."""

import functools
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from pdspec.core.images import Image, keys_between
from pdspec.core.worker import TierInfo

_BLOCK_TOKENS = 32
_IMAGES = 256  # about as many as a worker keeps the features of
_MOST_TIER_BLOCKS = 1 << 18  # 8 million tokens, which take the balancer about 40 MB
_SHARED_TIERS = 16
_TIER_WORTH = 0.75  # of a token in the pool, as it must first be read back


def block_keys(
    tokens: tuple[int, ...], salt: str, prefix_keys: Sequence[int] = (), images: Sequence[Image] = ()
) -> list[int]:
    """`prefix_keys` are the keys of a prefix of the tokens, which is not hashed again."""
    keys = [hash(salt), *prefix_keys]
    for block in range(len(prefix_keys), len(tokens) // _BLOCK_TOKENS):
        start = block * _BLOCK_TOKENS
        end = start + _BLOCK_TOKENS
        keys.append(hash((keys[-1], tokens[start:end], keys_between(images, start, end))))
    return keys[1:]


class _Blocks:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._keys: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def cached_tokens(self, keys: Sequence[int]) -> int:
        for index, key in enumerate(keys):
            if key not in self._keys:
                return index * _BLOCK_TOKENS
        return len(keys) * _BLOCK_TOKENS

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # so that a prefix outlives what follows it, as in the worker
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)

    def clear(self) -> None:
        self._keys.clear()


def _blocks_of(tier: TierInfo) -> _Blocks:
    return _Blocks(min(tier.tokens // _BLOCK_TOKENS, _MOST_TIER_BLOCKS))


# The workers that share a folder share its estimate, which outlives them as the folder does.
_shared_blocks_of = functools.lru_cache(_SHARED_TIERS)(_blocks_of)


class PrefixIndex:
    def __init__(self, pool_tokens: int, tiers: Sequence[TierInfo] = ()) -> None:
        self.images: OrderedDict[str, None] = OrderedDict()  # the keys of those that it has preprocessed or encoded
        self._pool = _Blocks(pool_tokens // _BLOCK_TOKENS)
        self._tiers = [_shared_blocks_of(tier) if tier.shared_id else _blocks_of(tier) for tier in tiers]

    def cached_tokens(self, keys: Sequence[int]) -> int:
        """In the pool or in a tier."""
        return max(blocks.cached_tokens(keys) for blocks in (self._pool, *self._tiers))

    def cached_share(self, keys: Sequence[int]) -> float:
        return self.cached_tokens(keys) / (len(keys) * _BLOCK_TOKENS) if keys else 1.0

    def worth(self, keys: Sequence[int]) -> int:
        """The cached tokens, with those that are only in a tier counting for less."""
        in_pool = self._pool.cached_tokens(keys)
        in_tiers = max((blocks.cached_tokens(keys) for blocks in self._tiers), default=0)
        return in_pool + int(_TIER_WORTH * max(in_tiers - in_pool, 0))

    def add(self, keys: Sequence[int]) -> None:
        """The worker is about to have these."""
        self._pool.add(keys)

    def add_computed(self, keys: Sequence[int]) -> None:
        """It has them now, so its tiers do too. Any sooner, a peer that shares one would seem to have them."""
        for blocks in (self._pool, *self._tiers):
            blocks.add(keys)

    def add_images(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.images[key] = None
            self.images.move_to_end(key)
        while len(self.images) > _IMAGES:
            self.images.popitem(last=False)

    def clear(self) -> None:
        self.images.clear()
        for blocks in (self._pool, *self._tiers):
            blocks.clear()
