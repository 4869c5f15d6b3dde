"""NVFP4 and MXFP4 weights, as compressed-tensors and ModelOpt store them: two codes to a byte, the even input first."""

from dataclasses import dataclass

import torch

from pdspec.kernels.quantized import Form, Quantized
from pdspec.quant.interface import Checkpoint, Shard, StoredTensor
from pdspec.quant.reading import Fields, Scales, require_finite, require_group_size


@dataclass(frozen=True)
class Fp4Weights:
    tensor: str
    scales: Scales
    activations: str
    global_scale: Scales | None = None  # NVFP4's one number for the matrix
    divides: bool = False  # whether the weights are divided by that

    def __post_init__(self) -> None:
        require_group_size(self.scales.module, self.scales.width)

    def tensors(self, shard: Shard) -> dict[str, StoredTensor]:
        tensors = self._codes(shard).stored() | self.scales.stored(shard)
        if self.global_scale:
            tensors |= self.global_scale.stored(shard)
        return tensors

    def form(self, shard: Shard) -> Form:
        has_global_scale = self.global_scale is not None
        return Form(
            "fp4", self.scales.width, self.scales.dtype, row_scales=has_global_scale, activations=self.activations
        )

    def load(self, checkpoint: Checkpoint, shard: Shard) -> Quantized:
        codes = self._codes(shard).read(checkpoint, shard.own_outputs, shard.own_inputs)
        scales = self.scales.read(checkpoint, shard)
        row_scales = None
        if self.global_scale:
            row_scales = self.global_scale.read(checkpoint, shard).float().flatten()
            if self.divides:
                row_scales = 1 / row_scales
                require_finite(f"1 / {shard.name}.{self.global_scale.tensor}", row_scales)
        return Quantized(self.form(shard), checkpoint.dtype, codes, scales, row_scales=row_scales)

    def _codes(self, shard: Shard) -> Fields:
        return Fields(f"{shard.name}.{self.tensor}", (shard.outputs, shard.inputs), 4, packed_dim=1, dtype=torch.uint8)
