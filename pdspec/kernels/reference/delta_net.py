"""The gated delta net, one token at a time.

A token's query, key and values pass a depthwise convolution and SiLU. The query and the key are
L2-normalised. Each value head's matrix S, [key_dim, value_dim], then takes the token:

    S = exp(g) * S            where g = -decay_rate * softplus(a + dt_bias)
    u = beta * (v - S'k)      where beta = sigmoid(b)
    S = S + k u'
    output = S'q / sqrt(key_dim)
"""

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.core.step import PADDING_PAGE
from pdspec.device.batch import Accepted, ForwardBatch, ScheduledBatch
from pdspec.kernels.delta_net import L2_EPS, DeltaWeights, StateCache
from pdspec.kernels.reference.rowwise import rms_norm


def delta_net(
    qkvz: Tensor, ba: Tensor, batch: ForwardBatch, weights: DeltaWeights, cache: StateCache, layer: int
) -> Tensor:
    layout = cache.layout
    config = layout.config
    device = qkvz.device
    num_tokens = len(qkvz)
    by_head = qkvz.float().view(num_tokens, cache.key_heads, -1)
    inputs = torch.cat([by_head[..., : config.channels], ba.float().view(num_tokens, cache.key_heads, -1)], 2)

    node, parent = _nodes_and_parents(batch.masks, layout.nodes)
    pages = cache.pages[batch.req_indices]
    has_state = pages[:, 0] != PADDING_PAGE
    waits = _waits(batch, cache)
    taken = has_state & ~waits
    snapshots = taken & (batch.prefixes + 1 == cache.snapshot_at[batch.req_indices])
    snapshot_pages = cache.snapshot_pages[batch.req_indices]

    places = _state_places(cache, layer)
    # The state after each node of the tree in hand, and last the request's own, which a root starts from.
    states = torch.zeros(layout.nodes + 1, cache.key_heads, len(places), device=device)
    outputs = []
    for token in range(num_tokens):
        own = slice(token, token + 1)
        states[-1:] = _read(cache, pages[own], places)
        state, output = _take(states[parent[own]], inputs[own], weights, cache)
        states[node[own]] = state
        outputs.append(output)
        _write(cache, pages[own], places, state, taken[own])
        _write(cache, snapshot_pages[own], places, state, snapshots[own])
    write_inputs(cache, pages, layer, node, inputs, has_state & waits)

    normed = rms_norm(torch.cat(outputs), weights.norm, weights.eps).flatten(1)
    gated = normed * functional.silu(by_head[..., config.channels :]).flatten(1)
    return torch.where(has_state[:, None], gated, 0).to(qkvz.dtype)


def commit_states(
    cache: StateCache, weights: DeltaWeights, batch: ScheduledBatch, accepted: Accepted, roots: Tensor
) -> None:
    pages = cache.pages[batch.req_indices]
    snapshot_pages = cache.snapshot_pages[batch.req_indices]
    snapshot_depth = cache.snapshot_at[batch.req_indices] - roots - 1
    waited = (batch.num_draft_tokens > 0) | (cache.tentative[batch.req_indices] > 0)
    waited &= pages[:, 0] != PADDING_PAGE
    for layer in range(len(weights.conv)):
        own = DeltaWeights(
            weights.conv[layer], weights.decay_rate[layer], weights.dt_bias[layer], weights.norm[layer], weights.eps
        )
        places = _state_places(cache, layer)
        state = _read(cache, pages, places)
        for depth, node in enumerate(accepted.path.unbind(1)):
            state, _ = _take(state, read_inputs(cache, pages, layer, node), own, cache)
            is_snapshot = (depth == snapshot_depth) & (depth <= accepted.depth)
            _write(cache, pages, places, state, waited & (depth == accepted.depth))
            _write(cache, snapshot_pages, places, state, waited & is_snapshot)


