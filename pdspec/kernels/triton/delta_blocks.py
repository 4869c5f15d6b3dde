"""The delta rule in its chunked form: block products for many tokens at once, from the state S before them.

Let G be each token's log decay summed over the tokens that it sees, and D[i, j] = exp(G[i] - G[j]) where
token i sees token j, or else 0. The tokens' corrections U, and their outputs, are:

    (I + beta * (K K' * D, less its diagonal)) U = beta * (V - exp(G) * K S)
    outputs = exp(G) * Q S + (Q K' * D) U

In a prompt's block a token sees those before it. In a tree it sees its ancestors, so no node needs a state.
A program has some columns of one value head, for one run of more than one token.
"""

import triton
import triton.language as tl

from pdspec.kernels.triton.bits import bit_length
from pdspec.kernels.triton.state_records import locate, matrix_at, window_place


@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["req_indices", "masks", "prefixes"])
def run_prompt(
    prepared, mixed, bounds, req_indices, masks, data, pages, tentative, layer, qkvz, prefixes, snapshot_pages,
    snapshot_at, D: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The tokens before the run's tree."""
    start, tree_start, _, req_index = _run(bounds, req_indices, masks, pages, tentative, D)
    if start == tree_start:
        return
    table = pages + req_index * D.pages
    value_head = tl.program_id(1)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    addresses, live = matrix_at(data, table, layer, value_head, column, D)
    matrix = tl.load(addresses, live, 0.0)
    index = tl.arange(0, BLOCK)
    snapshot_end = start + tl.load(snapshot_at + req_index) - tl.load(prefixes + start)
    has_snapshot = (start < snapshot_end) & (snapshot_end <= tree_start)
    sees = index[:, None] >= index[None, :]

    # The first leg ends at any snapshot. Nothing is stored inside the inner loop, which has no registers to spare.
    first = start
    for leg in range(tl.where(has_snapshot, 0, 1), 2):
        stop = tl.where(leg == 0, snapshot_end, tree_start)
        while first < stop:
            end = tl.minimum(first + BLOCK, stop)
            k, corrections, decays, total = _block(
                matrix, prepared, mixed, first, end, sees, value_head, column, D, BLOCK
            )
            matrix = tl.dot(tl.trans(k * tl.exp(total - decays)[:, None]), corrections, matrix * tl.exp(total))
            first = end
        destination = table
        if leg == 0:
            destination = snapshot_pages + req_index * D.snapshot_pages
        store_state(matrix, qkvz, data, table, destination, layer, value_head, column, start, stop, D)


@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["req_indices", "masks"])
def run_tree(
    prepared, mixed, bounds, req_indices, masks, data, pages, tentative, layer, D: tl.constexpr,
    COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    _, tree_start, end, req_index = _run(bounds, req_indices, masks, pages, tentative, D)
    if tree_start == end:
        return
    value_head = tl.program_id(1)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    addresses, live = matrix_at(data, pages + req_index * D.pages, layer, value_head, column, D)
    node = tl.arange(0, BLOCK)
    paths = tl.load(masks + tree_start + node, tree_start + node < end, 0)
    sees = (paths[:, None] >> node[None, :].to(tl.int64)) & 1 == 1
    _block(tl.load(addresses, live, 0.0), prepared, mixed, tree_start, end, sees, value_head, column, D, BLOCK)


@triton.jit
def store_state(matrix, qkvz, data, table, destination, layer, value_head, column, start, end, D: tl.constexpr):
    """Writes the state that has taken tokens `start` to `end` to the `destination` pages.

    One of a key head's programs also writes its window. Where the tokens are few, `table` has the rest.
    """
    addresses, live = matrix_at(data, destination, layer, value_head, column, D)
    tl.store(addresses, matrix, live)
    if (value_head % D.group == 0) & (tl.program_id(2) == 0):
        head = value_head // D.group
        channel = tl.arange(0, D.channel_block)
        for index in range(D.window):
            token = end - D.window + index
            is_new = (channel < D.channels) & (token >= start)
            is_old = (channel < D.channels) & (token < start)
            x = tl.load(qkvz + (token * D.key_heads + head) * D.projected + channel, is_new, 0.0).to(tl.float32)
            old = window_place(layer, index + end - start, D) + channel
            x += tl.load(locate(data, table, head, old, is_old, D), is_old, 0.0)
            tl.debug_barrier()  # every thread has read a row before any overwrites it
            new = window_place(layer, index, D) + channel
            tl.store(locate(data, destination, head, new, channel < D.channels, D), x, channel < D.channels)


@triton.jit
def _run(bounds, req_indices, masks, pages, tentative, D: tl.constexpr):
    """The run's first token, that of its tree, its end, and its request. The three are equal if it is not for here."""
    start = tl.load(bounds + tl.program_id(0))
    end = tl.load(bounds + tl.program_id(0) + 1)
    is_long = end > start + 1
    req_index = tl.load(req_indices + start, is_long, 0)
    is_ours = is_long & (tl.load(pages + req_index * D.pages) != 0)
    nodes = bit_length(tl.load(masks + end - 1, is_long, 1))
    waits = (nodes > 1) | (tl.load(tentative + req_index) > 0)
    tree_start = tl.where(waits, end - nodes, end)
    return start, tl.where(is_ours, tree_start, start), tl.where(is_ours, end, start), req_index


@triton.jit
def _block(matrix, prepared, mixed, first, end, sees, value_head, column, D: tl.constexpr, BLOCK: tl.constexpr):
    """Writes the outputs of tokens `first` to `end`. Returns K, U, G, and the sum of the log decays."""
    token = first + tl.arange(0, BLOCK)
    row = tl.arange(0, D.key_block)
    member = value_head % D.group
    own = prepared + (token * D.key_heads + value_head // D.group) * D.node_floats
    keys_live = (token < end)[:, None] & (row < D.key_dim)[None, :]
    values_live = (token < end)[:, None] & (column < D.value_dim)[None, :]
    beta = tl.load(own + D.channels + member, token < end, 0.0)[:, None]
    g = tl.load(own + D.channels + D.group + member, token < end, 0.0)
    decays = tl.sum(tl.where(sees, g[None, :], 0.0), 1)
    between = tl.exp(tl.where(sees, decays[:, None] - decays[None, :], float("-inf")))
    from_state = tl.exp(decays)[:, None]

    k = tl.load(own[:, None] + D.key_dim + row[None, :], keys_live, 0.0)
    v = tl.load(own[:, None] + 2 * D.key_dim + member * D.value_dim + column[None, :], values_live, 0.0)
    inverse = _invert(beta * tl.dot(k, tl.trans(k)) * between, BLOCK)
    corrections = tl.dot(inverse, beta * (v - from_state * tl.dot(k, matrix)))

    q = tl.load(own[:, None] + row[None, :], keys_live, 0.0)
    outputs = tl.dot(tl.dot(q, tl.trans(k)) * between, corrections, from_state * tl.dot(q, matrix))
    out = mixed + (token * D.key_heads * D.group + value_head) * D.value_dim
    tl.store(out[:, None] + column[None, :], outputs, values_live)
    return k, corrections, decays, tl.sum(g, 0)


@triton.jit
def _invert(lower, BLOCK: tl.constexpr):
    """The inverse of I plus what `lower` has below its diagonal.

    It joins inverted blocks on the diagonal in pairs. A power series would cancel badly where keys repeat.
    """
    row = tl.arange(0, BLOCK)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row == column + 1, -lower * (row % 2), 0.0))
    for level in tl.static_range(1, 6):
        if (2 << level) <= BLOCK:
            joins = ((row >> level) == (column >> level) + 1) & ((row >> level) % 2 == 1)
            inverse -= tl.dot(tl.dot(inverse, tl.where(joins, lower, 0.0)), inverse)
    return inverse
