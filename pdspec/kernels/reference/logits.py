"""Bias, penalties, masks and logprobs."""

import torch
from torch import Tensor

from pdspec.core.request import MOST_ALTERNATIVES
from pdspec.kernels.interface import Rules


def adjust(logits: Tensor, rules: Rules) -> Tensor:
    penalised = torch.where(rules.penalties[rules.seats, :1] > 0, penalise(logits, rules), logits)
    return torch.where(rules.masked[:, None] > 0, mask(penalised, rules), penalised)


def penalise(logits: Tensor, rules: Rules) -> Tensor:
    _, repetition, frequency, presence = rules.penalties[rules.seats, :, None].unbind(1)
    node = torch.arange(rules.tree_tokens.shape[1], device=logits.device)
    on_path = (rules.tree_masks[rules.seats, rules.nodes, None] & ~1) >> node & 1  # the root is counted already
    counts = rules.counts[rules.seats].scatter_add_(1, rules.tree_tokens[rules.seats], 2 * on_path.int())
    x = logits + rules.biases[rules.seats]
    x = torch.where(counts > 0, torch.where(x > 0, x / repetition, x * repetition), x)
    return x - frequency * (counts >> 1) - presence * (counts > 1)


def mask(logits: Tensor, rules: Rules) -> Tensor:
    bit = torch.arange(32, dtype=torch.int32, device=logits.device)
    allowed = (rules.masks[rules.seats, rules.nodes, :, None] >> bit & 1).flatten(1)[:, : logits.shape[1]]
    return logits.masked_fill(allowed == 0, -torch.inf)


def score(logits: Tensor, tokens: Tensor) -> Tensor:
    logprobs = logits.float().log_softmax(1)
    best, columns = logprobs.topk(MOST_ALTERNATIVES)
    return torch.cat([logprobs.gather(1, tokens[:, None]), best, columns.float()], 1)
