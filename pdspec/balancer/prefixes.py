"""An estimate of what a worker has cached, from what this balancer has sent there. An error costs only time."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from pdspec.core.images import Image, keys_between

_BLOCK_TOKENS = 32
_IMAGES = 256  # about as many as a worker keeps the features of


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


class PrefixIndex:
    def __init__(self, pool_tokens: int) -> None:
        self._capacity = pool_tokens // _BLOCK_TOKENS
        self._keys: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.images: OrderedDict[str, None] = OrderedDict()  # the keys of those that it has preprocessed or encoded

    def cached_tokens(self, keys: Sequence[int]) -> int:
        for index, key in enumerate(keys):
            if key not in self._keys:
                return index * _BLOCK_TOKENS
        return len(keys) * _BLOCK_TOKENS

    def cached_share(self, keys: Sequence[int]) -> float:
        return self.cached_tokens(keys) / (len(keys) * _BLOCK_TOKENS) if keys else 1.0

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # so that a prefix outlives what follows it, as in the worker
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)

    def add_images(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.images[key] = None
            self.images.move_to_end(key)
        while len(self.images) > _IMAGES:
            self.images.popitem(last=False)

    def clear(self) -> None:
        self.images.clear()
        self._keys.clear()
