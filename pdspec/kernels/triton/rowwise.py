"""Operations that take each row alone: residual and norm, the gated activation, RoPE and the KV write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.kernels.interface import Rotary, Rows

_GATE_BLOCK = 1024
_ROPE_HEADS = 8  # in one program


def rms_norm(x: Tensor, weight: Tensor, eps: float, add: Tensor | None) -> Tensor:
    out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    _rms_norm[(len(x),)](x, add, weight, out, eps, x.shape[1], block, num_warps=min(max(block // 512, 1), 16))
    return out


@triton.jit
def _rms_norm(stream, update, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, live = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(stream + at, live, 0.0).to(tl.float32)
    if update is not None:
        rounded = (x + tl.load(update + at, live, 0.0).to(tl.float32)).to(stream.dtype.element_ty)
        tl.store(stream + at, rounded, live)
        x = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps)
    tl.store(out + at, x * scale * tl.load(weight + column, live), live)


def gate(both: Tensor) -> Tensor:
    """silu(the first half of each row) * the second half."""
    out = both.new_empty(len(both), both.shape[1] // 2)
    _gate[(len(out), triton.cdiv(out.shape[1], _GATE_BLOCK))](both, out, out.shape[1], _GATE_BLOCK)
    return out


@triton.jit
def _gate(both, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    start, column = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    x = tl.load(both + 2 * start + column, live, 0.0).to(tl.float32)
    up = tl.load(both + 2 * start + WIDTH + column, live, 0.0).to(tl.float32)
    tl.store(out + start + column, x * tl.sigmoid(x) * up, live)


def rope_and_store(qkv: Tensor, rows: Rows, rotary: Rotary, pages: Tensor) -> Tensor:
    _, kv_heads, _, page_size, dim = pages.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    q = qkv.new_empty(len(qkv), heads * dim)
    _rope_and_store[(len(qkv), triton.cdiv(heads + 2 * kv_heads, _ROPE_HEADS))](
        *(qkv, q, pages, rows.positions, rows.slots, rotary.table, rotary.q_norm, rotary.k_norm),
        *(rotary.eps, torch.finfo(pages.dtype).max, pages.stride(0), pages.stride(1)),
        *(heads, kv_heads, page_size, dim, _ROPE_HEADS, triton.next_power_of_2(dim // 2)),
    )
    return q


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rope_and_store(
    qkv, q, pages, positions, slots, table, q_norm, k_norm, eps, limit,
    PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = DIM // 2
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]  # queries, then keys, then values
    d = tl.arange(0, BLOCK_HALF)[None, :]
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    live = (head < HEADS + 2 * KV_HEADS) & (d < HALF)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + d
    a, b = tl.load(source, live, 0.0).to(tl.float32), tl.load(source + HALF, live, 0.0).to(tl.float32)

    x, y = a, b
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + eps)
        x = a * scale * tl.where(is_query, tl.load(q_norm + d, d < HALF), tl.load(k_norm + d, d < HALF))
        y = b * scale * tl.where(is_query, tl.load(q_norm + HALF + d, d < HALF), tl.load(k_norm + HALF + d, d < HALF))
    angles = table + tl.load(positions + row) * DIM + d
    cos, sin = tl.load(angles, d < HALF), tl.load(angles + HALF, d < HALF)
    a, b = tl.where(is_value, a, x * cos - y * sin), tl.where(is_value, b, y * cos + x * sin)

    query = q + (row * HEADS + head) * DIM + d
    tl.store(query, a, live & is_query)
    tl.store(query + HALF, b, live & is_query)
    slot = tl.load(slots + row)
    within = tl.where(is_value, (head - HEADS - KV_HEADS) * HEAD_STRIDE + PAGE * DIM, (head - HEADS) * HEAD_STRIDE)
    entry = pages + slot // PAGE * PAGE_STRIDE + slot % PAGE * DIM + within + d
    tl.store(entry, tl.clamp(a, -limit, limit), live & ~is_query)
    tl.store(entry + HALF, tl.clamp(b, -limit, limit), live & ~is_query)
