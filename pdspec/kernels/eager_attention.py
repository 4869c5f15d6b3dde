"""The reference's attention, one request at a time and over only the keys that it has, so that its memory is bounded.

It reads lengths on the host, so a graph cannot hold it.
"""

import torch
from torch import Tensor

from pdspec.core.config import MASK_BITS
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache, LatentUp, Rotary
from pdspec.kernels.reference.attention import softmax_with_sinks, visible_slots
from pdspec.kernels.reference.latent import latent_attention

_SCORES_AT_ONCE = 1 << 25


def eager_attention(
    q: Tensor,
    batch: ForwardBatch,
    kv: KvCache,
    layer: int,
    window: int = 0,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    pages = kv.layer(layer)
    _, kv_heads, _, page_size, head_dim = pages.shape
    if scale is None:
        scale = head_dim**-0.5
    heads = q.shape[1] // head_dim
    queries = q.view(len(q), kv_heads, -1, head_dim).transpose(0, 1)  # [kv_heads, tokens, group, head_dim]
    out = torch.empty_like(q)

    req_indices, counts = batch.req_indices.unique_consecutive(return_counts=True)
    prefixes = batch.prefixes.tolist()
    end = 0
    for req_index, count in zip(req_indices.tolist(), counts.tolist(), strict=True):
        first = end
        end += count
        reach = max(prefixes[first:end]) + MASK_BITS
        own_pages = pages[kv.page_table[req_index, : -(-reach // page_size)]]
        planes = own_pages.permute(2, 1, 0, 3, 4).flatten(2, 3).float()  # [planes, kv_heads, slots, head_dim]
        keys = planes[0]
        values = planes[-1]
        num_slots = keys.shape[1]
        chunk_size = max(_SCORES_AT_ONCE // (heads * num_slots), 1)
        for start in range(first, end, chunk_size):
            chunk = slice(start, min(start + chunk_size, end))
            visible = visible_slots(batch.prefixes[chunk], batch.masks[chunk], num_slots, window)
            out[chunk] = _attend(queries[:, chunk].float(), keys, values, visible, scale, sinks)
    return out


def eager_latent_attention(
    q: Tensor, batch: ForwardBatch, rotary: Rotary, up: LatentUp, kv: KvCache, layer: int, scale: float
) -> Tensor:
    """`up` is packed by the reference."""
    return latent_attention(q, batch, rotary, up, kv, layer, scale, attend=eager_attention)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """[tokens, heads * head_dim]"""
    kv_heads, num_tokens, group, _ = queries.shape
    scores = queries.flatten(1, 2) @ keys.transpose(1, 2) * scale
    scores = scores.unflatten(1, (num_tokens, group))  # [kv_heads, tokens, group, slots]
    scores.masked_fill_(~visible[:, None], -torch.inf)
    weights = softmax_with_sinks(scores, None if sinks is None else sinks.view(kv_heads, 1, group, 1))
    # A slot that no token sees may hold anything, and a weight of zero would not hide a NaN.
    seen_values = values.masked_fill(~visible.any(0)[:, None], 0)
    mixed = weights.flatten(1, 2) @ seen_values  # [kv_heads, tokens * group, head_dim]
    return torch.unflatten(mixed, 1, (num_tokens, group)).transpose(0, 1).flatten(1)
