"""A tile of a product with a plain matrix, for where cuBLAS cannot serve: routers and experts."""

import triton
import triton.language as tl

from pdspec.kernels.triton.dots import dot

_STEP = tl.constexpr(64)


@triton.jit
def plain_tile(x, weights, token, row, first_column, end_column, INPUTS: tl.constexpr):
    """float32 [rows, tokens]. The columns start at a multiple of _STEP, and end at one or at INPUTS."""
    weights += row[:, None].to(tl.int64) * INPUTS
    x += token[None, :] * INPUTS
    total = tl.zeros([row.shape[0], token.shape[0]], tl.float32)
    for step in range(first_column // _STEP, tl.cdiv(end_column, _STEP)):
        column = step * _STEP + tl.arange(0, _STEP)
        live = column < INPUTS
        left = tl.load(weights + column[None, :], live[None, :], 0.0)
        right = tl.load(x + column[:, None], live[:, None], 0.0)
        total = dot(left.to(right.dtype), right, total)
    return total
