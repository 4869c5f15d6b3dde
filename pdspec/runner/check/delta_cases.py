"""Cases for gated delta nets. Their states have the real layout, but only the layers in use take memory."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.cache.recurrent import state_cache
from pdspec.device.batch import Accepted, ScheduledBatch
from pdspec.device.memory import sparse_zeros
from pdspec.kernels.delta_net import DeltaWeights, StateCache
from pdspec.kernels.reference.delta_net import read_inputs, read_state, write_inputs, write_state
from pdspec.runner.check.kv_inputs import Run, forward_batch
from pdspec.runner.check.trial import Comparison, Trial, error_of

_CONTEXT = 7
_LIGHT_HEADS = 2
_COMMITTED_LAYERS = 2


class _Request(NamedTuple):
    run: Run
    snapshot_after: int = 0  # so many of its new tokens
    tentative: bool = False
    has_state: bool = True


def sigmoid_gate(trial: Trial) -> Iterator[Comparison]:
    for network in trial.sizes.networks:
        if network.attention_gate:
            size = trial.sizes.heads(network)[0] * network.head_dim
            yield trial.compare(
                f"rows of {size}", "sigmoid_gate", trial.normal(5, size), trial.normal(5, size, scale=3)
            )


def delta_net(trial: Trial) -> Iterator[Comparison]:
    layout = trial.sizes.state
    if not layout:
        return
    config = layout.config
    layer = len(config.layers) - 1
    chunk = 75 if trial.thorough else 6
    one = Run(_CONTEXT, 1)
    batches = {
        "a token each": [_Request(one, 1), _Request(one, tentative=True), _Request(one, has_state=False)],
        "prompts beside a tree": [
            _Request(Run(_CONTEXT, layout.nodes, tree=True), 1),
            _Request(Run(_CONTEXT, chunk), chunk // 2),
            _Request(Run(_CONTEXT, 3), 1, tentative=True),
        ],
    }
    for name, requests in batches.items():
        ours, theirs = _caches(trial, requests, [layer])
        weights = made_up_weights(trial, ours)
        batch = forward_batch(trial, [request.run for request in requests])
        qkvz = trial.normal(len(batch.masks), ours.key_heads * config.projected)
        ba = trial.normal(len(batch.masks), ours.key_heads * 2 * config.group)
        device_qkvz, device_ba, device_batch, device_weights = trial.on_device((qkvz, ba, batch, weights))
        actual = trial.kernels.delta_net(device_qkvz, device_ba, device_batch, device_weights, ours, layer)
        expected = trial.reference.delta_net(qkvz, ba, batch, weights, theirs, layer)
        error = error_of((actual, _contents(ours, layer)), (expected, _contents(theirs, layer)))
        yield Comparison(f"{name}, {ours.key_heads * config.group} heads of {config.value_dim}", error)


def commit_states(trial: Trial) -> Iterator[Comparison]:
    """A long path past a snapshot, a root that had no draft tokens, and a state that has not waited."""
    layout = trial.sizes.state
    if not layout:
        return
    layers = list(range(min(len(layout.config.layers), _COMMITTED_LAYERS)))
    one = Run(_CONTEXT, 1)
    requests = [_Request(one, 2), _Request(one, 2, tentative=True), _Request(one, 1)]
    ours, theirs = _caches(trial, requests, layers)
    weights = DeltaWeights.stack([made_up_weights(trial, ours) for _ in layers])

    path = torch.tensor([0, *range(1, layout.nodes)[::-2][::-1]])[: layout.config.conv_size + 1]
    zeros = torch.zeros(len(requests), dtype=torch.int64)
    num_draft_tokens = torch.tensor([layout.nodes - 1, 0, 0])
    batch = ScheduledBatch(torch.arange(len(requests)), zeros + 1, num_draft_tokens, zeros, zeros, zeros)
    accepted = Accepted(path.repeat(len(requests), 1), torch.tensor([len(path) - 1, 0, 0]))
    roots = zeros + _CONTEXT
    trial.kernels.commit_states(ours, *trial.on_device((weights, batch, accepted, roots)))
    trial.reference.commit_states(theirs, weights, batch, accepted, roots)
    error = max(error_of(_contents(ours, layer), _contents(theirs, layer)) for layer in layers)
    yield Comparison(f"a path of {len(path)}", error)


def _caches(trial: Trial, requests: list[_Request], layers: list[int]) -> tuple[StateCache, StateCache]:
    """On the device and on the host, with the same random states and inputs in `layers`."""
    sizes = trial.sizes
    layout = sizes.state
    assert layout
    count = len(requests)
    pages_each = layout.pages + layout.snapshot_pages
    pages = (1 + trial.permutation(count * pages_each)).view(count, -1)
    pages *= torch.tensor([request.has_state for request in requests])[:, None]

    caches = []
    for device in (trial.kernels.device, torch.device("cpu")):
        pool = sparse_zeros(1 + count * pages_each, sizes.page_bytes, dtype=torch.uint8, device=device)
        cache = state_cache(pool, layout, sizes.rank, count)
        cache.pages.copy_(pages[:, : layout.pages])
        cache.snapshot_pages.copy_(pages[:, layout.pages :])
        cache.snapshot_at.copy_(torch.tensor([_CONTEXT + request.snapshot_after for request in requests]))
        cache.tentative.copy_(torch.tensor([request.tentative for request in requests]))
        caches.append(cache if trial.thorough else dataclasses.replace(cache, data=cache.data[:, :_LIGHT_HEADS]))

    ours, theirs = caches
    for layer in layers:
        floats = layout.matrix_floats + layout.window_floats
        state = trial.normal(count, ours.key_heads, floats, dtype=torch.float32)
        inputs = trial.normal(layout.nodes, count, ours.key_heads, layout.node_floats, dtype=torch.float32)
        for cache in caches:
            device = cache.data.device
            has_state = cache.pages[:, 0] > 0
            write_state(cache, cache.pages, layer, state.to(device), has_state)
            for node, values in zip(_every_node(cache), inputs, strict=True):
                write_inputs(cache, cache.pages, layer, node, values.to(device), has_state)
    return ours, theirs


def made_up_weights(trial: Trial, cache: StateCache) -> DeltaWeights:
    """Some heads forget quickly, and others hardly at all."""
    config = cache.layout.config
    value_heads = cache.key_heads * config.group
    return DeltaWeights(
        conv=trial.normal(cache.key_heads, config.conv_size, config.channels, scale=0.7, dtype=torch.float32),
        decay_rate=torch.logspace(-2.5, 0.5, value_heads),
        dt_bias=trial.normal(value_heads, dtype=torch.float32),
        norm=1 + trial.normal(config.value_dim, scale=0.5, dtype=torch.float32),
        eps=1e-6,
    )


def _contents(cache: StateCache, layer: int) -> tuple[Tensor, ...]:
    """All that a layer has in the requests' pages and in their snapshots."""
    inputs = [read_inputs(cache, cache.pages, layer, node) for node in _every_node(cache)]
    return read_state(cache, cache.pages, layer), read_state(cache, cache.snapshot_pages, layer), *inputs


def _every_node(cache: StateCache) -> Tensor:
    """[nodes, requests]"""
    return torch.arange(cache.layout.nodes, device=cache.data.device)[:, None].expand(-1, len(cache.pages))
