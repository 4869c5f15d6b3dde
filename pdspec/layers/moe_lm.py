"""What the families with experts share."""

import re
from collections.abc import Mapping
from typing import ClassVar

from torch import nn

from pdspec.core.model_config import ModelConfig
from pdspec.layers.attention import Attention
from pdspec.layers.base import Network, StoredNames
from pdspec.layers.causal_lm import CausalLM, DecoderLayer
from pdspec.layers.experts import FUSED, FUSED_DOWN, RoutedExperts
from pdspec.layers.latent_attention import LatentAttention
from pdspec.layers.moe import MoeStyle, SparseMoe
from pdspec.quant.extras import is_optional
from pdspec.quant.interface import TensorSpec

_STACKED = re.compile(rf"(?P<experts>.+\.experts)\.(?P<module>{FUSED}|{FUSED_DOWN})([._](?P<tensor>.+))?")
# A stacked tensor's name, after its module's, where an expert's own would be another.
_TENSOR_NAMES = {None: "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


class MoeLM(CausalLM):
    style: ClassVar[MoeStyle] = MoeStyle()

    def build_layer(self, index: int) -> nn.Module:
        attention = _build_attention(self.config, self.config.windows[index])
        return DecoderLayer(self.config, attention, self.build_moe(index), self.style.name)

    def build_moe(self, index: int) -> SparseMoe | None:
        moe = self.config.moe
        assert moe
        return None if index in moe.dense_layers else SparseMoe(self.config, moe, self.style)

    @classmethod
    def build_mtp_layer(cls, config: ModelConfig) -> DecoderLayer:
        assert config.moe
        moe = SparseMoe(config, config.moe, cls.style)
        return DecoderLayer(config, _build_attention(config, 0), moe, cls.style.name)

    def adapt(self, checkpoint: StoredNames) -> None:
        super().adapt(checkpoint)
        if self.mtp:
            for name in list(filter(self._is_mtp, checkpoint.names)):
                checkpoint.ignore(name)
        self.adapt_layers(self, self.config, checkpoint)

    @classmethod
    def adapt_layers(cls, network: Network, config: ModelConfig, checkpoint: StoredNames) -> None:
        """A stacked tensor is offered as one for each expert, so every format reads both layouts alike."""
        assert config.moe
        needed = [name for name in checkpoint.names if not is_optional(name)]
        stacked = list(filter(None, map(_STACKED.fullmatch, needed)))
        specs = checkpoint.specs  # as they are stored
        for match in stacked:
            tensor = _TENSOR_NAMES.get(match["tensor"], match["tensor"])
            numbers = range(config.moe.routing.experts)
            names = [f"{match['experts']}.{number}.{match['module']}.{tensor}" for number in numbers]
            checkpoint.unstack(match.string, names, cls.is_transposed(config, specs, match["experts"], match["tensor"]))

        if checkpoint.names:
            is_fused = any(f".experts.0.{FUSED}." in name for name in checkpoint.names)
            for module in network.modules():
                if isinstance(module, RoutedExperts):
                    module.is_fused = is_fused

    @classmethod
    def is_transposed(
        cls, config: ModelConfig, specs: Mapping[str, TensorSpec], experts: str, tensor: str | None
    ) -> bool:
        """Whether a stack of the module `experts` has inputs before outputs. A `tensor` of None is the weights."""
        return cls.style.experts.interleaved and not tensor  # gpt-oss has both habits

    def _is_mtp(self, name: str) -> bool:
        """Whether it lies under the family's MTP prefix, or in any layer past the last."""
        assert self.mtp
        if match := _LAYER.match(name):
            return int(match[1]) >= self.config.layers
        return name.startswith(f"{self.mtp.prefix}.")


def _build_attention(config: ModelConfig, window: int) -> nn.Module:
    if config.latent:
        return LatentAttention(config, config.latent)
    return Attention(config, window, config.rope)