def _take(state: Tensor, inputs: Tensor, weights: DeltaWeights, cache: StateCache) -> tuple[Tensor, Tensor]:
    """Each of some states takes one token. Returns the new states, and [states, key_heads, group, value_dim].

    `state` is [states, key_heads, its matrices and then its window], and `inputs` [states, key_heads, node_floats].
    """
    config = cache.layout.config
    count, heads, _ = state.shape
    matrices, window = state.split([cache.layout.matrix_floats, cache.layout.window_floats], 2)
    x, b, a = inputs.split([config.channels, config.group, config.group], 2)

    window = torch.cat([window, x], 2)
    convolved = (window.view(count, heads, config.conv_size, -1) * weights.conv).sum(2)
    q, k, v = functional.silu(convolved).tensor_split([config.key_dim, 2 * config.key_dim], 2)
    q = _unit(q)[:, :, None, :, None] * config.key_dim**-0.5
    k = _unit(k)[:, :, None, :, None]
    v = v.view(count, heads, config.group, config.value_dim)
    g = -weights.decay_rate.view(heads, -1) * functional.softplus(a + weights.dt_bias.view(heads, -1))

    matrices = matrices.view(count, heads, config.group, config.key_dim, config.value_dim)
    matrices = matrices * g.exp()[..., None, None]
    u = b.sigmoid()[..., None] * (v - (matrices * k).sum(3))
    matrices = matrices + k * u[:, :, :, None]
    output = (matrices * q).sum(3)
    return torch.cat([matrices.flatten(2), window[..., config.channels :]], 2), output


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)


def _nodes_and_parents(masks: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """A mask's two highest bits. A root's parent is given as `nodes`."""
    numbers = torch.arange(nodes, device=masks.device)
    on_path = (masks[:, None] >> numbers) & 1
    node = (on_path * numbers).amax(1)
    parent = (on_path * numbers * (numbers < node[:, None])).amax(1)
    return node, torch.where(node > 0, parent, nodes)


def _waits(batch: ForwardBatch, cache: StateCache) -> Tensor:
    """Whether each token waits for `commit_states`."""
    is_draft = batch.masks != 1
    has_drafts = functional.pad(is_draft[1:], (0, 1))
    is_last = functional.pad(batch.req_indices[1:], (0, 1), value=-1) != batch.req_indices
    return is_draft | has_drafts | (is_last & (cache.tentative[batch.req_indices] > 0))


def read_state(cache: StateCache, pages: Tensor, layer: int) -> Tensor:
    """[len(pages), key_heads, a head's matrices and then its window]"""
    return _read(cache, pages, _state_places(cache, layer))


def write_state(cache: StateCache, pages: Tensor, layer: int, state: Tensor, wanted: Tensor) -> None:
    _write(cache, pages, _state_places(cache, layer), state, wanted)


def read_inputs(cache: StateCache, pages: Tensor, layer: int, node: Tensor) -> Tensor:
    """[len(pages), key_heads, node_floats]: of one node for each row of `pages`."""
    return _read(cache, pages, _input_places(cache, layer, node))


def write_inputs(cache: StateCache, pages: Tensor, layer: int, node: Tensor, inputs: Tensor, wanted: Tensor) -> None:
    _write(cache, pages, _input_places(cache, layer, node), inputs, wanted)


def _state_places(cache: StateCache, layer: int) -> Tensor:
    """Where a layer's matrices and window lie in a head's record."""
    layout = cache.layout
    device = cache.data.device
    matrices = torch.arange(layout.matrix_floats, device=device) + layer * layout.matrix_floats
    window = torch.arange(layout.window_floats, device=device) + layout.windows_start + layer * layout.window_floats
    return torch.cat([matrices, window])


def _input_places(cache: StateCache, layer: int, node: Tensor) -> Tensor:
    """[len(node), node_floats]"""
    layout = cache.layout
    starts = layout.inputs_start + (layer * layout.nodes + node) * layout.node_floats
    return starts[:, None] + torch.arange(layout.node_floats, device=node.device)


def _locate(cache: StateCache, pages: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The page and the offset of each place, for each row of `pages`."""
    places = places.expand(len(pages), -1)
    return pages.gather(1, places // cache.layout.page_floats), places % cache.layout.page_floats


def _read(cache: StateCache, pages: Tensor, places: Tensor) -> Tensor:
    """[len(pages), key_heads, places]"""
    page, offset = _locate(cache, pages, places)
    return cache.data[page, :, offset].transpose(1, 2).contiguous()


def _write(cache: StateCache, pages: Tensor, places: Tensor, values: Tensor, wanted: Tensor) -> None:
    """No value may be read on the host, so a row that is not `wanted` writes the padding page's own values back."""
    page, offset = _locate(cache, pages * wanted[:, None], places)
    cache.data[page, :, offset] = torch.where(
        wanted[:, None, None], values.transpose(1, 2), cache.data[page, :, offset]
    )
