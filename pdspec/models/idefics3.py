"""SmolVLM and Idefics3: a Llama, beside the tower of vision/towers/idefics3.py."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pdspec.core.config_reader import ConfigReader
from pdspec.core.model_config import nested_text_config
from pdspec.layers.base import StoredNames
from pdspec.models.llama import Llama
from pdspec.models.registry import register_model


@register_model("idefics3", "Idefics3ForConditionalGeneration")
class Idefics3(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {"num_attention_heads": 32, "num_hidden_layers": 32}

    @classmethod
    def text_config(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        ConfigReader(ConfigReader(raw).section("text_config")).require("model_type", "llama")
        return nested_text_config(raw, "idefics3")

    def adapt(self, checkpoint: StoredNames) -> None:
        checkpoint.rename(_text_name)
        super().adapt(checkpoint)


def _text_name(name: str) -> str | None:
    if name.startswith(("model.vision_model.", "model.connector.")):
        return None
    return name.replace("model.text_model.", "model.")
