"""A weight matrix, as the kernels hold it."""

from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

# With g = x @ gate.T and u = x @ up.T, the first two give act(g) * u. The last is gpt-oss's: g is at most CLAMP, u is
# within CLAMP of zero, and the result is g * sigmoid(CLAMPED_SLOPE * g) * (u + 1).
Gate = Literal["silu", "gelu_tanh", "clamped_swiglu"]
CLAMP = 7.0
CLAMPED_SLOPE = 1.702


@dataclass(frozen=True)
class Matrix:
    """A weight [outputs, inputs], in the layout of the kernel set that packed it.

    A gated one holds two, the gate and the up projection, and `gate` says how their products are combined.
    """

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    gate: Gate | None


def require_gate(gate: Gate | None) -> None:
    if gate is not None and gate not in get_args(Gate):
        raise ValueError(f"no kernel has the gate {gate!r}; they have {', '.join(get_args(Gate))}")
