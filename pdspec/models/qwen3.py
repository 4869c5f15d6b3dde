"""Qwen3: Llama with a norm on each head's queries and keys."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig
from pdspec.layers.causal_lm import CausalLM
from pdspec.models.qwen2 import read_qwen_windows
from pdspec.models.registry import register_model


@register_model("qwen3", "Qwen3ForCausalLM")
class Qwen3(CausalLM):
    defaults: ClassVar[Mapping[str, Any]] = {"head_dim": 128}

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("hidden_act", "silu")
        attention_bias = config.flag("attention_bias")
        return ModelConfig.read(
            config,
            read_qwen_windows(config),
            qkv_bias=attention_bias,
            output_bias=attention_bias,
            qk_norm=True,
        )
