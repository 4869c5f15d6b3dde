"""A block drafter's model: Qwen3 layers over the newest token and a run of masks.

Its KV is no layer's own work. Every layer projects the same vector, made from the target's hidden states at a position.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from pdspec.cache.caches import Caches
from pdspec.device.batch import ForwardBatch
from pdspec.layers.attention import Attention
from pdspec.layers.base import StoredNames
from pdspec.layers.causal_lm import CausalLM, DecoderLayer
from pdspec.layers.linear import ReplicatedLinear
from pdspec.layers.norm import Residual, RMSNorm
from pdspec.layers.vocabulary import Embedding, LmHead
from pdspec.spec.block.config import BlockConfig
from pdspec.spec.draft_network import DraftNetwork


class Conditioned(NamedTuple):
    """What follows each node of a beam. Each has one row for each node."""

    logits: Tensor
    confidence: Tensor | None = None  # [nodes, 1]: the logit of the probability that the likeliest child is accepted
    state: Tensor | None = None  # for the node's children


class BlockNetwork(DraftNetwork):
    replays: ClassVar[bool] = True  # whether `run_blocks` computes with the kernels alone
    conditions: bool = False  # whether it has `condition`

    def __init__(
        self, config: BlockConfig, target: CausalLM, build_layer: Callable[..., DecoderLayer] = DecoderLayer
    ) -> None:
        super().__init__(target)
        self.config = config
        layers = config.layers
        if config.own_embedding:
            self.embed_tokens = Embedding(layers.vocab_size, layers.hidden_size)
        if config.own_vocab:
            self.lm_head = LmHead(config.own_vocab, layers.hidden_size)
        self.has_offsets = config.offsets
        self.fc = ReplicatedLinear(len(config.aux_layers) * target.config.hidden_size, layers.hidden_size)
        self.hidden_norm = RMSNorm(layers.hidden_size, layers.eps)
        self._attentions = [Attention(layers, window, layers.rope, stores_alone=True) for window in layers.windows]
        self.layers = nn.ModuleList(build_layer(layers, attention) for attention in self._attentions)
        self.norm = RMSNorm(layers.hidden_size, layers.eps)

    def adapt(self, checkpoint: StoredNames) -> None:
        """speculators keeps these for training."""
        for name in ("t2d", "verifier_lm_head.weight", "verifier_norm.weight"):
            checkpoint.ignore(name)

    def extend(self, batch: ForwardBatch, *aux_hidden_states: Tensor, caches: Caches) -> tuple[()]:
        """Writes the KV of tokens that the target has computed."""
        context = self.hidden_norm(self.fc(self.kernels.join(*aux_hidden_states)))
        for index, attention in enumerate(self._attentions):
            attention.store(context, caches.layer(index, batch))
        return ()

    def run_blocks(self, batch: ForwardBatch, causal_masks: Tensor, *, caches: Caches) -> tuple[Tensor]:
        """The normed hidden state of each row. Under the masks of `batch`, a row sees its whole block."""
        embedded = self.embedding(batch.tokens)
        if self.config.embedding_scale != 1:
            self.kernels.scale(embedded, self.config.embedding_scale)
        residual = Residual(embedded, self.kernels)
        causal_batch = batch._replace(masks=causal_masks)
        for index, (layer, is_causal) in enumerate(zip(self.layers, self.config.causal, strict=True)):
            layer(residual, caches.layer(index, causal_batch if is_causal else batch))
        return (residual.normed(self.norm),)

    def logits(self, hidden: Tensor) -> Tensor:
        """Of rows, before any token in the block is known."""
        logits = self.output(hidden)
        scale = self.config.logit_scale / self.output.scale  # the makers take a target's LM head without its own scale
        if scale != 1:
            self.kernels.scale(logits, scale)
        if softcap := self.config.softcap:
            logits = torch.tanh(logits / softcap) * softcap
        return logits

    def condition(self, logits: Tensor, hidden: Tensor, tokens: Tensor, state: Tensor | None) -> Conditioned:
        """What rows predict after `tokens`. `state` is what their parents left, and None at a root."""
        raise NotImplementedError
