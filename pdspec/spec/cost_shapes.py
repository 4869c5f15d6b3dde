"""The batches on which step costs are measured. The scheduler can produce each one of them."""

from collections.abc import Iterable
from typing import NamedTuple

# For a worker without graphs. A CPU's cost turns upwards in this range.
_FINE_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24)


class Limits(NamedTuple):
    max_requests: int
    max_nodes: int  # of a decoding request's tree: its last token and all its draft tokens
    num_prompt_tokens: int  # in one step; 0 for a worker that only decodes
    longest_chunk: int

    @property
    def max_decode_tokens(self) -> int:
        return self.max_requests * self.max_nodes


class BatchShape(NamedTuple):
    """The tokens of each request."""

    decodes: list[int]
    chunks: list[int]


def sizes_to_measure(limits: Limits, captured: Iterable[int]) -> list[int]:
    """Every captured size, then a doubling tail, up to the most tokens that a step can hold."""
    sizes = sorted(set(captured)) or list(_FINE_SIZES)
    while sizes[-1] < limits.max_decode_tokens + limits.num_prompt_tokens:
        sizes.append(2 ** sizes[-1].bit_length())
    sizes = sorted({*sizes, limits.max_decode_tokens})
    return [size for size in sizes if shape_of(size, limits)]


def shape_of(num_tokens: int, limits: Limits) -> BatchShape | None:
    """Tokens beyond a full decode step can only be prompt chunks, beside requests with full trees.

    Splitting them evenly over the requests instead would time a step that never happens, with the
    wrong attention.
    """
    if num_tokens <= limits.max_decode_tokens:
        num_decodes = -(-num_tokens // limits.max_nodes)
        return BatchShape(_split_evenly(num_tokens, num_decodes), [])
    for num_chunks in range(1, limits.max_requests + 1):
        num_decodes = limits.max_requests - num_chunks
        prompt_tokens = num_tokens - num_decodes * limits.max_nodes
        if prompt_tokens <= min(limits.num_prompt_tokens, num_chunks * limits.longest_chunk):
            decodes = [limits.max_nodes] * num_decodes
            return BatchShape(decodes, _split_evenly(prompt_tokens, num_chunks))
    return None


def filling(num_tokens: int, requests: int) -> BatchShape:
    """The decode step that a graph of this size runs with no padding."""
    return BatchShape(_split_evenly(num_tokens, requests), [])


def _split_evenly(total: int, parts: int) -> list[int]:
    size, remainder = divmod(total, parts)
    return [size + 1] * remainder + [size] * (parts - remainder)
