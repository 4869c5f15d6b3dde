"""The gated feed-forward block."""

from torch import Tensor

from pdspec.core.model_config import ModelConfig
from pdspec.kernels.matrix import Gate
from pdspec.layers.base import Layer
from pdspec.layers.linear import BlockSplit, ColumnParallelLinear, RowParallelLinear


class GatedMLP(Layer):
    def __init__(self, config: ModelConfig, gate: Gate = "silu", size: int | None = None, reduce: bool = True) -> None:
        """`size` defaults to the intermediate size. Without `reduce`, a rank returns only its part of the sum."""
        super().__init__()
        intermediate = BlockSplit(size or config.intermediate_size, "down_proj", config.hidden_size)
        projections = {"gate_proj": intermediate, "up_proj": intermediate}
        self.gate_up_proj = ColumnParallelLinear(config.hidden_size, projections, config.mlp_bias, gate)
        self.down_proj = RowParallelLinear(intermediate, config.hidden_size, config.mlp_bias, reduce)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x))
