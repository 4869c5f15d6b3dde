"""What the families with experts share."""

import re
from typing import ClassVar

from torch import nn

from pdspec.layers.attention import Attention
from pdspec.layers.base import StoredNames
from pdspec.layers.causal_lm import CausalLM, DecoderLayer
from pdspec.layers.experts import FUSED, FUSED_DOWN, RoutedExperts
from pdspec.layers.latent_attention import LatentAttention
from pdspec.layers.moe import MoeStyle, SparseMoe
from pdspec.quant.extras import is_optional

_STACKED = re.compile(rf"(?P<experts>.+\.experts)\.(?P<module>{FUSED}|{FUSED_DOWN})([._](?P<tensor>.+))?")
# A stacked tensor's name, after its module's, where an expert's own would be another.
_TENSOR_NAMES = {None: "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


class MoeLM(CausalLM):
    style: ClassVar[MoeStyle] = MoeStyle()
    has_mtp_layers: ClassVar[bool] = False  # whether a checkpoint may hold some, after its last decoder layer

    def build_layer(self, index: int) -> nn.Module:
        config = self.config
        attention: nn.Module
        if config.latent:
            attention = LatentAttention(config, config.latent)
        else:
            attention = Attention(config, config.windows[index], config.rope)
        return DecoderLayer(config, attention, self.build_moe(index), self.style.name)

    def build_moe(self, index: int) -> SparseMoe | None:
        moe = self.config.moe
        assert moe
        return None if index in moe.dense_layers else SparseMoe(self.config, moe, self.style)

    def adapt(self, checkpoint: StoredNames) -> None:
        """A stacked tensor is offered as one for each expert, so every format reads both layouts alike."""
        super().adapt(checkpoint)
        assert self.config.moe
        if self.has_mtp_layers:
            for name in list(filter(self._is_mtp, checkpoint.names)):
                checkpoint.ignore(name)

        needed = [name for name in checkpoint.names if not is_optional(name)]
        stacked = list(filter(None, map(_STACKED.fullmatch, needed)))
        for match in stacked:
            tensor = _TENSOR_NAMES.get(match["tensor"], match["tensor"])
            numbers = range(self.config.moe.routing.experts)
            names = [f"{match['experts']}.{number}.{match['module']}.{tensor}" for number in numbers]
            is_transposed = self.style.experts.interleaved and not match["tensor"]  # gpt-oss has both habits
            checkpoint.unstack(match.string, names, is_transposed)

        if checkpoint.names:
            is_fused = any(f".experts.0.{FUSED}." in name for name in checkpoint.names)
            for module in self.modules():
                if isinstance(module, RoutedExperts):
                    module.is_fused = is_fused

    def _is_mtp(self, name: str) -> bool:
        match = _LAYER.match(name)
        return match is not None and int(match[1]) >= self.config.layers
