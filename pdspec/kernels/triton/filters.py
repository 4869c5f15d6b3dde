"""Top-k and top-p without a sort: each comes down to the lowest logit that it keeps.

A pass over the row adds each logit's weight to a histogram of the range that must hold that logit, and the range
narrows to one bin. So 16-bit logits take at most two passes, and float32 three. A bound on the first range leaves out
the long tail, so few logits touch the histogram. Weights are integers, so the order of the additions changes nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.kernels.triton.bits import bit_length, ordered

_SCAN = 4096
_BIN_BITS = tl.constexpr(11)
_BINS = tl.constexpr(1 << _BIN_BITS.value)
_GROUPS = tl.constexpr(256)  # of logits, whose maxima bound top-k
_PEAK_WEIGHT = tl.constexpr(2.0**40)
_IDLE_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}  # the low ones of a logit as float32


def floors(logits: Tensor, peaks: Tensor, settings: Tensor) -> Tensor:
    """int32 [rows]: the lowest logit that top-k and then top-p keep, as `ordered` has it."""
    rows, vocab = logits.shape
    block = min(max(triton.next_power_of_2(vocab), _BINS.value), _SCAN)
    out = logits.new_empty(rows, dtype=torch.int32)
    histograms = logits.new_empty(rows, _BINS.value, dtype=torch.int64)
    _floor[(rows,)](
        *(logits, peaks, settings, histograms, out),
        *(vocab, _IDLE_BITS[logits.dtype], block),
        num_warps=block // 256,
    )
    return out


@triton.jit
def _floor(
    all_logits, peaks, settings, histograms, floors, VOCAB: tl.constexpr, IDLE: tl.constexpr, BLOCK: tl.constexpr
):
    """Until the end, `floor` and the bounds are *keys*: ordered logits without their idle bits."""
    row = tl.program_id(0).to(tl.int64)
    logits = all_logits + row * VOCAB
    histogram = histograms + row * _BINS
    peak = tl.load(peaks + row).to(tl.float32)
    temperature = tl.load(settings + 4 * row)
    top_k = tl.load(settings + 4 * row + 1)
    top_p = tl.load(settings + 4 * row + 2)

    floor = tl.full([], -(2**31), tl.int32) >> IDLE
    if temperature > 0:
        if (top_k > 0) & (top_k < VOCAB):
            bound = tl.full([], -float("inf"), tl.float32)
            if top_k <= _GROUPS:
                bound = _least_maximum(logits, VOCAB, BLOCK)
            low = ordered(bound) >> IDLE
            floor = _search(logits, histogram, low, floor, top_k, peak, temperature, VOCAB, IDLE, BLOCK, False)
        if top_p < 1:
            # All the logits below this bound weigh less than half of what top-p drops.
            bound = peak + temperature * tl.log((1 - top_p) / (2 * VOCAB))
            low = tl.maximum(ordered(bound) >> IDLE, floor)
            floor = _search(logits, histogram, low, floor, top_p, peak, temperature, VOCAB, IDLE, BLOCK, True)
    tl.store(floors + row, floor << IDLE)


@triton.jit
def _least_maximum(logits, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """A value that a logit of each group reaches."""
    lane = tl.arange(0, BLOCK // _GROUPS)[:, None] * _GROUPS + tl.arange(0, _GROUPS)[None, :]
    maxima = tl.full(lane.shape, -float("inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = tl.load(logits + start + lane, start + lane < VOCAB, -float("inf"))
        maxima = tl.maximum(maxima, x.to(tl.float32))
    return tl.min(tl.max(maxima, 0), 0)


@triton.jit
def _search(
    logits, histogram, low, floor, limit, peak, temperature,
    VOCAB: tl.constexpr, IDLE: tl.constexpr, BLOCK: tl.constexpr, WEIGH: tl.constexpr,
):  # fmt: skip
    """The highest key from `low` up that keeps `limit` logits, or to WEIGH, that share of what `floor` keeps."""
    bins = tl.arange(0, _BINS)
    span = (ordered(peak) >> IDLE).to(tl.int64) - low  # the range is `low` to `low + span`, inclusive
    above = tl.full([], 0, tl.int64)  # the weight above the range
    while span > 0:
        shift = tl.maximum(bit_length(span) - _BIN_BITS, 0)
        tl.store(histogram + bins, 0)
        tl.debug_barrier()
        high = (low + span).to(tl.int32)
        total = _fill(logits, histogram, low, high, shift, floor, peak, temperature, VOCAB, IDLE, BLOCK, WEIGH)
        tl.debug_barrier()
        weights = tl.load(histogram + bins, volatile=True)  # the additions went past this processor's cache
        tl.debug_barrier()

        wanted = limit.to(tl.float64)
        if WEIGH:
            wanted *= total.to(tl.float64)
        kept = above + tl.sum(weights, 0) - tl.cumsum(weights, 0) + weights  # by a floor at each bin
        chosen = tl.max(tl.where((kept > 0) & (kept.to(tl.float64) >= wanted), bins, 0), 0)
        above += tl.sum(tl.where(bins > chosen, weights, 0), 0)
        skipped = chosen.to(tl.int64) << shift
        low = (low + skipped).to(tl.int32)
        span = tl.minimum(span - skipped, (tl.full([], 1, tl.int64) << shift) - 1)
    return low


@triton.jit
def _fill(
    logits, histogram, low, high, shift, floor, peak, temperature,
    VOCAB: tl.constexpr, IDLE: tl.constexpr, BLOCK: tl.constexpr, WEIGH: tl.constexpr,
):  # fmt: skip
    """Adds the logits from `low` to `high` to their bins. Returns the weight of all from `floor` up."""
    totals = tl.zeros([BLOCK], tl.int64)
    for start in range(0, VOCAB, BLOCK):
        # Atomics take one logit to a thread. With wider loads the compiler would compute all this in two layouts.
        column = tl.max_contiguous(start + tl.arange(0, BLOCK), 1)
        x = tl.load(logits + column, column < VOCAB, -float("inf")).to(tl.float32)
        key = ordered(x) >> IDLE
        weight = tl.full([BLOCK], 1, tl.int64)
        if WEIGH:
            weight = (tl.exp((x - peak) / temperature) * _PEAK_WEIGHT).to(tl.int64)
            totals += tl.where(key >= floor, weight, 0)
        inside = (key >= low) & (key <= high) & (x > -float("inf"))
        place = (key - low).to(tl.uint32, bitcast=True) >> shift.to(tl.uint32)
        tl.atomic_add(histogram + place, weight, inside, sem="relaxed")
    return tl.sum(totals, 0)
