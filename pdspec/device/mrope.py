"""M-RoPE: a token's position on three axes, from its place in its request.

Text counts on by one, on all three. An image's tokens all have the time at which it starts, and add their row or their
column to that on the other two axes. The text after it goes on from the largest of those.

A step's index arithmetic knows only places. They become positions as each network's forward pass begins, so trees,
padding and every drafter need nothing of their own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pdspec.core.images import MAX_IMAGES, Image
from pdspec.device.batch import ForwardBatch
from pdspec.device.copies import upload

_SEGMENTS = 1 + 2 * MAX_IMAGES
_BEYOND = 2**31  # any place
# A segment is a run of text, or an image. On each axis, its token n is at: origin + n // divisor % modulus.
_TEXT_DIVISORS = (1, 1, 1)
_TEXT_MODULI = (_BEYOND, _BEYOND, _BEYOND)


class Positions:
    """By request index. It holds a few numbers for each image, so its size does not depend on the context length."""

    def __init__(self, requests: int, device: torch.device) -> None:
        self._starts = torch.full((requests, _SEGMENTS), _BEYOND, device=device)  # of the segments after the first
        first = upload(_segments(())[0], device)
        self._segments = first.repeat(requests, _SEGMENTS, 1)

    def add_request(self, req_index: int, images: Sequence[Image]) -> None:
        segments = upload(_segments(images), self._starts.device)
        self._segments[req_index, : len(segments)] = segments
        self._starts[req_index].fill_(_BEYOND)
        self._starts[req_index, : len(segments) - 1] = segments[1:, 0]

    def of(self, req_indices: Tensor, places: Tensor) -> Tensor:
        """[tokens, 3]: time, height and width. Both tensors are [tokens]."""
        places = places[:, None]
        numbers = (self._starts[req_indices] <= places).sum(1)
        starts, origins, divisors, moduli = self._segments[req_indices, numbers].split([1, 1, 3, 3], 1)
        positions: Tensor = origins + (places - starts) // divisors % moduli
        return positions


class Mrope:
    """Gives one network's batches their positions."""

    def __init__(self, positions: Positions, table: Tensor | None = None, axes: Sequence[int] = ()) -> None:
        """`table` is the network's RoPE table, and `axes` has the axis of each of its pairs.

        A network with plain RoPE, such as a draft that was trained on text, has neither. It gets the time axis.
        """
        self._positions = positions
        self._table = table
        if table is not None:
            self._axes = upload([*axes, *axes], table.device)  # for the cosines, then the sines

    def __call__(self, batch: ForwardBatch) -> ForwardBatch:
        positions = self._positions.of(batch.req_indices, batch.positions)
        if self._table is None:
            return batch._replace(positions=positions[:, 0].contiguous())
        rope_table = self._table.gather(0, positions.index_select(1, self._axes))  # [tokens, rotated]
        rows = torch.arange(len(rope_table), device=rope_table.device)
        return batch._replace(positions=rows, rope_table=rope_table)


def _segments(images: Sequence[Image]) -> list[tuple[int, ...]]:
    """Each one's start, origin, divisors and moduli."""
    segments: list[tuple[int, ...]] = [(0, 0, *_TEXT_DIVISORS, *_TEXT_MODULI)]
    offset = 0  # of text's position from its place
    for image in images:
        origin = image.start + offset
        rows = (image.end - image.start) // image.columns
        segments.append((image.start, origin, _BEYOND, image.columns, 1, _BEYOND, _BEYOND, image.columns))
        following = origin + max(rows, image.columns)
        segments.append((image.end, following, *_TEXT_DIVISORS, *_TEXT_MODULI))
        offset = following - image.end
    return segments
