"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig, read_layer_types, read_windows
from pdspec.layers.causal_lm import CausalLM
from pdspec.models.registry import register_model


@register_model("qwen2", "Qwen2ForCausalLM")
class Qwen2(CausalLM):
    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("hidden_act", "silu")
        return ModelConfig.read(config, read_qwen_windows(config), qkv_bias=True)


def read_qwen_windows(config: ConfigReader) -> list[int]:
    """With `use_sliding_window`, the layers from `max_window_layers` on slide, unless `layer_types` says otherwise."""
    layers = config.size("num_hidden_layers")
    sliding = read_layer_types(config)
    if not config.flag("use_sliding_window"):
        sliding = [False] * layers
    elif sliding is None:
        first = config.size("max_window_layers", 28, least=0)
        sliding = [index >= first for index in range(layers)]
    return read_windows(config, sliding)
