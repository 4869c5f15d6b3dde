"""Ministral: Mistral with a sliding window on some layers, and full attention on the others."""

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig, read_layer_types, read_windows
from pdspec.layers.causal_lm import CausalLM
from pdspec.models.registry import register_model


@register_model("ministral", "MinistralForCausalLM")
class Ministral(CausalLM):
    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("hidden_act", "silu")
        sliding = read_layer_types(config) or [True] * config.size("num_hidden_layers")
        return ModelConfig.read(config, read_windows(config, sliding))
