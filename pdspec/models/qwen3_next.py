"""Qwen3-Next: a hybrid with experts, and a shared one."""

import dataclasses

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig
from pdspec.layers.hybrid_lm import QWEN_MTP, HybridLM
from pdspec.models.qwen2_moe import read_qwen_moe
from pdspec.models.registry import register_model


@register_model("qwen3_next", "Qwen3NextForCausalLM")
class Qwen3Next(HybridLM):
    interleaved = True
    mtp = dataclasses.replace(QWEN_MTP, implied=True)

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        moe = read_qwen_moe(config, shared_size=config.size("shared_expert_intermediate_size"))
        return cls.read_hybrid(config, moe)
