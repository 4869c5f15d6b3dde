"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig
from pdspec.layers.causal_lm import CausalLM
from pdspec.models.registry import register_model


@register_model("llama", "LlamaForCausalLM")
class Llama(CausalLM):
    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("hidden_act", "silu")
        config.ignore("sliding_window")  # left over in models that were converted from Mistral
        attention_bias = config.flag("attention_bias")
        return ModelConfig.read(
            config,
            qkv_bias=attention_bias,
            output_bias=attention_bias,
            mlp_bias=config.flag("mlp_bias"),
        )
