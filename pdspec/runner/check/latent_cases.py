"""Cases for latent attention."""

import dataclasses
from collections.abc import Iterator

import torch

from pdspec.core.model_config import LatentConfig
from pdspec.kernels.eager_attention import eager_latent_attention
from pdspec.kernels.interface import KvCache, Rotary
from pdspec.kernels.quantized import FP8
from pdspec.runner.check.kv_inputs import (
    SHARPNESS,
    empty_pages,
    filled_pages,
    forward_batch,
    long_context,
    page_table,
    pages_for,
    rope_table,
    scattered_batch,
    scenarios,
)
from pdspec.runner.check.trial import Comparison, Trial, error_of


def store_latent(trial: Trial) -> Iterator[Comparison]:
    sizes = trial.sizes
    for part, network in enumerate(sizes.networks):
        if not (latent := network.latent):
            continue
        rotary = _rotary(trial, latent)
        pages = pages_for(trial, 20)
        batch = scattered_batch(trial, pages)
        compressed = trial.normal(len(batch.slots), latent.kv_rank + latent.rope_dim)
        compressed[0, : latent.kv_rank] *= 2**-10  # so that the norm's epsilon counts
        kv = KvCache(empty_pages(trial, part, pages), trial.on_device(page_table(trial, 1, pages)))
        layer = kv.data.shape[2] - 1
        expected_kv = KvCache(torch.zeros(pages, 1, 1, *kv.data.shape[3:], dtype=sizes.kv_dtype), kv.page_table)

        device_compressed, device_batch, device_rotary = trial.on_device((compressed, batch, rotary))
        trial.kernels.store_latent(device_compressed, device_batch, device_rotary, kv, layer)
        trial.reference.store_latent(compressed, batch, rotary, expected_kv, 0)
        error = error_of(kv.layer(layer), expected_kv.layer(0))
        yield Comparison(f"vectors of {latent.kv_rank} + {latent.rope_dim}", error)


def latent_attention(trial: Trial) -> Iterator[Comparison]:
    sizes = trial.sizes
    longest = min(long_context(trial), sizes.context_length)
    for part, network in enumerate(sizes.networks):
        if not (latent := network.latent):
            continue
        heads, _ = sizes.heads(network)
        rotary = _rotary(trial, latent)
        device_rotary = trial.on_device(rotary)
        data, contents = filled_pages(trial, part, scale=1 / rotary.key_scale)
        layer = data.shape[2] - 1

        # With these, each head's keys and values have unit size.
        outputs = latent.nope_dim + latent.value_dim
        weight = trial.normal(heads, outputs, latent.kv_rank, scale=latent.kv_rank**-0.5, dtype=sizes.dtype)
        halves = weight.tensor_split([latent.nope_dim], 1)
        up = trial.kernels.pack_latent(*halves)
        expected_up = trial.reference.pack_latent(*halves)
        scale = network.attention_scale or network.head_dim**-0.5
        spread = SHARPNESS / (scale * network.head_dim**0.5)  # of the queries

        for name, runs in scenarios(trial, longest, heads).items():
            table = page_table(trial, len(runs), len(data) - 1)
            batch = forward_batch(trial, runs)
            q = trial.normal(len(batch.req_indices), heads * network.head_dim, scale=spread)
            device_q, device_batch, device_table = trial.on_device((q, batch, table))
            kv = KvCache(data, device_table)
            actual = trial.kernels.latent_attention(device_q, device_batch, device_rotary, up, kv, layer, scale)
            expected_kv = KvCache(contents, table)
            expected = eager_latent_attention(q.float(), batch, rotary, expected_up, expected_kv, 0, scale)
            case = f"{name}, {heads} heads on vectors of {latent.kv_rank} + {latent.rope_dim}, up to {longest} keys"
            yield Comparison(case, error_of(actual, expected))


def _rotary(trial: Trial, latent: LatentConfig) -> Rotary:
    norm = 1 + trial.normal(latent.kv_rank, scale=0.5, dtype=torch.float32)
    rotary = Rotary(rope_table(trial, latent.rope_dim), k_norm=norm, eps=1e-6, interleaved=latent.rope_interleaved)
    if trial.sizes.kv_dtype == FP8:
        return dataclasses.replace(rotary, key_scale=0.3)
    return rotary
