"""Bit tricks that the kernels share."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-(2**63))  # below every packed score


@triton.jit
def ordered(x):
    """An int32 that sorts as the float32 `x` does."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)  # -0 is 0
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def pack(score, column):
    """One int64 for each (score, column), all different, whose maximum is the best score's lowest column.

    Even a NaN has its place in that order, so whatever the scores, the column chosen is a real one.
    """
    return ordered(score).to(tl.int64) << 32 | (0x7FFFFFFF - column).to(tl.int64)


@triton.jit
def unpack(packed):
    key = (packed >> 32).to(tl.int32)
    score = (key ^ (key >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    column = 0x7FFFFFFF - packed.to(tl.int32)
    return score, column


@triton.jit
def take_best(packed):
    """The best, and all but that."""
    best = tl.max(packed, 0)
    return best, tl.where(packed == best, LOWEST, packed)


@triton.jit
def count_bits(mask):
    x = mask.to(tl.uint64, bitcast=True)
    x = x - (x >> 1 & 0x5555555555555555)
    x = (x & 0x3333333333333333) + (x >> 2 & 0x3333333333333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F
    return (x * 0x0101010101010101 >> 56).to(tl.int32)


@triton.jit
def bit_length(mask):
    for step in tl.static_range(6):
        mask = mask | mask >> (1 << step)
    return count_bits(mask)


@triton.jit
def nth_highest_bit(mask, n):
    """The number of the bit, where `mask` has at least `n` set."""
    bit = tl.zeros(mask.shape, tl.uint64)
    for step in tl.static_range(5, -1, -1):
        higher = bit + (1 << step)
        bit = tl.where(count_bits(mask.to(tl.uint64, bitcast=True) >> higher) >= n, higher, bit)
    return bit.to(tl.int32)
