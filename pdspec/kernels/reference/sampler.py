"""The one sampler: the token at a position is the argmax of logit / temperature + noise(seed, position, token).

With Gumbel noise that is an exact draw from the softmax. The noise is a hash rather than a stream, so a draw depends
on nothing that came before it: not on the batch, the worker, or the guesses that were rejected on the way.
"""

import torch
from torch import Tensor

from pdspec.kernels.interface import Draws

_WORD = 0xFFFFFFFF


def perturb(logits: Tensor, draws: Draws, ids: Tensor | None = None) -> Tensor:
    """Filtered, scaled and noisy logits; or the logits themselves, in rows whose temperature is 0."""
    logits = logits.float()
    temperature, top_k, top_p, min_p = draws.settings[:, :, None].unbind(1)
    z = (logits - logits.amax(1, keepdim=True)) / torch.where(temperature > 0, temperature, 1)

    # The filters apply in this order. Each keeps all that tie with the last token that it keeps.
    ordered = z.sort(dim=1, descending=True).values
    vocab = z.shape[1]
    floor = ordered.gather(1, torch.where(top_k > 0, top_k, vocab).clamp(max=vocab).long() - 1)
    weights = ordered.masked_fill(ordered < floor, -torch.inf).softmax(1)
    kept = ((weights.cumsum(1) - weights < top_p) | (top_p >= 1)).sum(1, keepdim=True)
    floor = floor.maximum(ordered.gather(1, (kept - 1).clamp(min=0))).maximum(min_p.log())

    noise = gumbel(draws.seeds, draws.positions, torch.arange(vocab, device=z.device) if ids is None else ids)
    return torch.where(temperature > 0, (z + noise).masked_fill(z < floor, -torch.inf), logits)


def gumbel(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """[rows, tokens] of standard Gumbel noise."""
    inner = _mix(_mix(seeds ^ 0x9E3779B9) + positions)[:, None]
    outer = _mix(_mix((seeds[:, None] >> 32) + inner))
    bits = _mix(_mix(tokens + inner) ^ outer)
    uniform = ((bits >> 1).float() + 0.5) * float.fromhex("0x1.fffffep-32")
    return -torch.log(-torch.log1p(-uniform))


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on the low word of int64."""
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16
