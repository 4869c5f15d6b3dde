"""Paged attention with grouped heads and the tree mask.

A program takes one *tile* (neighbouring tokens of one request, with all the query heads of one KV head) through one
*split* of its keys, so a tree's keys are read once for all of its nodes. A work list says which tiles are split, and a
second kernel joins their parts.

Latent attention is the case of one KV head whose values are the start of its keys. Its query heads may be too many for
a tile, and are then dealt to neighbouring programs in *groups*.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache
from pdspec.kernels.triton.bits import bit_length, count_bits, nth_highest_bit
from pdspec.kernels.triton.dots import dot
from pdspec.kernels.triton.fp8 import INTERPRETED, as_bytes, load_widened
from pdspec.kernels.triton.tiles import AttentionShape, TileTable, Tiling, for_fp8_pages, latent_tilings
from pdspec.kernels.triton.worklist import WorkList, share_out

_SHARES_EACH = 4  # for a multiprocessor. It runs two programs at once, and an item is less than two shares
_LEAST_KEYS_EACH = 4  # in a split, for each query of its tile. With fewer, its part costs more than its keys
_JOIN_PROGRAMS = 4  # for a tile's queries
_JOINED_COLUMNS = 128  # in one program
_JOINED_AT_ONCE = 64  # queries x splits. More would spill
_LOG2_E = tl.constexpr(math.log2(math.e))


class _Problem(NamedTuple):
    """One call's arguments."""

    q: Tensor  # [tokens, heads, head_dim], contiguous
    batch: ForwardBatch
    pages: Tensor  # one layer's, with FP8 as bytes
    table: Tensor
    scale: float
    window: int = 0
    sinks: Tensor | None = None
    rope_dim: int = 0  # in latent attention, how much of a key's end is no part of its value

    @property
    def heads_each(self) -> int:
        """The query heads of one KV head."""
        return self.q.shape[1] // self.pages.shape[1]


