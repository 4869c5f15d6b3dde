"""What the delta net's kernels share: a key head's record in its pages (core/state_layout.py), and a token's update."""

from dataclasses import dataclass

import triton
import triton.language as tl

from pdspec.kernels.delta_net import L2_EPS, StateCache

_L2_EPS = tl.constexpr(L2_EPS)
_LEAST_BLOCK = 16  # that a block product takes


@dataclass(frozen=True)
class Dims:
    """The sizes that a kernel is compiled for. A block is the next power of two."""

    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    channels: int
    projected: int
    window: int  # in tokens
    nodes: int
    node_floats: int
    windows_start: int
    inputs_start: int
    page_stride: int
    page_floats: int
    pages: int
    snapshot_pages: int
    key_block: int
    value_block: int
    channel_block: int

    @classmethod
    def of(cls, cache: StateCache) -> "Dims":
        layout = cache.layout
        config = layout.config
        return cls(
            key_heads=cache.key_heads,
            group=config.group,
            key_dim=config.key_dim,
            value_dim=config.value_dim,
            channels=config.channels,
            projected=config.projected,
            window=config.conv_size - 1,
            nodes=layout.nodes,
            node_floats=layout.node_floats,
            windows_start=layout.windows_start,
            inputs_start=layout.inputs_start,
            page_stride=cache.data.stride(0),
            page_floats=layout.page_floats,
            pages=cache.pages.shape[1],
            snapshot_pages=cache.snapshot_pages.shape[1],
            key_block=block_of(config.key_dim),
            value_block=block_of(config.value_dim),
            channel_block=block_of(config.channels),
        )


def block_of(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), _LEAST_BLOCK)


@triton.jit
def locate(data, table, head, places, live, D: tl.constexpr):
    """The addresses of `places` in a head's record. `table` points to the ids of its pages."""
    page = tl.load(table + places // D.page_floats, live, 0).to(tl.int64)
    return data + page * D.page_stride + head * D.page_floats + places % D.page_floats


@triton.jit
def matrix_at(data, table, layer, value_head, column, D: tl.constexpr):
    """The addresses of some columns of a matrix, [key_block, columns], and which of them exist."""
    row = tl.arange(0, D.key_block)
    first_row = (layer * D.group + value_head % D.group) * D.key_dim
    rows = locate(data, table, value_head // D.group, (first_row + row) * D.value_dim, row < D.key_dim, D)
    return rows[:, None] + column[None, :], (row < D.key_dim)[:, None] & (column < D.value_dim)[None, :]


@triton.jit
def window_place(layer, index, D: tl.constexpr):
    return D.windows_start + (layer * D.window + index) * D.channels


@triton.jit
def node_place(layer, node, D: tl.constexpr):
    return D.inputs_start + (layer * D.nodes + node) * D.node_floats


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def inverse_length(x):
    return tl.rsqrt(tl.sum(x * x, 0) + _L2_EPS)


@triton.jit
def log_decay(a, decay_rate, dt_bias):
    x = a + dt_bias
    softplus = tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
    return -decay_rate * softplus


@triton.jit
def update(matrix, k, v, beta, g):
    """Some columns of a matrix take one token."""
    matrix *= tl.exp(g)
    correction = beta * (v - tl.sum(matrix * k[:, None], 0))
    return matrix + k[:, None] * correction[None, :]
