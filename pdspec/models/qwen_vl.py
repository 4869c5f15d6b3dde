"""Qwen2.5-VL and Qwen3-VL: the text families with M-RoPE, beside the towers of vision/towers/qwen.py."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import ModelConfig, nested_text_config
from pdspec.core.rope_config import with_mrope
from pdspec.layers.base import StoredNames
from pdspec.layers.experts import FUSED, FUSED_DOWN
from pdspec.models.qwen2 import Qwen2
from pdspec.models.qwen3 import Qwen3
from pdspec.models.qwen3_moe import Qwen3Moe
from pdspec.models.registry import register_model
from pdspec.quant.interface import TensorSpec

_QWEN3_SECTION = (24, 20, 20)


@register_model("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration")
class Qwen25Vl(Qwen2):
    defaults: ClassVar[Mapping[str, Any]] = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_position_embeddings": 32768}

    @classmethod
    def text_config(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        text = nested_text_config(raw, "qwen2_5_vl")
        if ConfigReader(raw).section("text_config").get("tie_word_embeddings"):  # for this family, either says so
            text["tie_word_embeddings"] = True
        return with_mrope(text, (16, 24, 24), interleaved=False)

    def adapt(self, checkpoint: StoredNames) -> None:
        checkpoint.rename(text_name)
        super().adapt(checkpoint)


@register_model("qwen3_vl", "Qwen3VLForConditionalGeneration")
class Qwen3Vl(Qwen3):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen3.defaults, "rope_theta": 5e5}

    @classmethod
    def text_config(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        text = nested_text_config(raw, "qwen3_vl")
        return with_mrope(text, _QWEN3_SECTION, interleaved=True)

    def adapt(self, checkpoint: StoredNames) -> None:
        checkpoint.rename(text_name)
        super().adapt(checkpoint)


@register_model("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration")
class Qwen3VlMoe(Qwen3Moe):
    defaults: ClassVar[Mapping[str, Any]] = {"rope_theta": 5e5, "norm_topk_prob": True}

    @classmethod
    def text_config(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        text = nested_text_config(raw, "qwen3_vl_moe")
        return with_mrope(text, _QWEN3_SECTION, interleaved=True)

    @classmethod
    def read_config(cls, config: ConfigReader) -> ModelConfig:
        config.require("norm_topk_prob", True)
        return super().read_config(config)

    def adapt(self, checkpoint: StoredNames) -> None:
        checkpoint.rename(text_name)
        super().adapt(checkpoint)

    @classmethod
    def is_transposed(
        cls, config: ModelConfig, specs: Mapping[str, TensorSpec], experts: str, tensor: str | None
    ) -> bool:
        """The published checkpoints have each expert's inputs first, and their scales too. transformers reads both."""
        gate_up, down = (specs.get(f"{experts}.{module}") for module in (FUSED, FUSED_DOWN))
        if not gate_up or not down:
            return False
        return gate_up.shape[1:2] == down.shape[2:] == (config.hidden_size,)


def text_name(name: str) -> str | None:
    """A multimodal checkpoint's tensor, as a text-only checkpoint names it."""
    if name.removeprefix("model.").startswith("visual."):
        return None
    return name.replace("model.language_model.", "model.")