class Attention:
    def __init__(self, processors: int, tiles: TileTable) -> None:
        self._tiles = tiles
        self._processors = processors
        self._compiled: set[tuple[object, ...]] = set()
        self._prefixes: Tensor | None = None  # of the forward pass under way
        self._layers_seen: set[tuple[int, int]] = set()  # in that pass: a page table's address, and a layer
        self._work_lists: dict[tuple[int, ...], WorkList] = {}  # which its layers share

    def __call__(
        self,
        q: Tensor,
        batch: ForwardBatch,
        kv: KvCache,
        layer: int,
        window: int,
        scale: float,
        sinks: Tensor | None,
        tiling: Tiling | None,
    ) -> Tensor:
        self._enter_layer(batch, kv, layer)
        pages = as_bytes(kv.layer(layer))
        _, _, _, page_size, dim = pages.shape
        by_head = q.unflatten(1, (-1, dim))
        if sinks is not None:
            sinks = sinks.expand(by_head.shape[1]).contiguous()
        problem = _Problem(by_head, batch, pages, kv.page_table, scale, window, sinks)
        if not tiling:
            tilings = self._tiles.tilings(AttentionShape(problem.heads_each, dim, page_size, q.dtype))
            if pages.dtype == torch.uint8:
                tilings = for_fp8_pages(tilings)
            tiling = self._choose(problem, tilings)
        return self._run(problem, tiling).flatten(1)

    def latent(self, q: Tensor, batch: ForwardBatch, kv: KvCache, layer: int, scale: float, rope_dim: int) -> Tensor:
        """From absorbed queries, [tokens, heads, latent_dim + rope_dim], to [tokens, heads, latent_dim]."""
        self._enter_layer(batch, kv, layer)
        pages = as_bytes(kv.layer(layer))
        problem = _Problem(q, batch, pages, kv.page_table, scale, rope_dim=rope_dim)
        return self._run(problem, self._choose(problem, latent_tilings(q.dtype, pages.dtype == torch.uint8)))

    def _choose(self, problem: _Problem, tilings: list[Tiling]) -> Tiling:
        """The smallest that holds an average request's queries, or else the largest."""
        q = problem.q
        pages = problem.pages
        options = (problem.window, problem.sinks is None, problem.rope_dim)
        network = (q.dtype, q.shape[1], pages.dtype, pages.shape, pages.stride(), *options)
        if network not in self._compiled and not INTERPRETED:
            self._compiled.add(network)
            for each in tilings:  # compiles each now, at start-up, rather than when a batch first needs it
                self._run(problem, each)

        runs = min(problem.batch.runs or len(q), len(q))
        large_enough = (each for each in tilings if each.queries * runs >= len(q) * problem.heads_each)
        return next(large_enough, tilings[-1])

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

    def _run(self, problem: _Problem, tiling: Tiling) -> Tensor:
        """[tokens, heads, a value's size]"""
        q, batch, pages, table, scale, window, sinks, rope_dim = problem
        num_tokens, heads, _ = q.shape
        _, groups, planes, page_size, key_dim = pages.shape
        head_stride = pages.stride(1)
        if rope_dim:
            groups = triton.cdiv(heads, tiling.queries)
            head_stride = 0
        group = triton.cdiv(heads, groups)
        dim = key_dim - rope_dim

        shares = triton.cdiv(_SHARES_EACH * self._processors, groups)
        least_keys = _LEAST_KEYS_EACH * tiling.queries * 2 // planes  # one plane is half the bytes
        cut = (tiling.queries // group, window, shares, least_keys)
        if cut not in self._work_lists:
            self._work_lists[cut] = share_out(batch, *cut)
        work_list = self._work_lists[cut]

        out = q.new_empty(num_tokens, heads, dim)
        parts = q.new_empty(shares, groups, tiling.queries, dim, dtype=torch.float32)
        weights = q.new_empty(shares, groups, tiling.queries, dtype=torch.float32)  # log2 of each part's mass
        _attend[(len(work_list.items) * groups,)](
            *(q, out, parts, weights, pages, table, work_list.items, sinks),
            *(batch.req_indices.contiguous(), batch.prefixes.contiguous(), batch.masks.contiguous()),
            *(scale * _LOG2_E.value, window, table.stride(0), pages.stride(0), head_stride),
            *(heads, groups, group, page_size, dim, _block(dim), rope_dim, _block(rope_dim)),
            *(tiling.queries, tiling.keys),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        lanes = tiling.queries // _JOIN_PROGRAMS
        columns = min(_block(dim), _JOINED_COLUMNS)
        _join[(_JOIN_PROGRAMS * triton.cdiv(dim, columns), groups, len(work_list.joins))](
            *(parts, weights, out, work_list.joins),
            *(heads, groups, group, dim, columns, tiling.queries, lanes, max(_JOINED_AT_ONCE // lanes, 1)),
            num_warps=min(lanes, 8),
        )
        return out


def _block(size: int) -> int:
    """The least side of a block product that holds `size` values."""
    return max(16, int(triton.next_power_of_2(size)))


@triton.jit(do_not_specialize_on_alignment=["sinks", "req_indices", "prefixes", "masks"])
def _attend(
    queries, out, parts, weights, pages, table, items, sinks, req_indices, prefixes, masks, scale,
    WINDOW: tl.constexpr, TABLE_STRIDE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, ROPE: tl.constexpr, BLOCK_ROPE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Queries and keys have DIM + ROPE values, and values have DIM. Only latent attention has a ROPE."""
    group = tl.program_id(0) % GROUPS
    first, end, split, splits = _read(items + tl.program_id(0) // GROUPS * 4)
    if splits == 0:
        return
    lane = tl.arange(0, QUERIES)
    d = tl.arange(0, BLOCK_DIM)[None, :]
    token, head, live = _place(first, end, group, lane, HEADS, GROUPS, GROUP)
    query = token.to(tl.int64) * HEADS + head
    own_queries = queries + query[:, None] * (DIM + ROPE)
    q = tl.load(own_queries + d, d < DIM, 0.0)
    q_rope = None
    if ROPE:
        r = tl.arange(0, BLOCK_ROPE)[None, :]
        q_rope = tl.load(own_queries + DIM + r, r < ROPE, 0.0)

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
    own_heads = pages + group * HEAD_STRIDE
    total = tl.zeros([QUERIES], tl.float32)
    peak = tl.full([QUERIES], -1e30, tl.float32)
    if sinks is not None:  # a sink is the first key of the first split
        sink = tl.load(sinks + head, split == 0, -float("inf")) * _LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    mixed = tl.zeros([QUERIES, BLOCK_DIM], tl.float32)
    mixed, total, peak = _sweep(
        mixed, total, peak, q, q_rope, own_table, own_heads, begin, plain, oldest, floor, prefix, mask, scale,
        PAGE_STRIDE, PAGE, DIM, BLOCK_DIM, ROPE, BLOCK_ROPE, KEYS, False,
    )  # fmt: skip
    mixed, total, peak = _sweep(
        mixed, total, peak, q, q_rope, own_table, own_heads, plain, stop, oldest, floor, prefix, mask, scale,
        PAGE_STRIDE, PAGE, DIM, BLOCK_DIM, ROPE, BLOCK_ROPE, KEYS, True,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # a split may hold no key that a token sees
    mixed = mixed / total[:, None]
    if splits == 1:
        tl.store(out + query[:, None] * DIM + d, mixed, live[:, None] & (d < DIM))
    else:
        part = tl.program_id(0) * QUERIES + lane
        tl.store(parts + part[:, None] * DIM + d, mixed, live[:, None] & (d < DIM))
        tl.store(weights + part, peak + tl.log2(total), live)


@triton.jit
def _sweep(
    mixed, total, peak, q, q_rope, table, heads, begin, stop, oldest, floor, prefix, mask, scale,
    PAGE_STRIDE: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    ROPE: tl.constexpr, BLOCK_ROPE: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Folds the keys from `begin` to `stop` into a running softmax, in base 2.

    `mixed` and `q` are [QUERIES, BLOCK_DIM], and `q_rope` is [QUERIES, BLOCK_ROPE].
    `total`, `peak`, `floor`, `prefix` and `mask` are [QUERIES].
    """
    d = tl.arange(0, BLOCK_DIM)[None, :]
    r = tl.arange(0, BLOCK_ROPE)[None, :]
    for start in range(begin, stop, KEYS):
        slot = start + tl.arange(0, KEYS)
        if MASKED:
            # Other slots may lie in the padding page, and a weight of zero would not hide a NaN there.
            needed = slot < stop
            if oldest is not None:
                needed &= slot >= oldest
            page = tl.load(table + slot // PAGE, needed, 0)
            live = needed[:, None] & (d < DIM)
            live_rope = needed[:, None] & (r < ROPE)
        else:
            page = tl.load(table + slot // PAGE)
            live = d < DIM
            live_rope = r < ROPE
        entry = heads + (page.to(tl.int64) * PAGE_STRIDE + slot % PAGE * (DIM + ROPE))[:, None]
        keys = load_widened(entry + d, live, q.dtype)
        scores = dot(q, tl.trans(keys), None)
        if ROPE:
            scores = dot(q_rope, tl.trans(load_widened(entry + DIM + r, live_rope, q.dtype)), scores)
        scores *= scale
        if MASKED:
            bit = slot[None, :] - prefix[:, None]
            word = tl.where(bit < 32, mask.to(tl.int32)[:, None], (mask >> 32).to(tl.int32)[:, None])
            in_mask = (bit < 64) & (word >> (bit & 31) & 1 != 0)
            seen = ((bit < 0) | in_mask) & (slot[None, :] >= floor[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        probs = tl.exp2(scores - higher[:, None])
        decay = tl.exp2(peak - higher)
        values = keys
        if not ROPE:
            values = load_widened(entry + d + PAGE * DIM, live, q.dtype)
        mixed = dot(probs.to(values.dtype), values, mixed * decay[:, None])
        total = total * decay + tl.sum(probs, 1)
        peak = higher
    return mixed, total, peak


@triton.jit
def _join(
    parts, weights, out, joins, HEADS: tl.constexpr, GROUPS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    COLUMNS: tl.constexpr, QUERIES: tl.constexpr, LANES: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Averages some columns of the parts of some of a tile's queries, by their masses."""
    group = tl.program_id(1)
    first, end, first_item, splits = _read(joins + tl.program_id(2) * 4)
    first_lane = tl.program_id(0) * LANES % QUERIES
    first_column = tl.program_id(0) * LANES // QUERIES * COLUMNS
    if first_lane >= (end - first) * GROUP:
        return
    # Blocks are [LANES, SPLITS, COLUMNS]. Warps take lanes, so a thread holds every term of its sums, and none waits.
    lane = first_lane + tl.arange(0, LANES)[:, None, None]
    token, head, live = _place(first, end, group, lane, HEADS, GROUPS, GROUP)
    d = first_column + tl.arange(0, COLUMNS)[None, None, :]

    mixed = tl.zeros([LANES, 1, COLUMNS], tl.float32)
    total = tl.zeros([LANES, 1, 1], tl.float32)
    peak = tl.full([LANES, 1, 1], -1e30, tl.float32)
    for start in range(0, splits, SPLITS):
        split = start + tl.arange(0, SPLITS)[None, :, None]
        part = ((first_item + split) * GROUPS + group) * QUERIES + lane
        written = (split < splits) & live
        weight = tl.load(weights + part, written, -float("inf"))
        values = tl.load(parts + part * DIM + d, written & (d < DIM), 0.0)
        higher = tl.maximum(peak, tl.max(weight, 1, keep_dims=True))
        mass = tl.exp2(weight - higher)
        decay = tl.exp2(peak - higher)
        mixed = mixed * decay + tl.sum(values * mass, 1, keep_dims=True)
        total = total * decay + tl.sum(mass, 1, keep_dims=True)
        peak = higher

    query = token.to(tl.int64) * HEADS + head
    tl.store(out + query * DIM + d, mixed / tl.maximum(total, 1e-30), live & (d < DIM))


@triton.jit
def _place(first, end, group, lane, HEADS: tl.constexpr, GROUPS: tl.constexpr, GROUP: tl.constexpr):
    """Each lane's token and head, and whether they are its own. A spare lane repeats the last, and stores nothing."""
    token = first + lane // GROUP
    head = group * GROUP + lane % GROUP
    live = token < end
    if GROUPS * GROUP > HEADS:
        live &= head < HEADS
        head = tl.minimum(head, HEADS - 1)
    return tl.minimum(token, end - 1), head, live


@triton.jit
def _read(entry):
    """An entry of the work list."""
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
