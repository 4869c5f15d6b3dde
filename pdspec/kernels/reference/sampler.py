"""The one sampler: the token at a position is the argmax of logit / temperature + noise(seed, position, token).

With Gumbel noise that is an exact sample of the softmax. The noise is a hash with no state, so a sample depends on
nothing that came before it: not on the batch, the worker, or the draft tokens that were rejected on the way.
"""

import torch
from torch import Tensor

from pdspec.device.batch import SamplingTensors

_WORD = 0xFFFFFFFF


def perturb(logits: Tensor, sampling_params: SamplingTensors, ids: Tensor | None = None) -> Tensor:
    """Filtered, scaled and noisy logits; or the logits themselves, in rows whose temperature is 0."""
    logits = logits.float()
    temperature, top_k, top_p, min_p = sampling_params.settings[:, :, None].unbind(1)
    z = (logits - logits.amax(1, keepdim=True)) / torch.where(temperature > 0, temperature, 1)

    # The filters apply in this order. Each keeps all that tie with the last token that it keeps.
    ordered = z.sort(dim=1, descending=True).values
    vocab = z.shape[1]
    kept_by_top_k = torch.where(top_k > 0, top_k, vocab).clamp(max=vocab).long()
    floor = ordered.gather(1, kept_by_top_k - 1)  # [rows, 1]: the lowest z that is kept
    weights = ordered.masked_fill(ordered < floor, -torch.inf).softmax(1)
    mass_before = weights.cumsum(1) - weights
    kept_by_top_p = ((mass_before < top_p) | (top_p >= 1)).sum(1, keepdim=True)
    floor = floor.maximum(ordered.gather(1, (kept_by_top_p - 1).clamp(min=0)))
    floor = floor.maximum(min_p.log())

    if ids is None:
        ids = torch.arange(vocab, device=z.device)
    noise = gumbel(sampling_params.seeds, sampling_params.positions, ids)
    perturbed = (z + noise).masked_fill(z < floor, -torch.inf)
    return torch.where(temperature > 0, perturbed, logits)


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
