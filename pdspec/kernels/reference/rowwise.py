"""Arithmetic on one token's vector: gates, norms and RoPE."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pdspec.kernels.matrix import CLAMP, CLAMPED_SLOPE, Gate


def apply_gate(kind: Gate, gate: Tensor, up: Tensor) -> Tensor:
    if kind == "silu":
        return functional.silu(gate) * up
    if kind == "gelu_tanh":
        return functional.gelu(gate, approximate="tanh") * up
    gate = gate.clamp(max=CLAMP)
    return gate * torch.sigmoid(CLAMPED_SLOPE * gate) * (up.clamp(-CLAMP, CLAMP) + 1)


def reciprocal(scale: float) -> float:
    """In float32, as the kernels take it."""
    return float(np.reciprocal(np.float32(scale)))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def rotate(x: Tensor, angles: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates as many of the first values of `x` as there are in `angles`."""
    rotated = angles.shape[-1]
    first, second = x[..., :rotated].chunk(2, -1)
    if interleaved:
        first, second = x[..., :rotated].unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., rotated:]], -1)
