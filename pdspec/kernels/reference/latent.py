"""Latent attention (MLA), in the absorbed form.

A head's key is keys_up @ latent, and its value is values_up @ latent. Neither is ever made. The query is multiplied by
keys_up instead, all heads attend to the cached vectors themselves, and values_up is applied to the result.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache, LatentUp, Rotary
from pdspec.kernels.reference.attention import paged_attention, store
from pdspec.kernels.reference.rowwise import reciprocal, rms_norm, rotate


@dataclass(frozen=True)
class UpMatrices(LatentUp):
    keys: Tensor  # [heads, nope_dim, latent_dim]
    values: Tensor  # [heads, value_dim, latent_dim]

    @classmethod
    def pack(cls, keys: Tensor, values: Tensor, device: torch.device) -> "UpMatrices":
        heads, nope_dim, latent_dim = keys.shape
        keys = keys.to(device, copy=True).contiguous()
        values = values.to(device, copy=True).contiguous()
        return cls(heads, latent_dim, nope_dim, values.shape[1], keys, values)


def store_latent(compressed: Tensor, batch: ForwardBatch, rotary: Rotary, pages: Tensor) -> None:
    assert rotary.k_norm is not None
    latent, key = compressed.float().tensor_split([len(rotary.k_norm)], 1)
    latent = rms_norm(latent, rotary.k_norm, rotary.eps)
    key = rotate(key, rotary.table[batch.positions], rotary.interleaved)
    entries = torch.cat([latent, key], 1) * reciprocal(rotary.key_scale)
    store(pages, batch.slots, entries[:, None, None])


def latent_attention(
    q: Tensor,
    batch: ForwardBatch,
    rotary: Rotary,
    up: LatentUp,
    kv: KvCache,
    layer: int,
    scale: float,
    attend: Callable[..., Tensor] = paged_attention,
) -> Tensor:
    assert isinstance(up, UpMatrices)
    q_nope, q_rope = q.float().unflatten(1, (up.heads, -1)).tensor_split([up.nope_dim], 2)
    q_latent = torch.einsum("thn,hnl->thl", q_nope, up.keys.float())
    q_rope = rotate(q_rope, rotary.table[batch.positions, None], rotary.interleaved)
    queries = torch.cat([q_latent, q_rope], 2)  # [tokens, heads, a cached vector]

    attended = attend(queries.flatten(1), batch, kv, layer, 0, scale * rotary.key_scale)
    latents = attended.view(queries.shape)[:, :, : up.latent_dim] * rotary.key_scale
    return torch.einsum("thl,hvl->thv", latents, up.values.float()).flatten(1).to(q.dtype)
