"""The native calls that read or write KV. Kernels, in interface.py, says what each does."""

import functools
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from pdspec import _kernels
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache, LatentUp, Rotary
from pdspec.kernels.native.addresses import address, floats, longs
from pdspec.kernels.native.packing import DTYPES, PackedLatent
from pdspec.kernels.native.replay import Launcher


class _VisibleKeys(NamedTuple):
    page_table: Tensor
    req_indices: Tensor
    prefixes: Tensor
    masks: Tensor


def rope_and_store(
    launcher: Launcher, qkv: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int
) -> Tensor:
    _, kv_heads, _, _, _, head_dim = kv.data.shape
    qkv = launcher.activations(qkv, batch)
    positions = launcher.per_token(batch.positions)
    slots = launcher.per_token(batch.slots)
    table = launcher.dense(rotary.table)
    q_norm = None if rotary.q_norm is None else launcher.dense(rotary.q_norm)
    k_norm = None if rotary.k_norm is None else launcher.dense(rotary.k_norm)
    q = launcher.empty(qkv.shape[0], qkv.shape[1] - 2 * kv_heads * head_dim)
    op = _kernels.rope(
        floats(qkv),
        floats(table),
        floats(q_norm),
        floats(k_norm),
        rotary.eps,
        longs(positions),
        longs(slots),
        _layer_kv(kv, layer),
        q.shape[1] // head_dim,
        floats(q),
        rotary.key_scale,
        rotary.value_scale,
        table.shape[1],
    )
    return launcher.run(op, q)


def attention(
    launcher: Launcher,
    q: Tensor,
    batch: ForwardBatch,
    kv: KvCache,
    layer: int,
    window: int = 0,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    head_dim = kv.data.shape[5]
    if scale is None:
        scale = _default_scale(head_dim)
    q = launcher.activations(q, batch)
    heads = q.shape[1] // head_dim
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"{heads} heads cannot take sinks of shape {list(sinks.shape)}")
    sinks = None if sinks is None else launcher.dense(sinks)
    keys = _visible_keys(launcher, batch, kv)
    out = launcher.empty(*q.shape)
    op = _attention(q, _layer_kv(kv, layer), keys, heads, window, scale, out, sinks)
    return launcher.run(op, out)


def store_latent(
    launcher: Launcher, compressed: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int
) -> None:
    assert rotary.k_norm is not None
    compressed = launcher.activations(compressed, batch)
    table = launcher.dense(rotary.table)
    norm = launcher.dense(rotary.k_norm)
    if not compressed.shape[1] == kv.data.shape[5] == len(norm) + table.shape[1]:
        raise ValueError(f"rows of {compressed.shape[1]} do not match the pages, or the norm and the RoPE table")
    positions = launcher.per_token(batch.positions)
    slots = launcher.per_token(batch.slots)
    op = _kernels.store_latent(
        floats(compressed),
        floats(table),
        floats(norm),
        rotary.eps,
        rotary.interleaved,
        longs(positions),
        longs(slots),
        _layer_kv(kv, layer, len(norm)),
        rotary.key_scale,
    )
    launcher.run(op, compressed)


def latent_attention(
    launcher: Launcher,
    q: Tensor,
    batch: ForwardBatch,
    rotary: Rotary,
    up: LatentUp,
    kv: KvCache,
    layer: int,
    scale: float,
) -> Tensor:
    q = launcher.activations(q, batch)
    table = launcher.dense(rotary.table)
    rope_dim = table.shape[1]
    if q.shape[1] != up.heads * (up.nope_dim + rope_dim) or kv.data.shape[5] != up.latent_dim + rope_dim:
        raise ValueError(f"rows of {q.shape[1]} and vectors of {kv.data.shape[5]} do not match the up projections")
    positions = launcher.per_token(batch.positions)
    keys = _visible_keys(launcher, batch, kv)
    out = launcher.empty(q.shape[0], up.heads * up.value_dim)
    over_latents = _attention(q, _layer_kv(kv, layer, up.latent_dim), keys, up.heads, 0, scale * rotary.key_scale, out)
    native = cast(PackedLatent, up).native
    op = _kernels.latent_attention(
        over_latents, native, floats(table), longs(positions), rotary.interleaved, rotary.key_scale
    )
    return launcher.run(op, out)


def _visible_keys(launcher: Launcher, batch: ForwardBatch, kv: KvCache) -> _VisibleKeys:
    by_token = map(launcher.per_token, (batch.req_indices, batch.prefixes, batch.masks))
    return _VisibleKeys(launcher.dense(kv.page_table), *by_token)


@functools.cache
def _default_scale(head_dim: int) -> float:
    """Rounded to float32 after the root and after the division. Rounding once would change some models' last bits."""
    return float(np.reciprocal(np.sqrt(np.float32(head_dim))))


def _attention(
    q: Tensor,
    kv: _kernels.LayerKv,
    keys: _VisibleKeys,
    heads: int,
    window: int,
    scale: float,
    out: Tensor,
    sinks: Tensor | None = None,
) -> _kernels.Op:
    return _kernels.attention(
        floats(q),
        kv,
        address(keys.page_table, torch.int32),
        keys.page_table.shape[1],
        longs(keys.req_indices),
        longs(keys.prefixes),
        longs(keys.masks),
        heads,
        window,
        scale,
        floats(out),
        floats(sinks),
    )


def _layer_kv(kv: KvCache, layer: int, latent_dim: int = 0) -> _kernels.LayerKv:
    pages = kv.layer(layer)
    _, kv_heads, _, page_size, head_dim = pages.shape
    dtype = DTYPES[pages.dtype]
    return _kernels.LayerKv(
        pages.data_ptr(), dtype, pages.stride(0), pages.stride(1), kv_heads, page_size, head_dim, latent_dim
    )
