"""Bias, penalties, masks and logprobs. Every graph holds these, so a row that asks for none must cost very little."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.core.request import MOST_ALTERNATIVES
from pdspec.kernels.interface import Rules
from pdspec.kernels.triton.bits import LOWEST, pack, unpack

_CHUNK = 2048
_SCAN = 8192


def adjust(logits: Tensor, rules: Rules) -> Tensor:
    rows, vocab = logits.shape
    out = torch.empty_like(logits, dtype=torch.float32)
    _adjust[(rows, triton.cdiv(vocab, _CHUNK))](logits, out, *rules, vocab, *rules.masks.shape[1:], _CHUNK)
    return out


@triton.jit(do_not_specialize_on_alignment=["seats", "nodes", "masked"])
def _adjust(
    logits, out, seats, nodes, masked, penalties, biases, counts, masks, tree_tokens, tree_masks,
    VOCAB: tl.constexpr, NODES: tl.constexpr, WORDS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    live, seat, node = token < VOCAB, tl.load(seats + row), tl.load(nodes + row)
    x = tl.load(logits + row * VOCAB + token, live).to(tl.float32)
    if tl.load(penalties + 4 * seat) > 0:
        count, path = tl.load(counts + seat * VOCAB + token, live), tl.load(tree_masks + seat * NODES + node)
        for guess in range(1, node + 1):
            count += tl.where((token == tl.load(tree_tokens + seat * NODES + guess)) & (path >> guess & 1 != 0), 2, 0)
        x += tl.load(biases + seat * VOCAB + token, live)
        repetition = tl.load(penalties + 4 * seat + 1)
        x = tl.where(count > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        x -= tl.load(penalties + 4 * seat + 2) * (count >> 1) + tl.where(
            count > 1, tl.load(penalties + 4 * seat + 3), 0
        )
    if tl.load(masked + row) != 0:
        word = tl.load(masks + (seat * NODES + node) * WORDS + token // 32, live)
        x = tl.where(word >> (token % 32) & 1 != 0, x, -float("inf"))
    tl.store(out + row * VOCAB + token, x, live)


def score(logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
    (rows, vocab), scan = logits.shape, min(_SCAN, triton.next_power_of_2(logits.shape[1]))
    out = logits.new_empty(rows, 1 + 2 * MOST_ALTERNATIVES, dtype=torch.float32)
    _score[(rows,)](logits, tokens, wanted, out, vocab, MOST_ALTERNATIVES, scan, num_warps=max(scan // 512, 1))
    return out


@triton.jit(do_not_specialize_on_alignment=["tokens", "wanted"])
def _score(logits, tokens, wanted, out, VOCAB: tl.constexpr, MOST: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    own, scores, count = logits + row * VOCAB, out + row * (1 + 2 * MOST), tl.load(wanted + row)
    if count >= 0:
        best = _best_below(own, tl.full([], 2**63 - 1, tl.int64), VOCAB, BLOCK)
        peak, _ = unpack(best)
        sums = tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB, BLOCK):
            column = start + tl.arange(0, BLOCK)
            sums += tl.exp(tl.load(own + column, column < VOCAB, -float("inf")).to(tl.float32) - peak)
        mass = peak + tl.log(tl.sum(sums, 0))
        tl.store(scores, tl.load(own + tl.load(tokens + row)).to(tl.float32) - mass)
        for place in range(count):
            logit, token = unpack(best)
            tl.store(scores + 1 + place, logit - mass)
            tl.store(scores + 1 + MOST + place, token.to(tl.float32))
            best = _best_below(own, best, VOCAB, BLOCK)


@triton.jit
def _best_below(own, ceiling, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    best = tl.full([BLOCK], LOWEST, tl.int64)
    for start in range(0, VOCAB, BLOCK):
        column = start + tl.arange(0, BLOCK)
        packed = pack(tl.load(own + column, column < VOCAB, 0.0).to(tl.float32), column)
        best = tl.where((column < VOCAB) & (packed < ceiling), tl.maximum(best, packed), best)
    return tl.max(best, 0)
