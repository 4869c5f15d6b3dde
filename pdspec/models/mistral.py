"""Mistral: Llama with one sliding window for all layers, or none."""

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig, read_windows
from pdspec.layers.causal_lm import CausalLM
from pdspec.models.ministral import Ministral
from pdspec.models.registry import register_model


@register_model("mistral", "MistralForCausalLM")
class Mistral(CausalLM):
    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        if config.get("layer_types"):  # Ministral was published under this model_type
            return Ministral.read_config(config)
        config.require("hidden_act", "silu")
        sliding = [True] * config.size("num_hidden_layers")
        return ModelConfig.read(config, read_windows(config, sliding))
