"""Paged attention with grouped heads and the tree mask.

A program takes one *tile* (neighbouring rows of one request, with all the query heads of one KV head) through one
*split* of its keys, so a tree's keys are read once for all of its nodes. Prompts have many large tiles and one split.
Decoding has few small tiles, so their keys are split until the GPU is full, and a second kernel joins the parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.kernels.interface import KvCache, Rows
from pdspec.kernels.triton.bits import bit_length, count_bits, nth_highest_bit
from pdspec.kernels.triton.tiles import AttentionShape, TileTable, Tiling

_MOST_SPLITS = 32
_PROGRAMS_EACH = 2  # that a multiprocessor should have, to hide the latency of memory
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Attention:
    def __init__(self, device: torch.device, tiles: TileTable) -> None:
        self._table = tiles
        self._processors = 6  # under the interpreter: enough that keys are split
        if device.type == "cuda":
            self._processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._compiled: set[tuple[object, ...]] = set()
        self._tiles: tuple[Rows, int, Tensor] | None = None  # those of the last call, which later layers share

    def __call__(self, q: Tensor, rows: Rows, kv: KvCache, layer: int, window: int, forced: Tiling | None) -> Tensor:
        pages = kv.layer(layer)
        group = q.shape[1] // (pages.shape[1] * pages.shape[4])
        tilings = (
            [forced] if forced else self._table.tilings(AttentionShape(group, pages.shape[4], pages.shape[3], q.dtype))
        )
        if layer == 0:
            self._tiles = None
        if (
            (network := (q.dtype, group, window, pages.shape, pages.stride())) not in self._compiled
            and not _INTERPRETED
            and not forced
        ):
            self._compiled.add(network)
            for tiling in tilings:  # compiles each now, at start-up, rather than when a batch first needs it
                self._run(q, rows, pages, kv.page_table, window, tiling, splits=2)

        runs = min(rows.runs or len(q), len(q))
        tiling = next((each for each in tilings if each.queries * runs >= len(q) * group), tilings[-1])
        programs = max(runs, len(q) * group // tiling.queries) * pages.shape[1]
        splits = min(max(_PROGRAMS_EACH * self._processors // programs, 1), _MOST_SPLITS)
        return self._run(q, rows, pages, kv.page_table, window, tiling, splits)

    def _run(
        self, q: Tensor, rows: Rows, pages: Tensor, table: Tensor, window: int, tiling: Tiling, splits: int
    ) -> Tensor:
        _, kv_heads, _, page_size, dim = pages.shape
        heads, block_dim = q.shape[1] // dim, max(16, triton.next_power_of_2(dim))
        group = heads // kv_heads
        if not self._tiles or self._tiles[0] is not rows or self._tiles[1] != tiling.queries // group:
            self._tiles = rows, tiling.queries // group, _tile_starts(rows, tiling.queries // group)
        starts, out = self._tiles[2], torch.empty_like(q)
        count = len(q) * heads * splits if splits > 1 else 1
        parts, weights = (q.new_empty(count, width, dtype=torch.float32) for width in (dim, 1))
        _attend[(len(starts) - 1, kv_heads, splits)](
            *(q, out, parts, weights, pages, table, starts, rows.seats, rows.prefixes, rows.masks),
            *(dim**-0.5 * math.log2(math.e), window, table.stride(0), pages.stride(0), pages.stride(1)),
            *(heads, group, page_size, dim, block_dim, tiling.queries, tiling.keys),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            _join[(len(q) * heads,)](parts, weights, out, splits, dim, block_dim, _MOST_SPLITS)
        return out


def _tile_starts(rows: Rows, size: int) -> Tensor:
    """The first row of each tile, and then, up to a length that only the shape decides, the number of rows."""
    count, seats = len(rows.seats), rows.seats
    row = torch.arange(count, device=seats.device)
    run_start = (row * (seats != seats.roll(1))).cummax(0).values
    begun = ((row - run_start) % size == 0).cumsum(0)
    most = min(count, (count + (rows.runs or count) * (size - 1)) // size)
    return torch.searchsorted(begun, torch.arange(1, most + 2, device=seats.device), out_int32=True)


@triton.jit(do_not_specialize_on_alignment=["seats", "prefixes", "masks"])
def _attend(
    queries, out, parts, weights, pages, table, starts, seats, prefixes, masks, scale, WINDOW: tl.constexpr,
    TABLE_STRIDE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last rows have the most keys, so they start first
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first, end = tl.load(starts + tile), tl.load(starts + tile + 1)
    if first == end:
        return
    lane, d = tl.arange(0, QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    row = tl.minimum(first + lane // GROUP, end - 1)  # spare lanes repeat the last row, and store nothing
    query = row.to(tl.int64) * HEADS + kv_head * GROUP + lane % GROUP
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
        part = query * splits + split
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


@triton.jit(do_not_specialize=["splits"])
def _join(parts, weights, out, splits, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, MOST: tl.constexpr):
    query, split, d = tl.program_id(0).to(tl.int64), tl.arange(0, MOST), tl.arange(0, BLOCK_DIM)
    part = query * splits + split
    weight = tl.load(weights + part, split < splits, -float("inf"))
    weight = tl.exp2(weight - tl.max(weight, 0))
    mixed = tl.load(parts + part[:, None] * DIM + d[None, :], (split < splits)[:, None] & (d < DIM)[None, :], 0.0)
    tl.store(out + query * DIM + d, tl.sum(mixed * weight[:, None], 0) / tl.sum(weight, 0), d < DIM)
