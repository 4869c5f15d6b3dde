"""Ranks a draft model's logits."""

import torch
from torch import Tensor

from pdspec.device.batch import SamplingTensors
from pdspec.kernels.interface import Kernels


class Ranking:
    """It never chooses an image's placeholder, which a draft may have learnt to expect after another."""

    def __init__(self, kernels: Kernels, k: int, token_ids: Tensor | None, placeholder: int | None) -> None:
        """For a reduced vocabulary, `token_ids` gives the target's token for each column."""
        self._kernels = kernels
        self._k = k
        self._token_ids = token_ids
        self._placeholder = placeholder

    def __call__(self, logits: Tensor, sampling_params: SamplingTensors) -> tuple[Tensor, Tensor]:
        """The top-k tokens of each row, and their logprobs. It may change `logits`."""
        if self._placeholder is not None:
            self._rule_out(self._placeholder, logits)
        return self._kernels.topk(logits, sampling_params, self._k, self._token_ids)

    def _rule_out(self, token: int, logits: Tensor) -> None:
        if self._token_ids is None:
            logits[:, token : token + 1].fill_(-torch.inf)  # a draft's vocabulary may end before it
        else:
            logits.masked_fill_(self._token_ids == token, -torch.inf)
