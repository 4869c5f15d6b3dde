"""GLM-4.5: DeepSeek-V3's experts under grouped-query attention, with RoPE on part of each head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig
from pdspec.core.rope_config import read_partial_rope
from pdspec.layers.moe_lm import MoeLM
from pdspec.models.deepseek import DEEPSEEK_MTP, read_deepseek_moe, read_sigmoid_routing
from pdspec.models.registry import register_model


@register_model("glm4_moe", "Glm4MoeForCausalLM")
class Glm4Moe(MoeLM):
    mtp = DEEPSEEK_MTP
    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
    }

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("hidden_act", "silu")
        return ModelConfig.read(
            config,
            rope=read_partial_rope(config),
            qkv_bias=config.flag("attention_bias"),
            qk_norm=config.flag("use_qk_norm"),
            moe=read_deepseek_moe(config, read_sigmoid_routing(config)),
        )
