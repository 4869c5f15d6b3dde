"""The EAGLE heads: one decoder layer over the next token's embedding and a feature.

Row i takes token i + 1 and the target's feature i, at position i, and predicts token i + 2. A guessed row takes its
parent's hidden state in place of the target's feature.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from pdspec.core.errors import ConfigError
from pdspec.kernels.interface import Kernels, KvCache, Rows
from pdspec.layers.causal_lm import Decoder
from pdspec.layers.linear import Attention, Loader, Mlp, Output
from pdspec.layers.rope import rope_table
from pdspec.loader.checkpoint import Weights
from pdspec.spec.drafters.eagle.config import HeadConfig


class Head(ABC):
    output: Output
    ids: Tensor | None = None  # int32: the target's token for each logit, where the vocabulary is reduced

    def __init__(self, config: HeadConfig, load: Loader, target: Decoder, positions: int, inputs: int) -> None:
        layer, prefix = config.layer, config.prefix
        self._config, self._kernels, self._eps = config, load.kernels, layer.eps
        self._embedding = target.embedding
        if config.own_embedding:
            self._embedding = load.matrix("embed_tokens", layer.vocab_size, layer.width)
        table = rope_table(layer.rope, layer.head_dim, positions).to(load.kernels.device)
        self._attention = Attention(load, f"{prefix}.self_attn", layer, table, 0, inputs)
        self._mlp_norm = load.norm(f"{prefix}.post_attention_layernorm", layer.width)
        self._mlp = Mlp(load, f"{prefix}.mlp", layer)

    @abstractmethod
    def absorb(self, rows: Rows, *features: Tensor, kv: KvCache) -> tuple[Tensor]:
        """The hidden states of rows that the target has computed."""

    @abstractmethod
    def advance(self, rows: Rows, parents: Tensor, *, kv: KvCache) -> tuple[Tensor]:
        """The hidden states of guessed rows."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    def _layer(self, x: Tensor, stream: Tensor, rows: Rows, kv: KvCache) -> tuple[Tensor]:
        k = self._kernels
        update = self._mlp(k.rms_norm(stream, self._mlp_norm, self._eps, add=self._attention(x, rows, kv)))
        return (k.add(stream, update),)

    def _reduce_vocabulary(self, ids: Tensor, source: str) -> Tensor:
        vocab = self._config.layer.vocab_size
        if ids.min() < 0 or ids.max() >= vocab or len(ids.unique()) < len(ids):
            raise ConfigError(f"{source} must give distinct target ids from 0 to {vocab - 1}")
        self.ids = ids.to(self._kernels.device, torch.int32)
        return self.ids


class Eagle(Head):
    """EAGLE-1 and 2. It has no norm before attention or at the end, and uses the target's output head."""

    def __init__(
        self,
        config: HeadConfig,
        weights: Weights,
        kernels: Kernels,
        target: Decoder,
        positions: int,
        ids: Tensor | None,
    ) -> None:
        load, width = Loader(weights, kernels), config.layer.width
        super().__init__(config, load, target, positions, width)
        self._fc = load.matrix("fc", width, 2 * width, config.fc_bias)
        self.output = target.head
        if ids is not None:
            kept = self._reduce_vocabulary(ids, "--speculative-token-map").long()
            self.output = Output.of_whole(target.head.weights_of(kept).to(weights.dtype), kernels)

    def absorb(self, rows: Rows, *features: Tensor, kv: KvCache) -> tuple[Tensor]:
        return self.advance(rows, features[0], kv=kv)

    def advance(self, rows: Rows, parents: Tensor, *, kv: KvCache) -> tuple[Tensor]:
        k = self._kernels
        x = k.linear(k.join(k.embed(self._embedding, rows.tokens), parents), self._fc)
        return self._layer(x, x, rows, kv)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(hidden)


class Eagle3(Head):
    def __init__(self, config: HeadConfig, weights: Weights, kernels: Kernels, target: Decoder, positions: int) -> None:
        load, width, feature = Loader(weights, kernels), config.layer.width, target.config.width
        self._fc = load.matrix("fc", width, 3 * feature)
        super().__init__(config, load, target, positions, 2 * width)
        self._each_norm = [load.norm(f"fc_norm.{i}", feature) for i in range(3) if config.norm_each]
        self._joined_norm = load.norm("input_norm", 3 * feature) if config.norm_joined else None
        self._token_norm = load.norm(f"{config.prefix}.input_layernorm", width)
        self._feature_norm = load.norm(f"{config.prefix}.hidden_norm", width)
        self._norm = load.norm("norm", width)
        self.output = target.head
        if config.own_vocab:
            self.output = load.output("lm_head", config.own_vocab, width)
        weights.ignore("t2d")
        if self.output.outputs < target.config.vocab_size or "d2t" in weights.names:
            offsets = weights.take("d2t", self.output.outputs, dtype=torch.int64)
            self._reduce_vocabulary(torch.arange(len(offsets)) + offsets, "the draft's d2t, which holds offsets,")

    def absorb(self, rows: Rows, *features: Tensor, kv: KvCache) -> tuple[Tensor]:
        k = self._kernels
        if self._each_norm:
            features = tuple(k.rms_norm(x, norm, self._eps) for x, norm in zip(features, self._each_norm, strict=True))
        joined = k.join(*features)
        if self._joined_norm is not None:
            joined = k.rms_norm(joined, self._joined_norm, self._eps)
        return self._run(rows, k.linear(joined, self._fc), kv)

    def advance(self, rows: Rows, parents: Tensor, *, kv: KvCache) -> tuple[Tensor]:
        k = self._kernels
        return self._run(rows, k.rms_norm(parents, self._norm, self._eps) if self._config.norm_output else parents, kv)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(self._kernels.rms_norm(hidden, self._norm, self._eps))

    def _run(self, rows: Rows, feature: Tensor, kv: KvCache) -> tuple[Tensor]:
        """Uses up `feature`, which may become the residual stream."""
        k = self._kernels
        normed = k.rms_norm(feature, self._feature_norm, self._eps)
        x = k.join(k.rms_norm(k.embed(self._embedding, rows.tokens), self._token_norm, self._eps), normed)
        return self._layer(x, normed if self._config.norm_before_residual else feature, rows, kv)
