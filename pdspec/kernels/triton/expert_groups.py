"""Groups a step's pairs by expert, and cuts each group into tiles, in one launch.

A pair is a token and one of its experts, and its number is its place in the flattened routes.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_PAIRS_AT_ONCE = 2048
_TILES_AT_ONCE = 256


class Groups(NamedTuple):
    pairs: Tensor  # int32 [pairs]: those of held experts, by expert and then by number. The rest is not written
    tiles: Tensor  # int32 [tiles, 3]: an expert's index among the held, and a run of `pairs`. A spare one is empty


def group_pairs(chosen: Tensor, held: range, tile_size: int) -> Groups:
    """The number of tiles is enough for any routes, and so depends only on shapes."""
    num_pairs = chosen.numel()
    num_tiles = min(num_pairs, num_pairs // tile_size + len(held))
    groups = Groups(chosen.new_empty(num_pairs), chosen.new_empty(num_tiles, 3))
    _group_pairs[(len(held),)](
        *(chosen, *groups, num_pairs, num_tiles, held.start, tile_size, _PAIRS_AT_ONCE, _TILES_AT_ONCE),
        num_warps=8,
    )
    return groups


@triton.jit(do_not_specialize=["num_pairs", "num_tiles", "first_held", "tile_size"])
def _group_pairs(
    chosen, pairs, tiles, num_pairs, num_tiles, first_held, tile_size, PAIRS: tl.constexpr, TILES: tl.constexpr
):
    """One program for each held expert. None needs another's results."""
    index = tl.program_id(0)
    earlier = tl.zeros([PAIRS], tl.int32)
    for first_pair in range(0, num_pairs, PAIRS):
        pair = first_pair + tl.arange(0, PAIRS)
        other = tl.load(chosen + pair, pair < num_pairs, -1) - first_held
        earlier += ((other >= 0) & (other < index)).to(tl.int32)
    start = tl.sum(earlier, 0)

    end = start
    for first_pair in range(0, num_pairs, PAIRS):
        pair = first_pair + tl.arange(0, PAIRS)
        is_own = tl.load(chosen + pair, pair < num_pairs, -1) == first_held + index
        own = is_own.to(tl.int32)
        tl.store(pairs + end + tl.cumsum(own, 0) - 1, pair, is_own)
        end += tl.sum(own, 0)

    first_tile = _most_tiles(start, index, tile_size)
    end_tile = tl.where(index == tl.num_programs(0) - 1, num_tiles, _most_tiles(end, index + 1, tile_size))
    for first in range(first_tile, end_tile, TILES):
        tile = first + tl.arange(0, TILES)
        live = tile < end_tile
        tile_start = start + (tile - first_tile) * tile_size
        tl.store(tiles + 3 * tile, index, live)
        tl.store(tiles + 3 * tile + 1, tile_start, live)
        tl.store(tiles + 3 * tile + 2, tl.minimum(tile_start + tile_size, end), live)


@triton.jit
def _most_tiles(num_pairs, num_experts, tile_size):
    """That so many experts can need for so many pairs. One more expert raises it by at least its own tiles."""
    return tl.minimum(num_pairs, num_pairs // tile_size + num_experts)
