"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in every other layer."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig, read_layer_types, read_windows
from pdspec.kernels.matrix import CLAMP, CLAMPED_SLOPE
from pdspec.layers.experts import ExpertStyle
from pdspec.layers.moe import MoeStyle
from pdspec.layers.moe_lm import MoeLM
from pdspec.models.mixtral import read_uniform_moe
from pdspec.models.registry import register_model


@register_model("gpt_oss", "GptOssForCausalLM")
class GptOss(MoeLM):
    style = MoeStyle(
        router="router",
        router_bias=True,
        experts=ExpertStyle(gate="clamped_swiglu", bias=True, interleaved=True),
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "sliding_window": 128,
    }

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("hidden_act", "silu")
        config.require("swiglu_limit", CLAMP)
        config.require("swiglu_alpha", CLAMPED_SLOPE)
        moe = read_uniform_moe(config)
        config.require("experts_per_token", moe.routing.top_k)  # a second name for it
        sliding = read_layer_types(config) or [index % 2 == 0 for index in range(config.size("num_hidden_layers"))]
        attention_bias = config.flag("attention_bias", True)
        return ModelConfig.read(
            config,
            read_windows(config, sliding),
            qkv_bias=attention_bias,
            output_bias=attention_bias,
            sinks=True,
            moe=moe,
        )
