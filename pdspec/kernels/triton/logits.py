"""Bias, penalties, masks and logprobs. Every graph holds these, so a row that needs none must cost very little."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pdspec.core.request import MAX_TOP_LOGPROBS
from pdspec.device.batch import LogitsProcessors
from pdspec.kernels.triton.bits import LOWEST, pack, unpack

_CHUNK = 2048
_SCAN = 8192


def adjust(logits: Tensor, processors: LogitsProcessors) -> Tensor:
    rows, vocab = logits.shape
    out = torch.empty_like(logits, dtype=torch.float32)
    _, nodes, words = processors.masks.shape
    _adjust[(rows, triton.cdiv(vocab, _CHUNK))](logits, out, *processors, vocab, nodes, words, _CHUNK)
    return out


@triton.jit(do_not_specialize_on_alignment=["req_indices", "nodes", "masked"])
def _adjust(
    logits, out, req_indices, nodes, masked, penalties, biases, counts, masks, tree_tokens, tree_masks,
    VOCAB: tl.constexpr, NODES: tl.constexpr, WORDS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    live = token < VOCAB
    req_index = tl.load(req_indices + row)
    node = tl.load(nodes + row)
    x = tl.load(logits + row * VOCAB + token, live).to(tl.float32)
    if tl.load(penalties + 4 * req_index) > 0:
        count = tl.load(counts + req_index * VOCAB + token, live)
        path = tl.load(tree_masks + req_index * NODES + node)
        for other in range(1, node + 1):
            is_draft_token = token == tl.load(tree_tokens + req_index * NODES + other)
            on_path = path >> other & 1 != 0
            count += tl.where(is_draft_token & on_path, 2, 0)
        x += tl.load(biases + req_index * VOCAB + token, live)
        repetition = tl.load(penalties + 4 * req_index + 1)
        x = tl.where(count > 0, tl.where(x > 0, x / repetition, x * repetition), x)
        frequency = tl.load(penalties + 4 * req_index + 2)
        presence = tl.load(penalties + 4 * req_index + 3)
        x -= frequency * (count >> 1) + tl.where(count > 1, presence, 0)
    if tl.load(masked + row) != 0:
        word = tl.load(masks + (req_index * NODES + node) * WORDS + token // 32, live)
        x = tl.where(word >> (token % 32) & 1 != 0, x, -float("inf"))
    tl.store(out + row * VOCAB + token, x, live)


def gather_logprobs(logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
    rows, vocab = logits.shape
    scan = min(_SCAN, triton.next_power_of_2(vocab))
    out = logits.new_empty(rows, 1 + 2 * MAX_TOP_LOGPROBS, dtype=torch.float32)
    warps = max(scan // 512, 1)
    _gather_logprobs[(rows,)](logits, tokens, wanted, out, vocab, MAX_TOP_LOGPROBS, scan, num_warps=warps)
    return out


@triton.jit(do_not_specialize_on_alignment=["tokens", "wanted"])
def _gather_logprobs(logits, tokens, wanted, out, VOCAB: tl.constexpr, MOST: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    own = logits + row * VOCAB
    logprobs = out + row * (1 + 2 * MOST)
    count = tl.load(wanted + 2 * row).to(tl.int32)
    if count >= 0:
        # The divisions round correctly, so a temperature of 1 changes no bit.
        temperature = tl.load(wanted + 2 * row + 1)
        best = _best_below(own, tl.full([], 2**63 - 1, tl.int64), VOCAB, BLOCK)
        peak, _ = unpack(best)
        peak = tl.div_rn(peak, temperature)
        sums = tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB, BLOCK):
            column = start + tl.arange(0, BLOCK)
            block = tl.load(own + column, column < VOCAB, -float("inf")).to(tl.float32)
            sums += tl.exp(tl.div_rn(block, temperature) - peak)
        mass = peak + tl.log(tl.sum(sums, 0))
        chosen = tl.load(own + tl.load(tokens + row)).to(tl.float32)
        tl.store(logprobs, tl.div_rn(chosen, temperature) - mass)
        for place in range(count):
            logit, token = unpack(best)
            tl.store(logprobs + 1 + place, tl.div_rn(logit, temperature) - mass)
            tl.store(logprobs + 1 + MOST + place, token.to(tl.float32))
            best = _best_below(own, best, VOCAB, BLOCK)


@triton.jit
def _best_below(own, ceiling, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    best = tl.full([BLOCK], LOWEST, tl.int64)
    for start in range(0, VOCAB, BLOCK):
        column = start + tl.arange(0, BLOCK)
        packed = pack(tl.load(own + column, column < VOCAB, 0.0).to(tl.float32), column)
        best = tl.where((column < VOCAB) & (packed < ceiling), tl.maximum(best, packed), best)
    return tl.max(best, 0)
