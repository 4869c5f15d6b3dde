"""Gemma 3, for text: five sliding layers to each full one, and a norm on both sides of attention and the MLP."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from pdspec.cache.caches import LayerCache
from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import FULL_ATTENTION, SLIDING_ATTENTION, ModelConfig, read_layer_types, read_windows
from pdspec.core.rope_config import RopeConfig, parse_rope
from pdspec.layers.attention import Attention
from pdspec.layers.base import Layer, Source, StoredNames
from pdspec.layers.causal_lm import CausalLM
from pdspec.layers.mlp import GatedMLP
from pdspec.layers.norm import Residual, RMSNorm
from pdspec.models.registry import register_model

_NORM_OFFSET = 1.0  # every norm multiplies by 1 + weight


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(ModelConfig):
    local_rope: RopeConfig  # of the sliding layers

    IDENTITY = (*ModelConfig.IDENTITY, "local_rope")


class Gemma3Layer(Layer):
    def __init__(self, config: Gemma3Config, window: int) -> None:
        super().__init__()
        rope = config.local_rope if window else config.rope
        self.input_layernorm = RMSNorm(config.hidden_size, config.eps, _NORM_OFFSET)
        self.self_attn = Attention(config, window, rope, norm_offset=_NORM_OFFSET)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.eps, _NORM_OFFSET)
        self.pre_feedforward_layernorm = RMSNorm(config.hidden_size, config.eps, _NORM_OFFSET)
        self.mlp = GatedMLP(config, "gelu_tanh")
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.eps, _NORM_OFFSET)

    def forward(self, residual: Residual, cache: LayerCache) -> None:
        x = residual.normed(self.input_layernorm)
        update = self.self_attn(x, cache)
        residual.add(self.post_attention_layernorm(update))

        x = residual.normed(self.pre_feedforward_layernorm)
        update = self.mlp(x)
        residual.add(self.post_feedforward_layernorm(update))


@register_model("gemma3", "Gemma3ForConditionalGeneration")  # its vision tower is not loaded
@register_model("gemma3_text", "Gemma3ForCausalLM")
class Gemma3(CausalLM):
    config: Gemma3Config
    defaults: ClassVar[Mapping[str, Any]] = {
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
        "vocab_size": 262208,
    }

    def __init__(self, config: Gemma3Config) -> None:
        super().__init__(config, norm_offset=_NORM_OFFSET)

    @classmethod
    def text_config(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        if "text_config" not in raw:
            return raw
        outer = {"model_type": "gemma3_text", "tie_word_embeddings": raw.get("tie_word_embeddings")}
        return ConfigReader(raw).section("text_config") | outer

    @classmethod
    def read_config(cls, config: ConfigReader) -> Gemma3Config:
        config.require("hidden_activation", "gelu_pytorch_tanh")
        config.ignore("hidden_act")

        pattern = config.size("sliding_window_pattern")
        layers = config.size("num_hidden_layers")
        sliding = read_layer_types(config) or [(index + 1) % pattern != 0 for index in range(layers)]
        windows = read_windows(config, sliding)
        if any(sliding) and not any(windows):
            raise ConfigError("config.json: Gemma 3's sliding layers need a sliding_window")

        by_layer_type = ConfigReader(config.section("rope_parameters"))
        full = by_layer_type.section(FULL_ATTENTION) | config.section("rope_scaling")
        local = by_layer_type.section(SLIDING_ATTENTION)
        by_layer_type.finish()

        attention_bias = config.flag("attention_bias")
        return Gemma3Config.read(
            config,
            windows,
            rope=parse_rope(full, config.number("rope_theta"), config),
            local_rope=parse_rope(local, config.number("rope_local_base_freq"), config),
            qkv_bias=attention_bias,
            output_bias=attention_bias,
            qk_norm=True,
            attention_scale=config.number("query_pre_attn_scalar") ** -0.5,
        )

    def build_layer(self, index: int) -> Gemma3Layer:
        return Gemma3Layer(self.config, self.config.windows[index])

    def adapt(self, checkpoint: StoredNames) -> None:
        checkpoint.rename(_text_name)
        super().adapt(checkpoint)

    def load(self, path: str, source: Source) -> None:
        # transformers rounds this to the weights' type, which in bfloat16 moves it by up to 0.4%.
        self._embedding_scale = torch.tensor(self.config.hidden_size**0.5, dtype=source.placement.dtype).item()

    def embed(self, tokens: Tensor) -> Tensor:
        return self.kernels.scale(super().embed(tokens), self._embedding_scale)


def _text_name(name: str) -> str | None:
    """A multimodal checkpoint's tensor, as a text-only checkpoint names it."""
    if name.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector.")):
        return None
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")
