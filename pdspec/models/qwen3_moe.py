"""Qwen3-MoE: Qwen3 with experts."""

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig, read_windows
from pdspec.layers.moe_lm import MoeLM
from pdspec.models.qwen2_moe import read_qwen_moe
from pdspec.models.registry import register_model


@register_model("qwen3_moe", "Qwen3MoeForCausalLM")
class Qwen3Moe(MoeLM):
    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("hidden_act", "silu")
        config.require("use_qk_norm", True)  # Qwen3-Coder spells out what the family always does
        attention_bias = config.flag("attention_bias")
        sliding = [config.flag("use_sliding_window")] * config.size("num_hidden_layers")
        return ModelConfig.read(
            config,
            read_windows(config, sliding),
            qkv_bias=attention_bias,
            output_bias=attention_bias,
            qk_norm=True,
            moe=read_qwen_moe(config),
        )
