"""Paged attention with grouped heads and the tree mask.

A program takes one *tile* (neighbouring tokens of one request, with all the query heads of one KV head) through one
*split* of its keys, so a tree's keys are read once for all of its nodes. A work list says which tiles are split, and a
second kernel joins their parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache
from pdspec.kernels.triton.bits import bit_length, count_bits, nth_highest_bit
from pdspec.kernels.triton.dots import dot
from pdspec.kernels.triton.fp8 import INTERPRETED, as_bytes, load_widened
from pdspec.kernels.triton.tiles import AttentionShape, TileTable, Tiling, for_fp8_pages
from pdspec.kernels.triton.worklist import WorkList, share_out

_SHARES_EACH = 4  # for a multiprocessor. It runs two programs at once, and an item is less than two shares
_LEAST_KEYS_EACH = 4  # in a split, for each query of its tile. With fewer, its part costs more than its keys
_JOIN_PROGRAMS = 4  # for a tile
_JOINED_AT_ONCE = 64 * 128  # queries x splits x head_dim, which counts as at least 128. More would spill


class Attention:
    def __init__(self, processors: int, tiles: TileTable) -> None:
        self._tiles = tiles
        self._processors = processors
        self._compiled: set[tuple[object, ...]] = set()
        self._prefixes: Tensor | None = None  # of the forward pass under way
        self._layers_seen: set[tuple[int, int]] = set()  # in that pass: a page table's address, and a layer
        self._work_lists: dict[tuple[int, ...], WorkList] = {}  # which its layers share

    def __call__(
        self, q: Tensor, batch: ForwardBatch, kv: KvCache, layer: int, window: int, scale: float, tiling: Tiling | None
    ) -> Tensor:
        self._enter_layer(batch, kv, layer)
        pages = as_bytes(kv.layer(layer))
        if tiling:
            return self._run(q, batch, pages, kv.page_table, window, scale, tiling)

        _, kv_heads, _, page_size, dim = pages.shape
        group = q.shape[1] // (kv_heads * dim)
        tilings = self._tiles.tilings(AttentionShape(group, dim, page_size, q.dtype))
        if pages.dtype == torch.uint8:
            tilings = for_fp8_pages(tilings)
        network = (q.dtype, pages.dtype, group, window, pages.shape, pages.stride())
        if network not in self._compiled and not INTERPRETED:
            self._compiled.add(network)
            for each in tilings:  # compiles each now, at start-up, rather than when a batch first needs it
                self._run(q, batch, pages, kv.page_table, window, scale, each)

        runs = min(batch.runs or len(q), len(q))
        large_enough = (each for each in tilings if each.queries * runs >= len(q) * group)  # for an average request
        tiling = next(large_enough, tilings[-1])
        return self._run(q, batch, pages, kv.page_table, window, scale, tiling)

    def _enter_layer(self, batch: ForwardBatch, kv: KvCache, layer: int) -> None:
        """Forgets the work lists if a new pass has begun: one with another batch, or one that repeats a layer.

        Layers with their own page tables get their own copies of the batch, which differ only in their slots.
        """
        key = (kv.page_table.data_ptr(), layer)
        if batch.prefixes is not self._prefixes or key in self._layers_seen:
            self._prefixes = batch.prefixes
            self._layers_seen.clear()
            self._work_lists.clear()
        self._layers_seen.add(key)

    def _run(
        self, q: Tensor, batch: ForwardBatch, pages: Tensor, table: Tensor, window: int, scale: float, tiling: Tiling
    ) -> Tensor:
        _, kv_heads, _, page_size, dim = pages.shape
        group = q.shape[1] // (kv_heads * dim)
        block_dim = max(16, triton.next_power_of_2(dim))
        shares = triton.cdiv(_SHARES_EACH * self._processors, kv_heads)
        cut = (tiling.queries // group, window, shares, _LEAST_KEYS_EACH * tiling.queries)
        if cut not in self._work_lists:
            self._work_lists[cut] = share_out(batch, *cut)
        work_list = self._work_lists[cut]

        out = torch.empty_like(q)
        parts = q.new_empty(shares, kv_heads, tiling.queries, dim, dtype=torch.float32)
        weights = q.new_empty(shares, kv_heads, tiling.queries, dtype=torch.float32)  # log2 of each part's mass
        _attend[(len(work_list.items) * kv_heads,)](
            *(q, out, parts, weights, pages, table, work_list.items),
            *(batch.req_indices.contiguous(), batch.prefixes.contiguous(), batch.masks.contiguous()),
            *(scale * math.log2(math.e), window, table.stride(0), pages.stride(0), pages.stride(1)),
            *(kv_heads, group, page_size, dim, block_dim, tiling.queries, tiling.keys),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        lanes = tiling.queries // _JOIN_PROGRAMS
        splits_at_once = max(_JOINED_AT_ONCE // (lanes * max(block_dim, 128)), 1)
        _join[(_JOIN_PROGRAMS, kv_heads, len(work_list.joins))](
            *(parts, weights, out, work_list.joins),
            *(kv_heads, group, dim, block_dim, tiling.queries, lanes, splits_at_once),
            num_warps=8,  # with four, Triton 3.6 spills
        )
        return out


@triton.jit(do_not_specialize_on_alignment=["req_indices", "prefixes", "masks"])
def _attend(
    queries, out, parts, weights, pages, table, items, req_indices, prefixes, masks, scale, WINDOW: tl.constexpr,
    TABLE_STRIDE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    kv_head = tl.program_id(0) % KV_HEADS
    first, end, split, splits = _read(items + tl.program_id(0) // KV_HEADS * 4)
    if splits == 0:
        return
    lane = tl.arange(0, QUERIES)
    d = tl.arange(0, BLOCK_DIM)[None, :]
    token = tl.minimum(first + lane // GROUP, end - 1)  # spare lanes repeat the last token, and store nothing
    query = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + lane % GROUP
    q = tl.load(queries + query[:, None] * DIM + d, d < DIM, 0.0)

    # A token sees the slots below `prefix` and those of its mask, from `floor` up.
    prefix = tl.load(prefixes + token).to(tl.int32)
    mask = tl.load(masks + token)
    floor = tl.zeros_like(prefix)
    lowest = 0
    plain = 0  # below `plain`, every token sees every slot
    oldest = None  # with a window, the first slot that any token sees
    if WINDOW:
        seen = count_bits(mask)
        past_prefix = tl.where(seen < WINDOW, seen - WINDOW, nth_highest_bit(mask, WINDOW))
        floor = tl.maximum(prefix + past_prefix, 0)
        oldest = tl.min(floor, 0)
        lowest = oldest // KEYS * KEYS
    else:
        plain = tl.min(prefix, 0) // KEYS * KEYS
    reach = tl.max(prefix + bit_length(mask), 0)
    share = tl.cdiv(tl.cdiv(reach - lowest, KEYS), splits) * KEYS
    begin = lowest + split * share
    stop = tl.minimum(begin + share, reach)
    plain = tl.maximum(begin, tl.minimum(plain, stop))

    own_table = table + tl.load(req_indices + first) * TABLE_STRIDE
    own_heads = pages + kv_head * HEAD_STRIDE
    total = tl.zeros([QUERIES], tl.float32)
    peak = tl.full([QUERIES], -1e30, tl.float32)
    mixed = tl.zeros([QUERIES, BLOCK_DIM], tl.float32)
    mixed, total, peak = _sweep(
        mixed, total, peak, q, own_table, own_heads, begin, plain, oldest, floor, prefix, mask, scale,
        PAGE_STRIDE, PAGE, DIM, BLOCK_DIM, KEYS, False,
    )  # fmt: skip
    mixed, total, peak = _sweep(
        mixed, total, peak, q, own_table, own_heads, plain, stop, oldest, floor, prefix, mask, scale,
        PAGE_STRIDE, PAGE, DIM, BLOCK_DIM, KEYS, True,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # a split may hold no key that a token sees
    mixed = mixed / total[:, None]
    live = first + lane // GROUP < end
    if splits == 1:
        tl.store(out + query[:, None] * DIM + d, mixed, live[:, None] & (d < DIM))
    else:
        part = tl.program_id(0) * QUERIES + lane
        tl.store(parts + part[:, None] * DIM + d, mixed, live[:, None] & (d < DIM))
        tl.store(weights + part, peak + tl.log2(total), live)


@triton.jit
def _sweep(
    mixed, total, peak, q, table, heads, begin, stop, oldest, floor, prefix, mask, scale,
    PAGE_STRIDE: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, KEYS: tl.constexpr,
    MASKED: tl.constexpr,
):  # fmt: skip
    """Folds the keys from `begin` to `stop` into a running softmax, in base 2.

    `mixed` and `q` are [QUERIES, BLOCK_DIM]. `total`, `peak`, `floor`, `prefix` and `mask` are [QUERIES].
    """
    d = tl.arange(0, BLOCK_DIM)[None, :]
    for start in range(begin, stop, KEYS):
        slot = start + tl.arange(0, KEYS)
        if MASKED:
            # Other slots may lie in the padding page, and a weight of zero would not hide a NaN there.
            needed = slot < stop
            if oldest is not None:
                needed &= slot >= oldest
            page = tl.load(table + slot // PAGE, needed, 0)
            live = needed[:, None] & (d < DIM)
        else:
            page = tl.load(table + slot // PAGE)
            live = d < DIM
        entry = heads + (page.to(tl.int64) * PAGE_STRIDE + slot % PAGE * DIM)[:, None] + d
        scores = dot(q, tl.trans(load_widened(entry, live, q.dtype)), None) * scale
        if MASKED:
            bit = slot[None, :] - prefix[:, None]
            word = tl.where(bit < 32, mask.to(tl.int32)[:, None], (mask >> 32).to(tl.int32)[:, None])
            in_mask = (bit < 64) & (word >> (bit & 31) & 1 != 0)
            seen = ((bit < 0) | in_mask) & (slot[None, :] >= floor[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        probs = tl.exp2(scores - higher[:, None])
        decay = tl.exp2(peak - higher)
        values = load_widened(entry + PAGE * DIM, live, q.dtype)
        mixed = dot(probs.to(values.dtype), values, mixed * decay[:, None])
        total = total * decay + tl.sum(probs, 1)
        peak = higher
    return mixed, total, peak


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
    token = first + lane // GROUP
    d = tl.arange(0, BLOCK_DIM)[None, None, :]

    mixed = tl.zeros([1, LANES, BLOCK_DIM], tl.float32)
    total = tl.zeros([1, LANES, 1], tl.float32)
    peak = tl.full([1, LANES, 1], -1e30, tl.float32)
    for start in range(0, splits, SPLITS):
        split = start + tl.arange(0, SPLITS)[:, None, None]
        part = ((first_item + split) * KV_HEADS + kv_head) * QUERIES + lane
        written = (split < splits) & (token < end)
        weight = tl.load(weights + part, written, -float("inf"))
        values = tl.load(parts + part * DIM + d, written & (d < DIM), 0.0)
        higher = tl.maximum(peak, tl.max(weight, 0, keep_dims=True))
        mass = tl.exp2(weight - higher)
        decay = tl.exp2(peak - higher)
        mixed = mixed * decay + tl.sum(values * mass, 0, keep_dims=True)
        total = total * decay + tl.sum(mass, 0, keep_dims=True)
        peak = higher

    query = (token.to(tl.int64) * KV_HEADS + kv_head) * GROUP + lane % GROUP
    tl.store(out + query * DIM + d, mixed / tl.maximum(total, 1e-30), (token < end) & (d < DIM))


@triton.jit
def _read(entry):
    """An entry of the work list."""
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
