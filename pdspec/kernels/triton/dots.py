"""Block products that are right on a GPU and under the interpreter."""

import triton
import triton.language as tl
from triton.language import target_info

from pdspec.kernels.triton.fp8 import INTERPRETED, from_fp8


@triton.jit
def dot(a, b, onto):
    if INTERPRETED or a.dtype == tl.float32:  # the interpreter's bf16 product is wrong
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), onto, input_precision="ieee")
    else:
        result = tl.dot(a, b, onto)
    return result


@triton.jit
def register_dot(a, b, onto):
    """For a loop that computes `a` in registers.

    Triton would let the product run on into the next turn. Hopper's assembler then waits after every 16 inputs.
    A use of the result makes it wait once.
    """
    result = dot(a, b, onto)
    if not INTERPRETED and target_info.cuda_capability_geq(9, 0):
        result = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [result], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def fp8_dot(a, b):
    if INTERPRETED:
        result = dot(from_fp8(a), from_fp8(b), None)
    else:
        result = tl.dot(a.to(tl.float8e4nv, bitcast=True), b.to(tl.float8e4nv, bitcast=True))
    return result
