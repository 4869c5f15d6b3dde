"""GraniteMoE: Granite with experts in every layer."""

from pdspec.core.config_reader import ConfigReader
from pdspec.layers.base import StoredNames
from pdspec.layers.moe import MoeStyle
from pdspec.layers.moe_lm import MoeLM
from pdspec.models.granite import Granite, GraniteConfig, GraniteLayer, read_granite
from pdspec.models.mixtral import read_uniform_moe
from pdspec.models.registry import register_model

# The published names, and transformers 5's own.
_NAMES = {
    ".input_linear.": ".experts.gate_up_proj.",
    ".output_linear.": ".experts.down_proj.",
    ".router.layer.": ".router.",
}


@register_model("granitemoe", "GraniteMoeForCausalLM")
class GraniteMoe(Granite, MoeLM):
    style = MoeStyle("block_sparse_moe", router="router")

    @classmethod
    def read_config(cls, config: ConfigReader) -> GraniteConfig:
        return read_granite(config, moe=read_uniform_moe(config))

    def build_layer(self, index: int) -> GraniteLayer:
        return GraniteLayer(self.config, self.build_moe(index), self.style.name)

    def adapt(self, checkpoint: StoredNames) -> None:
        checkpoint.rename(_renamed)
        super().adapt(checkpoint)


def _renamed(name: str) -> str:
    for published, own in _NAMES.items():
        name = name.replace(published, own)
    return name
