"""Latent attention (MLA) in the absorbed form. See reference/latent.py.

The up projections are batched products for cuBLAS, and the attention between them is attention.py's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache, LatentUp, Rotary, require_activations
from pdspec.kernels.reference.latent import UpMatrices
from pdspec.kernels.triton.attention import Attention
from pdspec.kernels.triton.fp8 import as_bytes
from pdspec.kernels.triton.rowwise import store_entry

_ROPE_HEADS = 16  # in one program


def store_latent(compressed: Tensor, batch: ForwardBatch, rotary: Rotary, pages: Tensor) -> None:
    require_activations(compressed, batch)
    assert rotary.k_norm is not None
    latent_dim = len(rotary.k_norm)
    rope_dim = rotary.table.shape[1]
    _require_size(compressed.shape[1], latent_dim, rope_dim)
    _require_size(pages.shape[4], latent_dim, rope_dim)
    _store_latent[(len(compressed),)](
        *(compressed.contiguous(), as_bytes(pages), batch.positions.contiguous(), batch.slots.contiguous()),
        *(rotary.table.contiguous(), rotary.k_norm.contiguous()),
        *(rotary.eps, 1 / rotary.key_scale, torch.finfo(pages.dtype).max, pages.stride(0), pages.shape[3]),
        *(latent_dim, triton.next_power_of_2(latent_dim)),
        *(rope_dim, triton.next_power_of_2(rope_dim // 2), rotary.interleaved),
    )


def latent_attention(
    attention: Attention,
    q: Tensor,
    batch: ForwardBatch,
    rotary: Rotary,
    up: LatentUp,
    kv: KvCache,
    layer: int,
    scale: float,
) -> Tensor:
    require_activations(q, batch)
    assert isinstance(up, UpMatrices)
    rope_dim = rotary.table.shape[1]
    _require_size(kv.data.shape[5], up.latent_dim, rope_dim)
    queries = _absorbed_queries(q, batch, rotary, up)
    latents = attention.latent(queries, batch, kv, layer, scale * rotary.key_scale, rope_dim)

    out = q.new_empty(len(q), up.heads, up.value_dim)
    by_head = out.transpose(0, 1)  # [heads, tokens, value_dim]
    by_head.baddbmm_(latents.transpose(0, 1), up.values.transpose(1, 2), beta=0, alpha=rotary.key_scale)
    return out.flatten(1)


def _absorbed_queries(q: Tensor, batch: ForwardBatch, rotary: Rotary, up: UpMatrices) -> Tensor:
    """[tokens, heads, latent_dim + rope_dim], which can be multiplied by the cached vectors."""
    rope_dim = rotary.table.shape[1]
    q = q.contiguous().view(len(q), up.heads, up.nope_dim + rope_dim)
    queries = q.new_empty(len(q), up.heads, up.latent_dim + rope_dim)
    q_nope = q[:, :, : up.nope_dim].transpose(0, 1)  # [heads, tokens, nope_dim]
    q_latent = queries[:, :, : up.latent_dim].transpose(0, 1)  # [heads, tokens, latent_dim]
    q_latent.baddbmm_(q_nope, up.keys, beta=0)
    _rotate_queries[(len(q), triton.cdiv(up.heads, _ROPE_HEADS))](
        *(q, queries, batch.positions.contiguous(), rotary.table.contiguous()),
        *(up.heads, _ROPE_HEADS, up.nope_dim, up.latent_dim),
        *(rope_dim, triton.next_power_of_2(rope_dim // 2), rotary.interleaved),
    )
    return queries


def _require_size(size: int, latent_dim: int, rope_dim: int) -> None:
    if size != latent_dim + rope_dim:
        raise ValueError(f"{size} values are not a latent vector of {latent_dim} and a RoPE key of {rope_dim}")


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _store_latent(
    compressed, pages, positions, slots, table, norm, eps, factor, limit, PAGE_STRIDE: tl.constexpr, PAGE: tl.constexpr,
    LATENT: tl.constexpr, BLOCK: tl.constexpr, ROPE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    source = compressed + token * (LATENT + ROPE)
    slot = tl.load(slots + token)
    entry = pages + slot // PAGE * PAGE_STRIDE + slot % PAGE * (LATENT + ROPE)

    d = tl.arange(0, BLOCK)
    x = tl.load(source + d, d < LATENT, 0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / LATENT + eps) * tl.load(norm + d, d < LATENT)
    store_entry(entry + d, normed * factor, limit, d < LATENT)

    pair = tl.arange(0, PAIRS)
    live = pair < ROPE // 2
    angles = table + tl.load(positions + token) * ROPE
    first, second = _rotated(source + LATENT, angles, pair, live, ROPE, INTERLEAVED)
    store_entry(entry + LATENT + pair, first * factor, limit, live)
    store_entry(entry + LATENT + ROPE // 2 + pair, second * factor, limit, live)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _rotate_queries(
    q, queries, positions, table, HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr, NOPE: tl.constexpr,
    LATENT: tl.constexpr, ROPE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """From the end of each head of `q` to the end of that of `queries`. Blocks are [BLOCK_HEADS, PAIRS]."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    live = (head < HEADS) & (pair < ROPE // 2)
    query = token * HEADS + head
    angles = table + tl.load(positions + token) * ROPE
    first, second = _rotated(q + query * (NOPE + ROPE) + NOPE, angles, pair, live, ROPE, INTERLEAVED)
    destination = queries + query * (LATENT + ROPE) + LATENT + pair
    tl.store(destination, first, live)
    tl.store(destination + ROPE // 2, second, live)


@triton.jit
def _rotated(source, angles, pair, live, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr):
    """The two halves of the ROPE values at `source`, after their rotation, in float32."""
    if INTERLEAVED:
        a = tl.load(source + 2 * pair, live, 0.0).to(tl.float32)
        b = tl.load(source + 2 * pair + 1, live, 0.0).to(tl.float32)
    else:
        a = tl.load(source + pair, live, 0.0).to(tl.float32)
        b = tl.load(source + ROPE // 2 + pair, live, 0.0).to(tl.float32)
    cos = tl.load(angles + pair, pair < ROPE // 2)
    sin = tl.load(angles + ROPE // 2 + pair, pair < ROPE // 2)
    return a * cos - b * sin, b * cos + a * sin
