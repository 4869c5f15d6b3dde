"""The reference's attention, one request at a time and over only the keys that it has, so that its memory is bounded.

It reads lengths on the host, so a graph cannot hold it.
"""

import torch
from torch import Tensor

from pdspec.core.config import MASK_BITS
from pdspec.kernels.interface import KvCache, Rows

_SCORES_AT_ONCE = 1 << 25


def eager_attention(q: Tensor, rows: Rows, kv: KvCache, layer: int, window: int = 0) -> Tensor:
    pages = kv.layer(layer)
    _, kv_heads, _, page_size, head_dim = pages.shape
    heads = q.shape[1] // head_dim
    queries = q.view(len(q), kv_heads, -1, head_dim).transpose(0, 1)  # [KV heads, rows, group, head_dim]
    out = torch.empty_like(q)

    seats, counts = rows.seats.unique_consecutive(return_counts=True)
    prefixes = rows.prefixes.tolist()
    end = 0
    for seat, count in zip(seats.tolist(), counts.tolist(), strict=True):
        first = end
        end += count
        reach = max(prefixes[first:end]) + MASK_BITS
        own_pages = pages[kv.page_table[seat, : -(-reach // page_size)]]
        keys, values = own_pages.permute(2, 1, 0, 3, 4).flatten(2, 3).float()  # each [KV heads, slots, head_dim]
        step = max(_SCORES_AT_ONCE // (heads * keys.shape[1]), 1)
        for start in range(first, end, step):
            some = slice(start, min(start + step, end))
            visible = _visible(rows.prefixes[some], rows.masks[some], keys.shape[1], window)
            scores = queries[:, some].float().flatten(1, 2) @ keys.transpose(1, 2) * head_dim**-0.5
            scores = scores.unflatten(1, (len(visible), -1)).masked_fill_(~visible[:, None], -torch.inf)
            # A slot that no row sees holds what an earlier request left, and a weight of zero would not hide a NaN.
            seen_values = values.masked_fill(~visible.any(0)[:, None], 0)
            mixed = scores.softmax(-1).flatten(1, 2) @ seen_values
            out[some] = mixed.unflatten(1, (len(visible), -1)).transpose(0, 1).flatten(1)
    return out


def _visible(prefixes: Tensor, masks: Tensor, slots: int, window: int) -> Tensor:
    """bool [rows, slots]"""
    bit = torch.arange(slots, device=prefixes.device) - prefixes[:, None]
    in_mask = (masks[:, None] >> bit.clamp(0, MASK_BITS - 1)) & 1 == 1
    visible = (bit < 0) | (in_mask & (bit < MASK_BITS))
    if window:
        later = visible.sum(1, keepdim=True) - visible.cumsum(1)
        visible &= later < window
    return visible
