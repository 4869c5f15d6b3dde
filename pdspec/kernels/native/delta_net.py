"""The native calls for gated delta nets. Kernels, in interface.py, says what each does."""

import torch
from torch import Tensor

from pdspec import _kernels
from pdspec.device.batch import Accepted, ForwardBatch, ScheduledBatch
from pdspec.kernels.delta_net import DeltaWeights, StateCache, require_projections
from pdspec.kernels.native.addresses import address, floats, longs
from pdspec.kernels.native.replay import Launcher


def delta_net(
    launcher: Launcher,
    qkvz: Tensor,
    ba: Tensor,
    batch: ForwardBatch,
    weights: DeltaWeights,
    cache: StateCache,
    layer: int,
) -> Tensor:
    qkvz = launcher.activations(qkvz, batch)
    ba = launcher.activations(ba, batch)
    require_projections(qkvz, ba, cache)
    req_indices = launcher.per_token(batch.req_indices)
    prefixes = launcher.per_token(batch.prefixes)
    masks = launcher.per_token(batch.masks)
    config = cache.layout.config
    out = launcher.empty(qkvz.shape[0], cache.key_heads * config.group * config.value_dim)
    op = _kernels.delta_net(
        _cache(cache),
        _weights(weights),
        layer,
        floats(qkvz),
        floats(ba),
        longs(req_indices),
        longs(prefixes),
        longs(masks),
        floats(out),
    )
    return launcher.run(op, out)


def commit_states(
    launcher: Launcher,
    cache: StateCache,
    weights: DeltaWeights,
    batch: ScheduledBatch,
    accepted: Accepted,
    roots: Tensor,
) -> None:
    path = accepted.path.contiguous()
    op = _kernels.commit_states(
        _cache(cache),
        _weights(weights),
        len(weights.conv),
        longs(batch.req_indices),
        longs(batch.num_draft_tokens),
        longs(roots),
        longs(path),
        longs(accepted.depth),
        path.shape[1],
    )
    launcher.run(op, roots)


def _cache(cache: StateCache) -> _kernels.StateCache:
    layout = cache.layout
    config = layout.config
    shape = _kernels.StateShape(
        len(config.layers),
        cache.key_heads,
        config.group,
        config.key_dim,
        config.value_dim,
        config.conv_size,
        layout.nodes,
    )
    return _kernels.StateCache(
        shape,
        cache.data.data_ptr(),
        cache.data.stride(0),
        layout.page_floats,
        address(cache.pages, torch.int32),
        cache.pages.shape[1],
        address(cache.snapshot_pages, torch.int32),
        cache.snapshot_pages.shape[1],
        longs(cache.snapshot_at),
        longs(cache.tentative),
    )


def _weights(weights: DeltaWeights) -> _kernels.DeltaWeights:
    return _kernels.DeltaWeights(
        floats(weights.conv), floats(weights.decay_rate), floats(weights.dt_bias), floats(weights.norm), weights.eps
    )
