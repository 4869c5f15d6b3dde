"""SmolLM3: Llama in which every fourth layer has no position embedding (NoPE)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig, read_layer_types, read_windows
from pdspec.layers.attention import Attention
from pdspec.layers.causal_lm import CausalLM, DecoderLayer
from pdspec.models.registry import register_model


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(ModelConfig):
    uses_rope: tuple[bool, ...]  # for each layer

    IDENTITY = (*ModelConfig.IDENTITY, "uses_rope")


@register_model("smollm3", "SmolLM3ForCausalLM")
class SmolLM3(CausalLM):
    config: SmolLM3Config
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "no_rope_layer_interval": 4,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    @classmethod
    def read_config(cls, config: ConfigReader) -> SmolLM3Config:
        config.require("hidden_act", "silu")
        layers = config.size("num_hidden_layers")

        # Despite its name, `no_rope_layers` has a 1 for each layer that uses RoPE.
        interval = config.size("no_rope_layer_interval")
        listed = config.per_layer("no_rope_layers", (0, 1)) or [(index + 1) % interval for index in range(layers)]
        uses_rope = tuple(bool(entry) for entry in listed)

        has_window = config.flag("use_sliding_window") and bool(config.get("sliding_window"))
        sliding = read_layer_types(config) or [has_window and not rope for rope in uses_rope]

        attention_bias = config.flag("attention_bias")
        return SmolLM3Config.read(
            config,
            read_windows(config, sliding),
            qkv_bias=attention_bias,
            output_bias=attention_bias,
            mlp_bias=config.flag("mlp_bias"),
            uses_rope=uses_rope,
        )

    def build_layer(self, index: int) -> DecoderLayer:
        config = self.config
        rope = config.rope if config.uses_rope[index] else None
        return DecoderLayer(config, Attention(config, config.windows[index], rope))
