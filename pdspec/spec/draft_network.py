"""A draft model that reads its target's hidden states, and its vocabulary."""

import torch
from torch import Tensor

from pdspec.core.errors import ConfigError
from pdspec.layers.base import Borrowed, Network, Placement, Source
from pdspec.layers.causal_lm import CausalLM
from pdspec.layers.vocabulary import Embedding, LmHead, ReducedLmHead
from pdspec.quant.interface import StoredTensor


class DraftNetwork(Network):
    """It borrows the target's embedding and LM head, unless it is given its own."""

    def __init__(self, target: CausalLM) -> None:
        super().__init__()
        self.token_ids: Tensor | None = None  # int32: the target's token for each logit, in a reduced vocabulary
        self.has_offsets = False  # whether the checkpoint's d2t gives those
        self._target = Borrowed(target)
        self.embed_tokens: Embedding | None = None
        self.lm_head: LmHead | None = None
        self.reduced_head: LmHead | None = None

    @property
    def embedding(self) -> Embedding:
        return self.embed_tokens or self._target.module.model.embed_tokens

    @property
    def output(self) -> LmHead:
        return self.reduced_head or self._full_head()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(hidden)

    def reduce_vocabulary(self, token_map: Tensor, source: str = "--speculative-token-map") -> None:
        self.token_ids = self._check_token_ids(token_map, source)
        self.reduced_head = ReducedLmHead(self._full_head, token_map)

    def copy_head(self) -> None:
        """Takes a copy of the LM head that it would borrow, to quantise like its own weights."""
        self.reduced_head = ReducedLmHead(self._full_head, torch.arange(self._full_head().vocab_size))

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        return {"d2t": StoredTensor((self.output.vocab_size,), raw=True)} if self.has_offsets else {}

    def load(self, path: str, source: Source) -> None:
        if self.has_offsets:
            offsets = source.checkpoint.take("d2t", self.output.vocab_size, dtype=torch.int64)
            ids = torch.arange(len(offsets)) + offsets
            self.token_ids = self._check_token_ids(ids, "the draft's d2t, which holds offsets,")
        if self.token_ids is not None:
            self.token_ids = self.token_ids.to(self.kernels.device)

    def _full_head(self) -> LmHead:
        return self.lm_head or self._target.module.lm_head

    def _check_token_ids(self, ids: Tensor, source: str) -> Tensor:
        vocab_size = self._target.module.config.vocab_size
        if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < len(ids):
            raise ConfigError(f"{source} must give distinct target ids from 0 to {vocab_size - 1}")
        return ids.int()
