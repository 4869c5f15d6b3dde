"""Bias, penalties, masks and logprobs."""

import torch
from torch import Tensor

from pdspec.core.request import MAX_TOP_LOGPROBS
from pdspec.device.batch import LogitsProcessors


def adjust(logits: Tensor, processors: LogitsProcessors) -> Tensor:
    has_penalties = processors.penalties[processors.req_indices, :1] > 0  # [rows, 1]
    penalised = torch.where(has_penalties, penalise(logits, processors), logits)
    has_mask = processors.masked[:, None] > 0
    return torch.where(has_mask, mask(penalised, processors), penalised)


def penalise(logits: Tensor, processors: LogitsProcessors) -> Tensor:
    req_indices = processors.req_indices
    _, repetition, frequency, presence = processors.penalties[req_indices, :, None].unbind(1)

    # The draft tokens on the path to a row's node count as output. The root is counted already.
    path = processors.tree_masks[req_indices, processors.nodes, None] & ~1
    node = torch.arange(processors.tree_tokens.shape[1], device=logits.device)
    on_path = path >> node & 1  # [rows, nodes]
    counts = processors.counts[req_indices]  # [rows, vocab]
    counts.scatter_add_(1, processors.tree_tokens[req_indices], 2 * on_path.int())

    x = logits + processors.biases[req_indices]
    repeated = torch.where(x > 0, x / repetition, x * repetition)
    x = torch.where(counts > 0, repeated, x)
    return x - frequency * (counts >> 1) - presence * (counts > 1)


def mask(logits: Tensor, processors: LogitsProcessors) -> Tensor:
    words = processors.masks[processors.req_indices, processors.nodes]  # [rows, words]
    bit = torch.arange(32, dtype=torch.int32, device=logits.device)
    allowed = (words[:, :, None] >> bit & 1).flatten(1)
    return logits.masked_fill(allowed[:, : logits.shape[1]] == 0, -torch.inf)


def gather_logprobs(logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
    temperatures = wanted[:, 1:]  # [rows, 1]
    logprobs = (logits.float() / temperatures).log_softmax(1)
    best, columns = logprobs.topk(MAX_TOP_LOGPROBS)
    return torch.cat([logprobs.gather(1, tokens[:, None]), best, columns.float()], 1)
