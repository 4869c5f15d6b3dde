"""Operations that take each token alone: residual and norm, the gated activation, RoPE and the KV write."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import Rotary, require_activations
from pdspec.kernels.matrix import CLAMP, CLAMPED_SLOPE, Gate
from pdspec.kernels.triton.fp8 import as_bytes, to_fp8

_GATE_BLOCK = 1024
_CLAMP = tl.constexpr(CLAMP)
_CLAMPED_SLOPE = tl.constexpr(CLAMPED_SLOPE)
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
_ROPE_HEADS = 8  # in one program


def rms_norm(x: Tensor, weight: Tensor, eps: float, add: Tensor | None) -> Tensor:
    require_activations(x)
    num_tokens, size = x.shape
    if weight.shape != (size,):
        raise ValueError(f"rows of {size} cannot take a norm's weight of shape {list(weight.shape)}")
    residual = x.contiguous()
    if add is not None:
        add = add.expand(num_tokens, size).contiguous()
    out = torch.empty_like(residual)
    block = triton.next_power_of_2(size)
    warps = min(max(block // 512, 1), 16)
    _rms_norm[(num_tokens,)](residual, add, weight.contiguous(), out, eps, size, block, num_warps=warps)
    if add is not None and residual is not x:
        x.copy_(residual)
    return out


@triton.jit
def _rms_norm(residual, update, weight, out, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    live = column < SIZE
    x = tl.load(residual + at, live, 0.0).to(tl.float32)
    if update is not None:
        rounded = (x + tl.load(update + at, live, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(residual + at, rounded, live)
        x = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 0) / SIZE + eps)
    tl.store(out + at, x * scale * tl.load(weight + column, live), live)


def gate(both: Tensor, activation: Gate) -> Tensor:
    """activation(the first half of each token's vector) * the second half."""
    require_activations(both)
    size = both.shape[1] // 2
    out = both.new_empty(len(both), size)
    grid = (len(out), triton.cdiv(size, _GATE_BLOCK))
    _gate[grid](both, out, size, _GATE_BLOCK, activation)
    return out


@triton.jit
def _gate(both, out, SIZE: tl.constexpr, BLOCK: tl.constexpr, GATE: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * SIZE
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = column < SIZE
    x = tl.load(both + 2 * start + column, live, 0.0).to(tl.float32)
    up = tl.load(both + 2 * start + SIZE + column, live, 0.0).to(tl.float32)
    tl.store(out + start + column, apply_gate(x, up, GATE), live)


@triton.jit
def apply_gate(x, up, GATE: tl.constexpr):
    # Each activation is x * sigmoid(u), since (1 + tanh(u / 2)) / 2 = sigmoid(u).
    u = x
    if GATE == "gelu_tanh":
        u = _GELU_SLOPE * (x + 0.044715 * x * x * x)
    if GATE == "clamped_swiglu":
        x = tl.minimum(x, _CLAMP)
        u = _CLAMPED_SLOPE * x
        up = tl.clamp(up, -_CLAMP, _CLAMP) + 1
    return x * tl.sigmoid(u) * up


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    require_activations(x)
    out = x.contiguous()
    size = x.shape[1]
    _sigmoid_gate[(len(x), triton.cdiv(size, _GATE_BLOCK))](out, gate.expand_as(x).contiguous(), size, _GATE_BLOCK)
    return out if out is x else x.copy_(out)


@triton.jit
def _sigmoid_gate(x, gate, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    live = column < SIZE
    factor = tl.sigmoid(tl.load(gate + at, live, 0.0).to(tl.float32))
    tl.store(x + at, tl.load(x + at, live, 0.0).to(tl.float32) * factor, live)


def rope_and_store(qkv: Tensor, batch: ForwardBatch, rotary: Rotary, pages: Tensor) -> Tensor:
    require_activations(qkv, batch)
    _, kv_heads, _, page_size, dim = pages.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    q = qkv.new_empty(len(qkv), heads * dim)
    norms = [None if norm is None else norm.contiguous() for norm in (rotary.q_norm, rotary.k_norm)]
    _rope_and_store[(len(qkv), triton.cdiv(heads + 2 * kv_heads, _ROPE_HEADS))](
        *(qkv.contiguous(), q, as_bytes(pages), batch.positions.contiguous(), batch.slots.contiguous()),
        *(rotary.table.contiguous(), *norms),
        *(rotary.eps, 1 / rotary.key_scale, 1 / rotary.value_scale),
        *(torch.finfo(pages.dtype).max, pages.stride(0), pages.stride(1)),
        *(heads, kv_heads, page_size, dim, rotary.table.shape[1], _ROPE_HEADS, triton.next_power_of_2(dim // 2)),
    )
    return q


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rope_and_store(
    qkv, q, pages, positions, slots, table, q_norm, k_norm, eps, key_factor, value_factor, limit,
    PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = DIM // 2
    token = tl.program_id(0).to(tl.int64)
    # Blocks are [BLOCK_HEADS, BLOCK_HALF]. The heads are the queries, then the keys, then the values.
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    # A pair is value `d` and the one `apart` after it. Values past ROTATED pair up among themselves, at an angle of 0.
    d = pair
    apart = HALF
    if ROTATED < DIM:
        d = tl.where(pair < ROTATED // 2, pair, pair + ROTATED // 2)
        apart = tl.where(pair < ROTATED // 2, ROTATED // 2, HALF - ROTATED // 2)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    live = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + d
    a = tl.load(source, live, 0.0).to(tl.float32)
    b = tl.load(source + apart, live, 0.0).to(tl.float32)

    x = a
    y = b
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + eps)
        x = a * scale * _norm_weight(q_norm, k_norm, is_query, d, pair < HALF)
        y = b * scale * _norm_weight(q_norm, k_norm, is_query, d + apart, pair < HALF)
    angles = table + tl.load(positions + token) * ROTATED + pair
    cos = tl.load(angles, pair < ROTATED // 2, 1.0)
    sin = tl.load(angles + ROTATED // 2, pair < ROTATED // 2, 0.0)
    a = tl.where(is_value, a, x * cos - y * sin)
    b = tl.where(is_value, b, y * cos + x * sin)

    query = q + (token * HEADS + head) * DIM + d
    tl.store(query, a, live & is_query)
    tl.store(query + apart, b, live & is_query)
    slot = tl.load(slots + token)
    key_offset = (head - HEADS) * HEAD_STRIDE
    value_offset = (head - HEADS - KV_HEADS) * HEAD_STRIDE + PAGE * DIM
    within = tl.where(is_value, value_offset, key_offset)
    entry = pages + slot // PAGE * PAGE_STRIDE + slot % PAGE * DIM + within + d
    factor = tl.where(is_value, value_factor, key_factor)
    store_entry(entry, a * factor, limit, live & ~is_query)
    store_entry(entry + apart, b * factor, limit, live & ~is_query)


@triton.jit
def store_entry(entry, x, limit, live):
    if entry.dtype.element_ty == tl.uint8:
        tl.store(entry, to_fp8(x), live)
    else:
        tl.store(entry, tl.clamp(x, -limit, limit), live)


@triton.jit
def _norm_weight(q_norm, k_norm, is_query, d, live):
    return tl.where(is_query, tl.load(q_norm + d, live), tl.load(k_norm + d, live))
