"""A gated delta net's forward pass. See reference/delta_net.py.

`_convolve` prepares every token. Then each request's run of tokens goes to `_step` if it has one token, and
otherwise to the kernels of delta_blocks.py. `_gated_norm` ends the pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.device.batch import ForwardBatch
from pdspec.kernels.delta_net import DeltaWeights, StateCache, require_projections
from pdspec.kernels.interface import require_activations
from pdspec.kernels.triton.bits import bit_length
from pdspec.kernels.triton.delta_blocks import run_prompt, run_tree, store_state
from pdspec.kernels.triton.state_records import (
    Dims,
    block_of,
    inverse_length,
    locate,
    log_decay,
    matrix_at,
    node_place,
    silu,
    update,
    window_place,
)

_COLUMNS = 32  # of a matrix, in one program
_PROMPT_BLOCK = 16  # tokens. With more, sm_90 runs out of registers for heads of 128


class DeltaNet:
    def __init__(self) -> None:
        self._runs: tuple[Tensor, Tensor] | None = None  # the last batch's request indices, and its bounds

    def __call__(
        self, qkvz: Tensor, ba: Tensor, batch: ForwardBatch, weights: DeltaWeights, cache: StateCache, layer: int
    ) -> Tensor:
        require_activations(qkvz, batch)
        require_activations(ba, batch)
        require_projections(qkvz, ba, cache)
        dims = Dims.of(cache)
        num_tokens = len(qkvz)
        value_heads = dims.key_heads * dims.group
        qkvz = qkvz.contiguous()
        req_indices = batch.req_indices.contiguous()
        masks = batch.masks.contiguous()
        if not layer or not self._runs or self._runs[0] is not batch.req_indices:
            self._runs = batch.req_indices, _find_runs(batch)
        bounds = self._runs[1]

        # For each key head: the query, the key and the values, then its group's betas and their log decays.
        prepared = qkvz.new_empty(num_tokens, dims.key_heads, dims.node_floats, dtype=torch.float32)
        _convolve[(num_tokens, dims.key_heads)](
            *(qkvz, ba.contiguous(), prepared, req_indices, masks, cache.data, cache.pages, cache.tentative),
            *(weights.conv, weights.decay_rate, weights.dt_bias, layer, num_tokens, dims),
        )

        mixed = qkvz.new_empty(num_tokens, value_heads, dims.value_dim, dtype=torch.float32)
        columns = min(_COLUMNS, dims.value_block)
        grid = (len(bounds) - 1, value_heads, triton.cdiv(dims.value_dim, columns))
        runs = (prepared, mixed, bounds, req_indices, masks, cache.data, cache.pages, cache.tentative, layer)
        writing = (qkvz, batch.prefixes.contiguous(), cache.snapshot_pages, cache.snapshot_at)
        _step[grid](*runs, *writing, dims, columns)
        # A step's batch has a run for each request and one for padding. With fewer tokens, each request has one.
        if num_tokens >= batch.runs:
            run_prompt[grid](*runs, *writing, dims, columns, _PROMPT_BLOCK)
            run_tree[grid](*runs, dims, columns, block_of(dims.nodes))

        out = qkvz.new_empty(num_tokens, value_heads * dims.value_dim)
        _gated_norm[(num_tokens, value_heads)](
            mixed, qkvz, out, req_indices, cache.pages, weights.norm, weights.eps, dims
        )
        return out


def _find_runs(batch: ForwardBatch) -> Tensor:
    """[runs + 1]: where each run of one request's tokens starts. Those that do not exist are empty."""
    req_indices = batch.req_indices
    numbers = (req_indices.diff(prepend=req_indices[:1]) != 0).cumsum(0)
    runs = batch.runs or len(req_indices)
    return torch.searchsorted(numbers, torch.arange(runs + 1, device=numbers.device))


