"""Paged attention with grouped heads and the tree mask.

A program takes one *tile* (neighbouring rows of one request, with all the query heads of one KV head) through one
*split* of its keys, so a tree's keys are read once for all of its nodes. A work list says which tiles are split, and a
second kernel joins their parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.kernels.interface import KvCache, Rows
from pdspec.kernels.triton.bits import bit_length, count_bits, nth_highest_bit
from pdspec.kernels.triton.tiles import AttentionShape, TileTable, Tiling
from pdspec.kernels.triton.worklist import WorkList, share_out

_SHARES_EACH = 4  # for a multiprocessor. It runs two programs at once, and an item is less than two shares
_LEAST_KEYS_EACH = 4  # in a split, for each query of its tile. With fewer, its part costs more than its keys
_JOIN_PROGRAMS = 4  # for a tile
_JOINED_AT_ONCE = 64  # queries x splits
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Attention:
    def __init__(self, device: torch.device, tiles: TileTable) -> None:
        self._tiles = tiles
        self._processors = 4  # under the interpreter: enough that keys are split
        if device.type == "cuda":
            self._processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._compiled: set[tuple[object, ...]] = set()
        self._rows: Rows | None = None  # of the forward pass under way
        self._work: dict[tuple[int, ...], WorkList] = {}  # for those rows, which the pass's layers share

    def __call__(self, q: Tensor, rows: Rows, kv: KvCache, layer: int, window: int, tiling: Tiling | None) -> Tensor:
        if layer == 0 or rows is not self._rows:
            self._rows = rows
            self._work = {}
        pages = kv.layer(layer)
        if tiling:
            return self._run(q, rows, pages, kv.page_table, window, tiling)

        _, kv_heads, _, page_size, dim = pages.shape
        group = q.shape[1] // (kv_heads * dim)
        tilings = self._tiles.tilings(AttentionShape(group, dim, page_size, q.dtype))
        network = (q.dtype, group, window, pages.shape, pages.stride())
        if network not in self._compiled and not _INTERPRETED:
            self._compiled.add(network)
            for each in tilings:  # compiles each now, at start-up, rather than when a batch first needs it
                self._run(q, rows, pages, kv.page_table, window, each)

        runs = min(rows.runs or len(q), len(q))
        tiling = next((each for each in tilings if each.queries * runs >= len(q) * group), tilings[-1])
        return self._run(q, rows, pages, kv.page_table, window, tiling)

    def _run(self, q: Tensor, rows: Rows, pages: Tensor, table: Tensor, window: int, tiling: Tiling) -> Tensor:
        _, kv_heads, _, page_size, dim = pages.shape
        group = q.shape[1] // (kv_heads * dim)
        block_dim = max(16, triton.next_power_of_2(dim))
        shares = triton.cdiv(_SHARES_EACH * self._processors, kv_heads)
        cut = (tiling.queries // group, window, shares, _LEAST_KEYS_EACH * tiling.queries)
        if cut not in self._work:
            self._work[cut] = share_out(rows, *cut)
        work = self._work[cut]

        out = torch.empty_like(q)
        parts = q.new_empty(shares, kv_heads, tiling.queries, dim, dtype=torch.float32)
        weights = q.new_empty(shares, kv_heads, tiling.queries, dtype=torch.float32)  # log2 of each part's mass
        _attend[(len(work.items) * kv_heads,)](
            *(q, out, parts, weights, pages, table, work.items, rows.seats, rows.prefixes, rows.masks),
            *(dim**-0.5 * math.log2(math.e), window, table.stride(0), pages.stride(0), pages.stride(1)),
            *(kv_heads, group, page_size, dim, block_dim, tiling.queries, tiling.keys),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        lanes = tiling.queries // _JOIN_PROGRAMS
        _join[(_JOIN_PROGRAMS, kv_heads, len(work.joins))](
            *(parts, weights, out, work.joins),
            *(kv_heads, group, dim, block_dim, tiling.queries, lanes, max(_JOINED_AT_ONCE // lanes, 1)),
            num_warps=8,  # with four, Triton 3.6 spills
        )
        return out


@triton.jit(do_not_specialize_on_alignment=["seats", "prefixes", "masks"])
def _attend(
    queries, out, parts, weights, pages, table, items, seats, prefixes, masks, scale, WINDOW: tl.constexpr,
    TABLE_STRIDE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0) % KV_HEADS
    first, end, split, splits = _read(items + tl.program_id(0) // KV_HEADS * 4)
    if splits == 0:
        return
    lane, d = tl.arange(0, QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    row = tl.minimum(first + lane // GROUP, end - 1)  # spare lanes repeat the last row, and store nothing
    query = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + lane % GROUP
    q = tl.load(queries + query[:, None] * DIM + d, d < DIM, 0.0)

    # A row sees the slots below `prefix` and those of its mask, from `floor` up.
    prefix, mask = tl.load(prefixes + row).to(tl.int32), tl.load(masks + row)
    floor, lowest, plain = tl.zeros_like(prefix), 0, 0  # below `plain`, every row sees every slot
    if WINDOW:
        seen = count_bits(mask)
        floor = tl.maximum(prefix + tl.where(seen < WINDOW, seen - WINDOW, nth_highest_bit(mask, WINDOW)), 0)
        lowest = tl.min(floor, 0) // KEYS * KEYS
    else:
        plain = tl.min(prefix, 0) // KEYS * KEYS
    reach = tl.max(prefix + bit_length(mask), 0)
    share = tl.cdiv(tl.cdiv(reach - lowest, KEYS), splits) * KEYS
    begin = lowest + split * share
    stop = tl.minimum(begin + share, reach)
    plain = tl.maximum(begin, tl.minimum(plain, stop))

    own_table, own_heads = table + tl.load(seats + first) * TABLE_STRIDE, pages + kv_head * HEAD_STRIDE
    total, peak = tl.zeros([QUERIES], tl.float32), tl.full([QUERIES], -1e30, tl.float32)
    mixed = tl.zeros([QUERIES, BLOCK_DIM], tl.float32)
    mixed, total, peak = _sweep(
        mixed, total, peak, q, own_table, own_heads, begin, plain, floor, prefix, mask, scale,
        PAGE_STRIDE, PAGE, DIM, BLOCK_DIM, KEYS, False,
    )  # fmt: skip
    mixed, total, peak = _sweep(
        mixed, total, peak, q, own_table, own_heads, plain, stop, floor, prefix, mask, scale,
        PAGE_STRIDE, PAGE, DIM, BLOCK_DIM, KEYS, True,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # a split may hold no key that a row sees
    mixed, live = mixed / total[:, None], first + lane // GROUP < end
    if splits == 1:
        tl.store(out + query[:, None] * DIM + d, mixed, live[:, None] & (d < DIM))
    else:
        part = tl.program_id(0) * QUERIES + lane
        tl.store(parts + part[:, None] * DIM + d, mixed, live[:, None] & (d < DIM))
        tl.store(weights + part, peak + tl.log2(total), live)


@triton.jit
def _sweep(
    mixed, total, peak, q, table, heads, begin, stop, floor, prefix, mask, scale,
    PAGE_STRIDE: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, KEYS: tl.constexpr,
    MASKED: tl.constexpr,
):  # fmt: skip
    """Folds the keys from `begin` to `stop` into a running softmax, in base 2."""
    d = tl.arange(0, BLOCK_DIM)[None, :]
    for start in range(begin, stop, KEYS):
        slot = start + tl.arange(0, KEYS)
        if MASKED:
            page, live = tl.load(table + slot // PAGE, slot < stop, 0), (slot < stop)[:, None] & (d < DIM)
        else:
            page, live = tl.load(table + slot // PAGE), d < DIM
        entry = heads + (page.to(tl.int64) * PAGE_STRIDE + slot % PAGE * DIM)[:, None] + d
        scores = _product(q, tl.trans(tl.load(entry, live, 0.0)), None) * scale
        if MASKED:
            bit = slot[None, :] - prefix[:, None]
            word = tl.where(bit < 32, mask.to(tl.int32)[:, None], (mask >> 32).to(tl.int32)[:, None])
            seen = ((bit < 0) | (bit < 64) & (word >> (bit & 31) & 1 != 0)) & (slot[None, :] >= floor[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        chances, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        values = tl.load(entry + PAGE * DIM, live, 0.0)
        mixed = _product(chances.to(values.dtype), values, mixed * decay[:, None])
        total, peak = total * decay + tl.sum(chances, 1), higher
    return mixed, total, peak


@triton.jit
def _product(a, b, onto):
    if _INTERPRETED or a.dtype == tl.float32:  # the interpreter's bf16 product is wrong
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), onto, input_precision="ieee")
    else:
        result = tl.dot(a, b, onto)
    return result


@triton.jit
def _join(
    parts, weights, out, joins, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, QUERIES: tl.constexpr, LANES: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Averages the parts of some of a tile's queries, by their masses."""
    kv_head = tl.program_id(1)
    first, end, first_item, splits = _read(joins + tl.program_id(2) * 4)
    if tl.program_id(0) * LANES >= (end - first) * GROUP:
        return
    # Blocks are [SPLITS, LANES, BLOCK_DIM]. With splits outermost, a thread holds most of the terms of its sums.
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)[None, :, None]
    row = first + lane // GROUP
    d = tl.arange(0, BLOCK_DIM)[None, None, :]

    mixed = tl.zeros([1, LANES, BLOCK_DIM], tl.float32)
    total = tl.zeros([1, LANES, 1], tl.float32)
    peak = tl.full([1, LANES, 1], -1e30, tl.float32)
    for start in range(0, splits, SPLITS):
        split = start + tl.arange(0, SPLITS)[:, None, None]
        part = ((first_item + split) * KV_HEADS + kv_head) * QUERIES + lane
        written = (split < splits) & (row < end)
        weight = tl.load(weights + part, written, -float("inf"))
        values = tl.load(parts + part * DIM + d, written & (d < DIM), 0.0)
        higher = tl.maximum(peak, tl.max(weight, 0, keep_dims=True))
        mass = tl.exp2(weight - higher)
        decay = tl.exp2(peak - higher)
        mixed = mixed * decay + tl.sum(values * mass, 0, keep_dims=True)
        total = total * decay + tl.sum(mass, 0, keep_dims=True)
        peak = higher

    query = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + lane % GROUP
    tl.store(out + query * DIM + d, mixed / tl.maximum(total, 1e-30), (row < end) & (d < DIM))


@triton.jit
def _read(entry):
    """An entry of the work list."""
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
