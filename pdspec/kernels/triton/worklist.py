"""Shares out attention's work, on the device, once for a forward pass.

Tokens are cut into tiles. A tile with at least two *shares* of keys is split into one item for each, where a share is a
fixed fraction of the batch's keys. So the number of items has a bound that only the batch's shape decides, and a graph
can launch that many programs whatever the contexts are.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.device.batch import ForwardBatch

_BLOCK = 512


class WorkList(NamedTuple):
    """Both are int32 [entries, 4]. Entries that the batch does not need come last, and are zero."""

    items: Tensor  # first token, end token, split, splits. Those of split tiles come first, and number at most `shares`
    joins: Tensor  # for each split tile: first token, end token, first item, splits


def share_out(batch: ForwardBatch, tile_tokens: int, window: int, shares: int, least_keys: int) -> WorkList:
    """No share is less than `least_keys`."""
    num_tokens = len(batch.req_indices)
    runs = min(batch.runs or num_tokens, num_tokens)
    most_tiles = (num_tokens + runs * (tile_tokens - 1)) // tile_tokens
    items = batch.req_indices.new_empty(most_tiles + shares, 4, dtype=torch.int32)
    joins = items.new_empty(max(min(most_tiles, shares // 2), 1), 4)
    run_starts = items.new_empty(num_tokens)
    tile_starts = items.new_empty(num_tokens + 1)
    _share_out[(1,)](
        *(batch.req_indices.contiguous(), batch.prefixes.contiguous()),
        *(run_starts, tile_starts, items, joins),
        *(num_tokens, len(items), len(joins), tile_tokens, window or 2**30, shares, least_keys, _BLOCK),
    )
    return WorkList(items, joins)


@triton.jit(
    do_not_specialize=["num_tokens", "item_count", "join_count", "tile_tokens", "window", "shares", "least_keys"],
    do_not_specialize_on_alignment=["req_indices", "prefixes"],
)
def _share_out(
    req_indices, prefixes, run_starts, tile_starts, items, joins,
    num_tokens, item_count, join_count, tile_tokens, window, shares, least_keys, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program, whose threads pass values through memory. Each barrier stands between a write and its reads."""
    lane = tl.arange(0, BLOCK)

    runs = 0
    tiles = 0
    all_keys = tl.full([], 0, tl.int64)
    for start in range(0, num_tokens, BLOCK):
        token = start + lane
        live = token < num_tokens
        previous_request = tl.load(req_indices + token - 1, live & (token > 0), -1)
        begins_run = live & (tl.load(req_indices + token, live, -1) != previous_request)
        run, runs = _number(begins_run, runs)
        tl.store(run_starts + run, token, begins_run)
        tl.debug_barrier()
        begins_tile = live & ((token - tl.load(run_starts + run, live, 0)) % tile_tokens == 0)
        tile, tiles = _number(begins_tile, tiles)
        tl.store(tile_starts + tile, token, begins_tile)
        all_keys += tl.sum(_keys(prefixes, token, begins_tile, window).to(tl.int64), 0)
    tl.store(tile_starts + tiles, num_tokens)
    tl.debug_barrier()
    share = tl.maximum((all_keys + shares - 1) // shares, least_keys).to(tl.int32)

    # Programs start in the order of their items, so the long ones go first: split tiles, then a prompt's last tokens.
    used_items = 0
    used_joins = 0
    for start in range(0, tiles, BLOCK):
        first, end, splits = _tile(tile_starts, prefixes, start + lane, tiles, window, share)
        splits = tl.where(splits > 1, splits, 0)
        first_item = used_items + tl.cumsum(splits, 0) - splits
        used_items += tl.sum(splits, 0)
        join, used_joins = _number(splits > 0, used_joins)
        _write(joins + 4 * join, first, end, first_item, splits, splits > 0)
        for split in range(tl.max(splits, 0)):
            _write(items + 4 * (first_item + split), first, end, split, splits, split < splits)
    for start in range(0, tiles, BLOCK):
        first, end, splits = _tile(tile_starts, prefixes, tiles - 1 - start - lane, tiles, window, share)
        item, used_items = _number(splits == 1, used_items)
        _write(items + 4 * item, first, end, 0, 1, (splits == 1) & (item < item_count))

    for start in range(4 * used_items, 4 * item_count, BLOCK):
        tl.store(items + start + lane, 0, start + lane < 4 * item_count)
    for start in range(4 * used_joins, 4 * join_count, BLOCK):
        tl.store(joins + start + lane, 0, start + lane < 4 * join_count)


@triton.jit
def _number(chosen, before):
    """Numbers the chosen lanes from `before` on; others get the last chosen lane's number. Also the next number."""
    ones = chosen.to(tl.int32)
    return before + tl.cumsum(ones, 0) - 1, before + tl.sum(ones, 0)


@triton.jit
def _keys(prefixes, first, live, window):
    """About how many keys the tile from token `first` reads. It decides only how many splits share the true range."""
    return tl.minimum(tl.load(prefixes + first, live, 0).to(tl.int32), window)


@triton.jit
def _tile(tile_starts, prefixes, tile, tiles, window, share):
    """A tile's first token, end token and splits. One that does not exist has no splits."""
    live = (tile >= 0) & (tile < tiles)
    first = tl.load(tile_starts + tile, live, 0)
    end = tl.load(tile_starts + tile + 1, live, 0)
    splits = tl.maximum(_keys(prefixes, first, live, window) // share, 1)
    return first, end, tl.where(live, splits, 0)


@triton.jit
def _write(entry, first, end, index, splits, live):
    tl.store(entry, first, live)
    tl.store(entry + 1, end, live)
    tl.store(entry + 2, index, live)
    tl.store(entry + 3, splits, live)