@triton.jit(do_not_specialize=["layer", "num_tokens"], do_not_specialize_on_alignment=["req_indices", "masks"])
def _convolve(
    qkvz, ba, prepared, req_indices, masks, data, pages, tentative, conv, decay_rate, dt_bias, layer, num_tokens,
    D: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    req_index = tl.load(req_indices + token)
    table = pages + req_index * D.pages
    if tl.load(table) == 0:
        return
    channel = tl.arange(0, D.channel_block)
    live = channel < D.channels
    inputs = qkvz + head * D.projected + channel
    weights = conv + head * (D.window + 1) * D.channels + channel
    x = tl.load(inputs + token * D.key_heads * D.projected, live, 0.0).to(tl.float32)
    total = x * tl.load(weights + D.window * D.channels, live, 0.0)

    # Back through the token's ancestors, then the run's earlier tokens, and then the window.
    path = tl.load(masks + token)
    node = bit_length(path) - 1
    bit = node
    source = token
    in_window = tl.zeros((), tl.int32)
    for back in tl.static_range(1, D.window + 1):
        path &= ~(tl.full((), 1, tl.int64) << bit.to(tl.int64))
        bit = tl.maximum(bit_length(path) - 1, 0)
        source = tl.where(path != 0, token - node + bit, source - 1)
        in_run = (in_window == 0) & (tl.load(req_indices + source, source >= 0, -1) == req_index)
        in_window += tl.where(in_run, 0, 1)
        earlier = tl.load(inputs + source * D.key_heads * D.projected, live & in_run, 0.0).to(tl.float32)
        is_stored = live & (in_window > 0)
        stored = locate(data, table, head, window_place(layer, D.window - in_window, D) + channel, is_stored, D)
        earlier += tl.load(stored, is_stored, 0.0)
        total += earlier * tl.load(weights + (D.window - back) * D.channels, live, 0.0)

    total = silu(total)
    is_query = channel < D.key_dim
    is_key = (channel >= D.key_dim) & (channel < 2 * D.key_dim)
    query_scale = inverse_length(tl.where(is_query, total, 0.0)) * D.key_dim**-0.5
    key_scale = inverse_length(tl.where(is_key, total, 0.0))
    own = prepared + (token * D.key_heads + head) * D.node_floats
    tl.store(own + channel, total * tl.where(is_query, query_scale, tl.where(is_key, key_scale, 1.0)), live)

    gate = channel  # a group's b, and then their a
    is_gate = gate < 2 * D.group
    value_head = head * D.group + gate % D.group
    raw = tl.load(ba + (token * D.key_heads + head) * 2 * D.group + gate, is_gate, 0.0).to(tl.float32)
    g = log_decay(raw, tl.load(decay_rate + value_head, is_gate, 0.0), tl.load(dt_bias + value_head, is_gate, 0.0))
    tl.store(own + D.channels + gate, tl.where(gate < D.group, tl.sigmoid(raw), g), is_gate)

    has_next = token + 1 < num_tokens
    has_drafts = tl.load(masks + token + 1, has_next, 1) != 1
    is_last = tl.load(req_indices + token + 1, has_next, -1) != req_index
    if (node > 0) | has_drafts | (is_last & (tl.load(tentative + req_index) > 0)):
        place = node_place(layer, node, D)
        tl.store(locate(data, table, head, place + channel, live, D), x, live)
        tl.store(locate(data, table, head, place + D.channels + gate, is_gate, D), raw, is_gate)


@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["req_indices", "masks", "prefixes"])
def _step(
    prepared, mixed, bounds, req_indices, masks, data, pages, tentative, layer, qkvz, prefixes, snapshot_pages,
    snapshot_at, D: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.load(bounds + tl.program_id(0))
    if tl.load(bounds + tl.program_id(0) + 1) != token + 1:
        return
    req_index = tl.load(req_indices + token)
    table = pages + req_index * D.pages
    if tl.load(table) == 0:
        return
    value_head = tl.program_id(1)
    member = value_head % D.group
    row = tl.arange(0, D.key_block)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)

    own = prepared + (token * D.key_heads + value_head // D.group) * D.node_floats
    q = tl.load(own + row, row < D.key_dim, 0.0)
    k = tl.load(own + D.key_dim + row, row < D.key_dim, 0.0)
    v = tl.load(own + 2 * D.key_dim + member * D.value_dim + column, column < D.value_dim, 0.0)
    beta = tl.load(own + D.channels + member)
    g = tl.load(own + D.channels + D.group + member)
    addresses, live = matrix_at(data, table, layer, value_head, column, D)
    matrix = update(tl.load(addresses, live, 0.0), k, v, beta, g)
    out = mixed + (token * D.key_heads * D.group + value_head) * D.value_dim
    tl.store(out + column, tl.sum(matrix * q[:, None], 0), column < D.value_dim)

    if tl.load(tentative + req_index) == 0:
        if tl.load(prefixes + token) + 1 == tl.load(snapshot_at + req_index):
            snapshot = snapshot_pages + req_index * D.snapshot_pages
            store_state(matrix, qkvz, data, table, snapshot, layer, value_head, column, token, token + 1, D)
        store_state(matrix, qkvz, data, table, table, layer, value_head, column, token, token + 1, D)


@triton.jit(do_not_specialize_on_alignment=["req_indices"])
def _gated_norm(mixed, qkvz, out, req_indices, pages, norm, eps, D: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    value_head = tl.program_id(1)
    column = tl.arange(0, D.value_block)
    has_state = tl.load(pages + tl.load(req_indices + token) * D.pages) != 0
    live = (column < D.value_dim) & has_state
    at = (token * D.key_heads * D.group + value_head) * D.value_dim + column
    x = tl.load(mixed + at, live, 0.0)
    gates = qkvz + (token * D.key_heads + value_head // D.group) * D.projected + D.channels
    z = tl.load(gates + value_head % D.group * D.value_dim + column, live, 0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / D.value_dim + eps) * tl.load(norm + column, live, 0.0)
    tl.store(out + at, normed * silu(z), column < D.value_dim)
