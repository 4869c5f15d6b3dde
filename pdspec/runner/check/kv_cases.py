"""Cases for the operations on keys and values."""

import dataclasses
from collections.abc import Iterator

import torch

from pdspec.kernels.eager_attention import eager_attention
from pdspec.kernels.interface import KvCache, Rotary
from pdspec.kernels.quantized import FP8
from pdspec.runner.check.kv_inputs import (
    SHARPNESS,
    empty_pages,
    filled_pages,
    forward_batch,
    free_pages,
    long_context,
    page_table,
    pages_for,
    rope_table,
    scattered_batch,
    scenarios,
)
from pdspec.runner.check.trial import Comparison, Trial, error_of

_LARGEST_SINK = 12.0  # weighs about as much as all the keys of a long context


def rope_and_store(trial: Trial) -> Iterator[Comparison]:
    sizes = trial.sizes
    for part, network in enumerate(sizes.networks):
        if network.latent:
            continue
        heads, kv_heads = sizes.heads(network)
        dim = network.head_dim
        rotary = Rotary(rope_table(trial, network.rope.rotated(dim)))
        if network.qk_norm:
            q_norm, k_norm = 1 + trial.normal(2, dim, scale=0.5, dtype=torch.float32)
            rotary = Rotary(rotary.table, q_norm, k_norm, network.eps)
        if sizes.kv_dtype == FP8:
            rotary = dataclasses.replace(rotary, key_scale=0.3, value_scale=0.07)

        pages = pages_for(trial, 20)
        batch = scattered_batch(trial, pages)
        qkv = trial.normal(len(batch.slots), (heads + 2 * kv_heads) * dim)
        layer = sizes.layout.parts[part].shape[0] - 1  # the last in a page
        kv = KvCache(empty_pages(trial, part, pages), page_table(trial, 1, pages).to(trial.kernels.device))
        expected_kv = KvCache(torch.zeros(pages, kv_heads, 1, *kv.data.shape[3:], dtype=sizes.kv_dtype), kv.page_table)

        device_qkv, device_batch, device_rotary = trial.on_device((qkv, batch, rotary))
        actual = trial.kernels.rope_and_store(device_qkv, device_batch, device_rotary, kv, layer)
        expected = trial.reference.rope_and_store(qkv, batch, rotary, expected_kv, 0)
        error = error_of((actual, kv.layer(layer)), (expected, expected_kv.layer(0)))
        yield Comparison(f"{heads} query heads and {kv_heads} KV heads of {dim}", error)


def attention(trial: Trial) -> Iterator[Comparison]:
    sizes = trial.sizes
    for part, network in enumerate(sizes.networks):
        if network.latent:
            continue
        heads, kv_heads = sizes.heads(network)
        data, contents = filled_pages(trial, part)
        pages = len(data) - 1
        layer = data.shape[2] - 1
        sinks = torch.linspace(_LARGEST_SINK, 0, heads) if network.sinks else None
        scale = network.attention_scale
        spread = SHARPNESS  # of the queries, such that scores have that spread whatever their scale
        if scale is not None:
            spread /= scale * network.head_dim**0.5

        for window in sorted(set(network.windows)):
            longest = min(max(long_context(trial), window + 100), sizes.context_length)
            for name, runs in scenarios(trial, longest, heads // kv_heads).items():
                table = page_table(trial, len(runs), pages)
                if window:
                    free_pages(table, runs, window, sizes.page_size, padding_page=pages)
                batch = forward_batch(trial, runs)
                q = trial.normal(len(batch.req_indices), heads * network.head_dim, scale=spread)
                kv = KvCache(data, trial.on_device(table))
                device_q, device_batch, device_sinks = trial.on_device((q, batch, sinks))
                actual = trial.kernels.attention(device_q, device_batch, kv, layer, window, scale, device_sinks)
                expected = eager_attention(q.float(), batch, KvCache(contents, table), 0, window, scale, sinks)
                case = f"{name}, {heads} heads of {network.head_dim}, up to {longest} keys, window {window or 'off'}"
                yield Comparison(case, error_of(actual, expected))


def copy_slots(trial: Trial) -> Iterator[Comparison]:
    """A path that stays where it is, and one whose every slot is overwritten once it has moved."""
    depth = trial.sizes.nodes - 1
    if not depth:
        return
    pages = pages_for(trial, 2 * depth + 1)
    slots = trial.permutation(pages * trial.sizes.page_size)
    source = torch.stack([slots[:depth], slots[depth + 1 : 2 * depth + 1]])
    destination = slots[: 2 * depth].view(2, depth)

    data = empty_pages(trial, 0, pages)
    head_dim = data.shape[-1]
    contents = (trial.normal(*data.shape[:-1], 1) + trial.normal(head_dim)).to(data.dtype)
    data.copy_(contents)
    table = page_table(trial, 1, pages)
    trial.kernels.copy_slots(KvCache(data, trial.on_device(table)), *trial.on_device((source, destination)))
    trial.reference.copy_slots(KvCache(contents, table), source, destination)
    yield Comparison(f"paths of {depth}", error_of(data, contents))
