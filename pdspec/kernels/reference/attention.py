"""Attention over pages, and the write to them."""

import torch
from torch import Tensor

from pdspec.core.config import MASK_BITS
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache


def store(pages: Tensor, slots: Tensor, entries: Tensor) -> None:
    """`pages` are one layer's, and `entries` is [tokens, kv_heads, planes, head_dim]."""
    page_size = pages.shape[3]
    limit = torch.finfo(pages.dtype).max
    pages[slots // page_size, :, :, slots % page_size] = entries.clamp(-limit, limit).to(pages.dtype)


def paged_attention(
    q: Tensor,
    batch: ForwardBatch,
    kv: KvCache,
    layer: int,
    window: int = 0,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Where pages have one plane, a key is its own value."""
    pages = kv.layer(layer)
    _, kv_heads, _, _, head_dim = pages.shape
    if scale is None:
        scale = head_dim**-0.5
    # Each token gets a copy of every page in its request's table: [planes, tokens, kv_heads, slots, head_dim].
    own_pages = pages[kv.page_table[batch.req_indices]]
    planes = own_pages.permute(3, 0, 2, 1, 4, 5).flatten(3, 4).float()
    keys = planes[0]
    values = planes[-1]
    hidden = ~visible_slots(batch.prefixes, batch.masks, keys.shape[2], window)

    queries = q.float().view(len(q), kv_heads, -1, head_dim)
    scores = queries @ keys.transpose(2, 3) * scale  # [tokens, kv_heads, group, slots]
    scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
    weights = softmax_with_sinks(scores, None if sinks is None else sinks.view(kv_heads, -1, 1))
    # A hidden slot may lie in the padding page, and a weight of zero would not hide a NaN there.
    values.masked_fill_(hidden[:, None, :, None], 0)
    return torch.matmul(weights, values).flatten(1).to(q.dtype)


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Along the last dimension. A sink takes its share of the weight, and is then dropped."""
    if sinks is None:
        return scores.softmax(-1)
    sinks = sinks.expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def visible_slots(prefixes: Tensor, masks: Tensor, num_slots: int, window: int) -> Tensor:
    """bool [tokens, num_slots]: the rule of ForwardBatch, then the window."""
    bit = torch.arange(num_slots, device=prefixes.device) - prefixes[:, None]
    bit_is_set = (masks[:, None] >> bit.clamp(0, MASK_BITS - 1)) & 1 == 1
    visible = (bit < 0) | (bit_is_set & (bit < MASK_BITS))
    if window:
        later_keys = visible.sum(1, keepdim=True) - visible.cumsum(1)
        visible &= later_keys < window
    return visible
