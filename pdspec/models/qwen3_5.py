"""Qwen3.5: Qwen3-Next's layers with M-RoPE, dense or with experts. Its tower is in vision/towers/qwen.py."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig, nested_text_config
from pdspec.core.rope_config import with_mrope, without_mrope
from pdspec.layers.base import StoredNames
from pdspec.layers.hybrid_lm import HybridLM
from pdspec.models.qwen2_moe import read_qwen_moe
from pdspec.models.qwen_vl import text_name
from pdspec.models.registry import register_model


@register_model("qwen3_5", "Qwen3_5ForConditionalGeneration")
@register_model("qwen3_5_text", "Qwen3_5ForCausalLM")
class Qwen35(HybridLM):
    interleaved = False
    text_type: ClassVar[str] = "qwen3_5_text"

    @classmethod
    def text_config(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        text = nested_text_config(raw, cls.text_type)
        if raw.get("vision_config"):
            return with_mrope(text, (11, 11, 10), interleaved=True)
        return without_mrope(text)

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        return cls.read_hybrid(config, moe=None)

    def adapt(self, checkpoint: StoredNames) -> None:
        checkpoint.rename(text_name)
        super().adapt(checkpoint)


@register_model("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")
@register_model("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")
class Qwen35Moe(Qwen35):
    text_type = "qwen3_5_moe_text"
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen35.defaults, "intermediate_size": 1}  # no layer has a plain MLP

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("norm_topk_prob", True)
        moe = read_qwen_moe(config, shared_size=config.size("shared_expert_intermediate_size"))
        return cls.read_hybrid(config, moe)
