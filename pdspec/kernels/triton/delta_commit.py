"""Applies each request's accepted path to its recurrent state, from the inputs that its tree left in its pages.

The matrices go first, as their convolution reads the windows.
"""

import triton
import triton.language as tl
from torch import Tensor

from pdspec.device.batch import Accepted, ScheduledBatch
from pdspec.kernels.delta_net import DeltaWeights, StateCache
from pdspec.kernels.triton.state_records import (
    Dims,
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
_UNALIGNED = ["req_indices", "num_draft_tokens", "roots", "paths", "depths"]


def commit_states(
    cache: StateCache, weights: DeltaWeights, batch: ScheduledBatch, accepted: Accepted, roots: Tensor
) -> None:
    dims = Dims.of(cache)
    heads = len(weights.conv) * dims.key_heads  # of all layers
    paths = accepted.path.contiguous()
    columns = min(_COLUMNS, dims.value_block)
    requests = (batch.req_indices, batch.num_draft_tokens, roots, paths, accepted.depth, paths.shape[1])
    states = (cache.data, cache.pages, cache.snapshot_pages, cache.snapshot_at, cache.tentative)
    grid = (len(roots), heads * dims.group, triton.cdiv(dims.value_dim, columns))
    _commit_matrices[grid](*requests, *states, weights.conv, weights.decay_rate, weights.dt_bias, dims, columns)
    _commit_windows[(len(roots), heads)](*requests, *states, dims)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=_UNALIGNED)
def _commit_matrices(
    req_indices, num_draft_tokens, roots, paths, depths, width, data, pages, snapshot_pages, snapshot_at, tentative,
    conv, decay_rate, dt_bias, D: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0)
    req_index = tl.load(req_indices + request)
    table = pages + req_index * D.pages
    if not _has_waited(table, num_draft_tokens + request, tentative + req_index):
        return
    layer = tl.program_id(1) // (D.key_heads * D.group)
    value_head = tl.program_id(1) % (D.key_heads * D.group)
    head = value_head // D.group
    member = value_head % D.group
    row = tl.arange(0, D.key_block)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    path = paths + request * width
    weights = conv + (layer * D.key_heads + head) * (D.window + 1) * D.channels
    rate = tl.load(decay_rate + tl.program_id(1))
    bias = tl.load(dt_bias + tl.program_id(1))
    snapshot_depth = tl.load(snapshot_at + req_index) - tl.load(roots + request) - 1

    addresses, live = matrix_at(data, table, layer, value_head, column, D)
    matrix = tl.load(addresses, live, 0.0)
    last = tl.load(depths + request)
    depth = tl.zeros((), tl.int64)
    while depth <= last:
        k = _convolved(data, table, layer, head, path, depth, weights, D.key_dim + row, row < D.key_dim, D)
        values = 2 * D.key_dim + member * D.value_dim + column
        v = _convolved(data, table, layer, head, path, depth, weights, values, column < D.value_dim, D)
        gates = node_place(layer, tl.load(path + depth), D) + D.channels + member
        b = tl.load(locate(data, table, head, gates, True, D))
        a = tl.load(locate(data, table, head, gates + D.group, True, D))
        matrix = update(matrix, k * inverse_length(k), v, tl.sigmoid(b), log_decay(a, rate, bias))
        if depth == snapshot_depth:
            snapshot, _ = matrix_at(data, snapshot_pages + req_index * D.snapshot_pages, layer, value_head, column, D)
            tl.store(snapshot, matrix, live)
        depth += 1
    tl.store(addresses, matrix, live)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=_UNALIGNED)
def _commit_windows(
    req_indices, num_draft_tokens, roots, paths, depths, width, data, pages, snapshot_pages, snapshot_at, tentative,
    D: tl.constexpr,
):  # fmt: skip
    request = tl.program_id(0)
    req_index = tl.load(req_indices + request)
    table = pages + req_index * D.pages
    if not _has_waited(table, num_draft_tokens + request, tentative + req_index):
        return
    layer = tl.program_id(1) // D.key_heads
    head = tl.program_id(1) % D.key_heads
    path = paths + request * width
    depth = tl.load(depths + request)
    snapshot_depth = tl.load(snapshot_at + req_index) - tl.load(roots + request) - 1
    if (snapshot_depth >= 0) & (snapshot_depth <= depth):
        _store_window(data, table, snapshot_pages + req_index * D.snapshot_pages, layer, head, path, snapshot_depth, D)
    _store_window(data, table, table, layer, head, path, depth, D)


@triton.jit
def _has_waited(table, num_draft_tokens, tentative):
    return (tl.load(table) != 0) & (tl.load(num_draft_tokens) + tl.load(tentative) > 0)


@triton.jit
def _input(data, table, layer, head, path, depth, channel, live, D: tl.constexpr):
    """Of the path's node at `depth`. Before the root, that is in the window."""
    node = tl.load(path + depth, depth >= 0, 0)
    place = tl.where(depth >= 0, node_place(layer, node, D), window_place(layer, D.window + depth, D))
    return tl.load(locate(data, table, head, place + channel, live, D), live, 0.0)


@triton.jit
def _convolved(data, table, layer, head, path, depth, weights, channel, live, D: tl.constexpr):
    total = tl.zeros(channel.shape, tl.float32)
    for back in tl.static_range(D.window + 1):
        weight = tl.load(weights + (D.window - back) * D.channels + channel, live, 0.0)
        total += weight * _input(data, table, layer, head, path, depth - back, channel, live, D)
    return silu(total)


@triton.jit
def _store_window(data, table, destination, layer, head, path, depth, D: tl.constexpr):
    """The window that follows the path's node at `depth`."""
    channel = tl.arange(0, D.channel_block)
    live = channel < D.channels
    for index in range(D.window):
        x = _input(data, table, layer, head, path, depth + 1 - D.window + index, channel, live, D)
        tl.debug_barrier()  # every thread has read a row before any overwrites it
        tl.store(locate(data, destination, head, window_place(layer, index, D) + channel, live, D), x, live)
