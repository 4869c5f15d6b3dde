"""From a chunk's codes to the weights that a tensor core multiplies.

A 16-bit word holds one code of each *plane*, a run of 32 or 64 inputs. So a register of two words gives two
neighbouring weights of each plane, and one instruction works on both. Triton lacks that arithmetic, so it is in PTX.
Float32 and the interpreter take one code at a time. Both ways round a weight once, and give the same bits.
"""

import triton
import triton.language as tl

from pdspec.kernels.reference.quantized import CHUNK
from pdspec.kernels.triton.fp8 import INTERPRETED, from_fp8, load_widened

_CHUNK = tl.constexpr(CHUNK)


@triton.jit
def widen(
    words, scales, zeros, row, start, ROWS: tl.constexpr, CODES: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """[rows, CHUNK], from the words of the inputs from `start`. With one group to a row, its scale is left out."""
    # A piece is a run of inputs within one group. The compiler fetches a block ahead only if each thread has four
    # bytes of it, so pieces are short even where groups are long.
    HAS_BYTES: tl.constexpr = zeros is not None or scales.dtype.element_ty == tl.uint8
    PIECE: tl.constexpr = 16 if HAS_BYTES or GROUP % 32 != 0 else 32
    PIECES: tl.constexpr = _CHUNK // PIECE
    group = tl.minimum((start + tl.arange(0, PIECES) * PIECE) // GROUP, GROUPS - 1)
    at = group[None, :, None] * ROWS + row[:, None, None]

    IN_PAIRS: tl.constexpr = not INTERPRETED and DTYPE.primitive_bitwidth == 16
    values = _values_in_pairs(words, CODES, DTYPE) if IN_PAIRS else _values(words, CODES)
    values = values.reshape(row.shape[0], PIECES, PIECE)

    if zeros is not None:
        zero = _integer(tl.load(zeros + at), CODES)
        if IN_PAIRS:
            values = _fma(values, 1.0, (-zero).to(DTYPE))
        else:
            values -= zero
    if GROUPS > 1:
        SCALE_FITS: tl.constexpr = scales.dtype.element_ty == DTYPE or scales.dtype.element_ty == tl.uint8
        if IN_PAIRS and SCALE_FITS:
            values = _fma(values, load_widened(scales + at, at >= 0, DTYPE), 0.0)
        else:
            values = values.to(tl.float32) * load_widened(scales + at, at >= 0, tl.float32)
    return values.to(DTYPE).reshape(row.shape[0], _CHUNK)


@triton.jit
def _values(words, CODES: tl.constexpr):
    """float32 [rows, planes, words]"""
    BITS: tl.constexpr = 4 if CODES == "int4" or CODES == "fp4" else 8
    shifts = tl.arange(0, 16 // BITS)[None, :, None] * BITS
    codes = words.to(tl.int32)[:, None, :] >> shifts & (1 << BITS) - 1
    if CODES == "fp8":
        values = from_fp8(codes.to(tl.uint8)).to(tl.float32)
    elif CODES == "fp4":
        # Moved up, the bits are an fp16 of 2^-14 of the value.
        values = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        values *= 16384.0
    else:
        values = _integer(codes, CODES)
    return values


@triton.jit
def _integer(codes, CODES: tl.constexpr):
    """float32. In the mantissa of 2^23, which is much faster than a conversion."""
    MIDDLE: tl.constexpr = 8 if CODES == "int4" else 128
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + MIDDLE)


@triton.jit
def _values_in_pairs(words, CODES: tl.constexpr, DTYPE: tl.constexpr):
    """With the inputs in order, behind the rows. Joining the planes moves nothing between threads."""
    low = tl.join(_plane(words, 0, CODES, DTYPE), _plane(words, 1, CODES, DTYPE))
    if CODES == "int4" or CODES == "fp4":
        high = tl.join(_plane(words, 2, CODES, DTYPE), _plane(words, 3, CODES, DTYPE))
        values = tl.join(low, high).permute(0, 3, 2, 1)
    else:
        values = low.permute(0, 2, 1)
    return values


@triton.jit
def _plane(words, PLANE: tl.constexpr, CODES: tl.constexpr, DTYPE: tl.constexpr):
    """The exact values of one plane's codes."""
    BITS: tl.constexpr = 4 if CODES == "int4" or CODES == "fp4" else 8
    LOWEST: tl.constexpr = PLANE * BITS
    MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
    BIAS: tl.constexpr = DTYPE.exponent_bias
    WHOLE: tl.constexpr = (BIAS + MANTISSA) << MANTISSA  # the bits of the float whose mantissa counts in ones

    if CODES == "fp4" or CODES == "fp8":
        # With the mantissas aligned, the bits are the value but for the exponent's bias.
        SHIFT: tl.constexpr = MANTISSA - (1 if CODES == "fp4" else 3)
        size = _field(words, LOWEST - SHIFT, ((1 << BITS - 1) - 1) << SHIFT, 0, DTYPE)
        FACTOR: tl.constexpr = 2 * BIAS - (1 if CODES == "fp4" else 7) << MANTISSA
        values = _fma(size, _field(words, LOWEST + BITS - 16, 0x8000, FACTOR, DTYPE), 0.0)
    elif BITS <= MANTISSA:
        OFFSET: tl.constexpr = (1 << MANTISSA) + (1 << BITS - 1)
        values = _fma(_field(words, LOWEST, (1 << BITS) - 1, WHOLE, DTYPE), 1.0, -1.0 * OFFSET)
    else:
        # Seven bits fit, as 128 more than they are. The eighth chooses between -128 and -256.
        values = _fma(_field(words, LOWEST, 0x7F, WHOLE, DTYPE), 1.0, _field(words, LOWEST, 0x80, 0xC380, DTYPE))
    return values


@triton.constexpr_function
def _field_ptx(shift: int, mask: int, flip: int) -> str:
    move = f"shr.b32 moved, $1, {shift};" if shift >= 0 else f"shl.b32 moved, $1, {-shift};"
    return f"{{ .reg .b32 moved; {move} lop3.b32 $0, moved, {mask * 0x10001}, {flip * 0x10001}, 0x6A; }}"


@triton.jit
def _field(words, SHIFT: tl.constexpr, MASK: tl.constexpr, FLIP: tl.constexpr, DTYPE: tl.constexpr):
    """The floats whose bits are (words >> SHIFT & MASK) ^ FLIP. MASK must hide what the other word shifts in."""
    PTX: tl.constexpr = _field_ptx(SHIFT, MASK, FLIP)
    return tl.inline_asm_elementwise(PTX, "=r,r", [words], DTYPE.value, is_pure=True, pack=2)


@triton.jit
def _fma(a, b, c):
    """a * b + c. Before Hopper, it is the only arithmetic on pairs of bf16."""
    PTX: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if a.dtype == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
    operands = (a, tl.cast(b, a.dtype), tl.cast(c, a.dtype))
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", operands, a.dtype, is_pure=True, pack=2)
