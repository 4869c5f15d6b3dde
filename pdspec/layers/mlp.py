"""The gated feed-forward block."""

from torch import Tensor

from pdspec.core.model_config import ModelConfig
from pdspec.kernels.interface import Gate
from pdspec.layers.base import Layer
from pdspec.layers.linear import ColumnParallelLinear, RowParallelLinear, Split


class GatedMLP(Layer):
    def __init__(self, config: ModelConfig, gate: Gate = "silu") -> None:
        super().__init__()
        intermediate = Split(config.intermediate_size)
        projections = {"gate_proj": intermediate, "up_proj": intermediate}
        self.gate_up_proj = ColumnParallelLinear(config.hidden_size, projections, config.mlp_bias, gate)
        self.down_proj = RowParallelLinear(intermediate, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x))
