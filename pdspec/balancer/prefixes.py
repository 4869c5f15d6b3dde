"""The balancer's guess at what a worker has cached, from what it has sent there. A wrong guess costs only time."""

from collections import OrderedDict
from collections.abc import Sequence

_BLOCK = 32  # tokens


def block_keys(tokens: tuple[int, ...], salt: str, known: Sequence[int] = ()) -> list[int]:
    """`known` are the keys of a prefix of the tokens, which is not hashed again."""
    keys = [hash(salt), *known]
    for start in range(len(known) * _BLOCK, len(tokens) - _BLOCK + 1, _BLOCK):
        keys.append(hash((keys[-1], tokens[start : start + _BLOCK])))
    return keys[1:]


class PrefixIndex:
    def __init__(self, pool_tokens: int) -> None:
        self._capacity = pool_tokens // _BLOCK
        self._keys: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def cached_tokens(self, keys: Sequence[int]) -> int:
        return _BLOCK * next((index for index, key in enumerate(keys) if key not in self._keys), len(keys))

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # so that a prefix outlives what follows it, as in the worker
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)

    def clear(self) -> None:
        self._keys.clear()
