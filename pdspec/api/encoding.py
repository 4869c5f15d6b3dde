"""Writes a response's JSON. A long one is written in pieces, between which other streams go on."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from typing import Any

# Of a list whose items are each one token's logprobs, about a millisecond's work.
TOKENS_AT_ONCE = 32
_BYTES_AT_ONCE = 32 << 10


class HasIteratorError(Exception):
    """The value needs `encode_in_pieces`."""


def _refuse(value: Any) -> Any:
    if isinstance(value, Iterator):
        raise HasIteratorError
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


# It writes ASCII only, as streams need: some clients split lines at U+2028 and U+0085 too.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_refuse).encode


def lazy_if_long(items: Iterable[Any], num_tokens: int) -> Iterable[Any]:
    """For a list with an item for each token."""
    return iter(items) if num_tokens > TOKENS_AT_ONCE else list(items)


async def encode_in_pieces(value: Any) -> str:
    """An iterator anywhere in the value becomes a list. Each of its items is made only when it is written."""
    pieces = []
    unbroken_bytes = 0
    for piece in _pieces(value):
        pieces.append(piece)
        unbroken_bytes += len(piece)
        if unbroken_bytes > _BYTES_AT_ONCE:
            unbroken_bytes = 0
            await asyncio.sleep(0)
    return "".join(pieces)


def _pieces(value: Any) -> Iterator[str]:
    try:
        yield encode(value)
        return
    except HasIteratorError:
        pass
    is_object = isinstance(value, dict)
    yield "{" if is_object else "["
    for index, item in enumerate(value):
        if index:
            yield ","
        if is_object:
            yield f"{encode(item)}:"
        yield from _pieces(value[item] if is_object else item)
    yield "}" if is_object else "]"
