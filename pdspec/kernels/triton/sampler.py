"""The sampler of reference/sampler.py, without a sort.

After the filters, each chunk of the vocabulary offers its best tokens under the noise, and one program for each row
picks among those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.device.batch import SamplingTensors
from pdspec.kernels.triton import filters
from pdspec.kernels.triton.bits import LOWEST, ordered, pack, take_best, unpack

_CHUNK = 2048


def topk(logits: Tensor, sampling_params: SamplingTensors, count: int, ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's `count` best tokens, and their logprobs."""
    rows, vocab = logits.shape
    chunk = min(_CHUNK, triton.next_power_of_2(vocab))
    peaks = logits.amax(1)
    floors = filters.floors(logits, peaks, sampling_params.settings)
    chunks = triton.cdiv(vocab, _CHUNK)
    offers = logits.new_empty(rows, chunks, count, dtype=torch.int64)
    masses = logits.new_empty(rows, chunks, dtype=torch.float32)
    _offer[(rows, chunks)](logits, peaks, floors, *sampling_params, ids, offers, masses, vocab, count, chunk)
    tokens = offers.new_empty(rows, count)
    logprobs = masses.new_empty(rows, count)
    _pick[(rows,)](offers, masses, ids, tokens, logprobs, chunks, count, triton.next_power_of_2(chunks * count))
    return tokens, logprobs


@triton.jit(do_not_specialize_on_alignment=["seeds", "positions"])
def _offer(
    logits, peaks, floors, settings, seeds, positions, ids, offers, masses,
    VOCAB: tl.constexpr, COUNT: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """A chunk's best scores, packed with their columns, and the log of the sum of all its scores' exponentials."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    live = column < VOCAB
    temperature = tl.load(settings + 4 * row)
    score = tl.load(logits + row * VOCAB + column, live, 0.0).to(tl.float32)
    if temperature > 0:
        z = (score - tl.load(peaks + row).to(tl.float32)) / temperature
        min_p = tl.load(settings + 4 * row + 3)
        kept = (ordered(score) >= tl.load(floors + row)) & (z >= tl.log(min_p))
        token = column if ids is None else tl.load(ids + column, live, 0)
        noise = _gumbel(tl.load(seeds + row), tl.load(positions + row), token)
        score = tl.where(kept, z + noise, -float("inf"))

    chunk = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(masses + chunk, _log_sum_exp(tl.where(live, score, -float("inf"))))
    packed = tl.where(live, pack(score, column), LOWEST)
    for place in range(COUNT):
        best, packed = take_best(packed)
        tl.store(offers + chunk * COUNT + place, best)


@triton.jit
def _pick(offers, masses, ids, tokens, logprobs, CHUNKS: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, BLOCK)
    mass = _log_sum_exp(tl.load(masses + row * CHUNKS + index, index < CHUNKS, -float("inf")))
    packed = tl.load(offers + row * CHUNKS * COUNT + index, index < CHUNKS * COUNT, LOWEST)
    for place in range(COUNT):
        best, packed = take_best(packed)
        score, column = unpack(best)
        tl.store(tokens + row * COUNT + place, column if ids is None else tl.load(ids + column))
        tl.store(logprobs + row * COUNT + place, score - mass)


@triton.jit
def _log_sum_exp(x):
    peak = tl.maximum(tl.max(x, 0), -1e30)
    return peak + tl.log(tl.sum(tl.exp(x - peak), 0))


@triton.jit
def _gumbel(seed, position, token):
    inner = _mix(_mix(seed.to(tl.uint32) ^ 0x9E3779B9) + position.to(tl.uint32))
    outer = _mix(_mix((seed >> 32).to(tl.uint32) + inner))
    bits = _mix(_mix(token.to(tl.uint32) + inner) ^ outer)
    uniform = ((bits >> 1).to(tl.float32) + 0.5) * ((1 - 2.0**-24) * 2.0**-31)
    rest = 1 - uniform  # rounded; the ratio below puts back what that lost, as log1p does
    return -tl.log(tl.where(rest == 1, uniform, -tl.log(rest) * (uniform / (1 - rest))))


@triton.jit
def _mix(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
