"""FP8 (e4m3) in kernels. It travels as uint8, since GPUs before Ada have no such type."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info

from pdspec.kernels.quantized import FP8

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def as_bytes(tensor: Tensor) -> Tensor:
    """Any other type stays as it is."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


def has_fp8_arithmetic() -> bool:
    """The interpreter stands in for a GPU that has it."""
    return bool(INTERPRETED or target_info.cuda_capability_geq(8, 9))


@triton.jit
def from_fp8(bits):
    """float16, which holds every value."""
    if not INTERPRETED and target_info.cuda_capability_geq(8, 9):
        value = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Moved up, the bits are an fp16 of a 256th of the value. The conversion to int16 spreads the sign.
        moved = bits.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        value = moved.to(tl.float16, bitcast=True) * 256
    return value


@triton.jit
def to_fp8(x):
    """From float32. It rounds to nearest, with ties to even, and saturates."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the ulp of 16,384 is that of a subnormal
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def load_widened(pointers, live, DTYPE: tl.constexpr):
    """Floats or FP8 bytes, as DTYPE."""
    values = tl.load(pointers, live, 0)
    if values.dtype == tl.uint8:
        values = from_fp8(values).to(tl.float32)
    return values.to(DTYPE)
