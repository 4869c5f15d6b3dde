"""Granite 3: Llama with constant multipliers on the embedding, attention, each residual update and the logits."""

from dataclasses import dataclass

from torch import Tensor, nn

from pdspec.cache.caches import LayerCache
from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig
from pdspec.core.moe_config import MoeConfig
from pdspec.layers.attention import Attention
from pdspec.layers.causal_lm import CausalLM, DecoderLayer
from pdspec.layers.norm import Residual
from pdspec.models.registry import register_model


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(ModelConfig):
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float  # divides the logits

    IDENTITY = (*ModelConfig.IDENTITY, "embedding_multiplier", "residual_multiplier", "logits_scaling")


class GraniteLayer(DecoderLayer):
    def __init__(self, config: GraniteConfig, mlp: nn.Module | None = None, mlp_name: str = "mlp") -> None:
        super().__init__(config, Attention(config, window=0, rope=config.rope), mlp, mlp_name)
        self._multiplier = config.residual_multiplier

    def forward(self, residual: Residual, cache: LayerCache) -> None:
        x = residual.normed(self.input_layernorm)
        update = self.self_attn(x, cache)
        residual.add(self.kernels.scale(update, self._multiplier))

        x = residual.normed(self.post_attention_layernorm)
        update = self.feed_forward(x, cache)
        residual.add(self.kernels.scale(update, self._multiplier))


@register_model("granite", "GraniteForCausalLM")
class Granite(CausalLM):
    config: GraniteConfig

    def __init__(self, config: GraniteConfig) -> None:
        super().__init__(config, logit_scale=1 / config.logits_scaling)

    @classmethod
    def read_config(cls, config: ConfigReader) -> GraniteConfig:
        return read_granite(config)

    def build_layer(self, index: int) -> GraniteLayer:
        return GraniteLayer(self.config)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.kernels.scale(super().embed(tokens), self.config.embedding_multiplier)


def read_granite(config: ConfigReader, moe: MoeConfig | None = None) -> GraniteConfig:
    config.require("hidden_act", "silu")
    attention_bias = config.flag("attention_bias")
    return GraniteConfig.read(
        config,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        mlp_bias=config.flag("mlp_bias"),
        attention_scale=config.number("attention_multiplier", 1),
        embedding_multiplier=config.number("embedding_multiplier", 1),
        residual_multiplier=config.number("residual_multiplier", 1),
        logits_scaling=config.number("logits_scaling", 1),
        moe=moe,
    )
