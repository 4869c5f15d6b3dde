"""MiMo-7B: Qwen2, with an MTP layer."""

from pdspec.layers.base import StoredNames
from pdspec.layers.mtp_layout import MtpLayout
from pdspec.models.qwen2 import Qwen2
from pdspec.models.registry import register_model


@register_model("mimo", "MiMoForCausalLM")
class Mimo(Qwen2):
    mtp = MtpLayout(
        prefix="model.mtp_layers.0",
        embedding_norm="token_layernorm",
        hidden_norm="hidden_layernorm",
        projection="input_proj",
        final_norm="final_layernorm",
        hidden_first=True,
        reads_normed=False,  # as in its makers' code for vLLM. SGLang gives it the normed state
    )

    def adapt(self, checkpoint: StoredNames) -> None:
        super().adapt(checkpoint)
        for name in [name for name in checkpoint.names if name.startswith("model.mtp_layers.")]:
            checkpoint.ignore(name)
