"""What every family shares: an embedding, a stack of decoder layers, a final norm and an LM head."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, cast

from torch import Tensor, nn

from pdspec.cache.caches import Caches, LayerCache
from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig
from pdspec.device.batch import ForwardBatch
from pdspec.layers.attention import Attention
from pdspec.layers.base import Layer, Network, StoredNames
from pdspec.layers.latent_attention import LatentAttention
from pdspec.layers.mlp import GatedMLP
from pdspec.layers.moe import SparseMoe
from pdspec.layers.mtp_layout import MtpLayout
from pdspec.layers.norm import Residual, RMSNorm
from pdspec.layers.vocabulary import Embedding, LmHead, TiedLmHead

_EMBEDDING_PATH = "model.embed_tokens"
EMBEDDING = f"{_EMBEDDING_PATH}.weight"
LM_HEAD = "lm_head.weight"


class DecoderLayer(Layer):
    """Llama's: a norm and attention, then a norm and an MLP."""

    self_attn: nn.Module  # unless `attention_name` is another

    def __init__(
        self,
        config: ModelConfig,
        attention: nn.Module,
        mlp: nn.Module | None = None,
        mlp_name: str = "mlp",
        attention_name: str = "self_attn",
        norm_offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.eps, norm_offset)
        self._attention = self.adopt(attention_name, attention)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.eps, norm_offset)
        self._mlp = self.adopt(mlp_name, mlp or GatedMLP(config))

    def forward(self, residual: Residual, cache: LayerCache) -> None:
        x = residual.normed(self.input_layernorm)
        residual.add(self._attention.module(x, cache))
        x = residual.normed(self.post_attention_layernorm)
        residual.add(self.feed_forward(x, cache))

    def store(self, x: Tensor, cache: LayerCache) -> None:
        """Only writes the KV that `forward` would, for a residual of `x`."""
        cast(Attention | LatentAttention, self._attention.module).store(self.input_layernorm(x), cache)

    def feed_forward(self, x: Tensor, cache: LayerCache) -> Tensor:
        mlp = self._mlp.module
        update: Tensor = mlp(x, cache) if isinstance(mlp, SparseMoe) else mlp(x)
        return update


class _Decoder(nn.Module):
    """It holds what a checkpoint keeps under `model.`."""

    def __init__(self, embedding: Embedding, layers: Iterable[nn.Module], norm: RMSNorm) -> None:
        super().__init__()
        self.embed_tokens = embedding
        self.layers = nn.ModuleList(layers)
        self.norm = norm


class CausalLM(Network):
    """A family is a subclass that reads its config and builds its layers. Its modules have the checkpoint's names."""

    __call__: Callable[..., tuple[Tensor, ...]]  # type: ignore[assignment]
    defaults: ClassVar[Mapping[str, Any]] = {}  # for keys that its config.json may leave out
    mtp: ClassVar[MtpLayout | None] = None  # for a family whose checkpoints may hold an MTP layer

    def __init__(self, config: ModelConfig, norm_offset: float = 0.0, logit_scale: float = 1.0) -> None:
        super().__init__()
        self.config = config
        embedding = Embedding(config.vocab_size, config.hidden_size)
        layers = [self.build_layer(index) for index in range(config.layers)]
        self.model = _Decoder(embedding, layers, RMSNorm(config.hidden_size, config.eps, norm_offset))
        self.lm_head = LmHead(config.vocab_size, config.hidden_size, logit_scale)
        if config.tied_head:
            self.lm_head = TiedLmHead(embedding, _EMBEDDING_PATH, config.vocab_size, config.hidden_size, logit_scale)

    @classmethod
    def text_config(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        """The part of config.json that describes the language model."""
        return raw

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        raise NotImplementedError

    def build_layer(self, index: int) -> nn.Module:
        """A module that is called with a Residual and a LayerCache."""
        config = self.config
        return DecoderLayer(config, Attention(config, config.windows[index], config.rope))

    @classmethod
    def build_mtp_layer(cls, config: ModelConfig) -> DecoderLayer:
        """The decoder layer inside an MTP layer. `config` is that layer's own."""
        return DecoderLayer(config, Attention(config, 0, config.rope))

    @classmethod
    def adapt_layers(cls, network: Network, config: ModelConfig, checkpoint: StoredNames) -> None:
        """The part of `adapt` that holds for any `network` with this family's decoder layers."""

    def adapt(self, checkpoint: StoredNames) -> None:
        """As in transformers, a head that is stored and differs from the embedding is used, though it is tied."""
        stored = {name for name in checkpoint.names if name.startswith("lm_head.")}  # a quantised one has several
        if not self.config.tied_head or not stored:
            return
        if EMBEDDING not in checkpoint.names:
            checkpoint.rename(lambda name: EMBEDDING if name == LM_HEAD else name)
        elif stored == {LM_HEAD} and checkpoint.same(EMBEDDING, LM_HEAD):
            checkpoint.ignore(LM_HEAD)
        else:
            self.lm_head = LmHead(self.config.vocab_size, self.config.hidden_size, self.lm_head.scale)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.model.embed_tokens(tokens)

    def forward(
        self, batch: ForwardBatch, *deepstack: Tensor, caches: Caches, aux_layers: Sequence[int] = ()
    ) -> tuple[Tensor, ...]:
        """Each [tokens, hidden_size]: the hidden states after the final norm, then the auxiliary hidden states.

        Those are the residual as it enters each of `aux_layers`, in rising order. The final norm counts as a layer.
        Each of `deepstack` has image features to add after one of the first layers, and zeros for text.
        """
        embeddings = self.embed(batch.tokens) if batch.embeddings is None else batch.embeddings
        residual = Residual(embeddings, self.kernels)
        for index, layer in enumerate(self.model.layers):
            if index in aux_layers:
                residual.snapshot()
            layer(residual, caches.layer(index, batch))
            if index < len(deepstack):
                residual.add(deepstack[index])
        if self.config.layers in aux_layers:
            residual.snapshot()
        hidden = residual.normed(self.model.norm)
        return hidden, *residual.snapshots

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)
