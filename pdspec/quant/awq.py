"""AWQ: four-bit integers with zero points. All its tensors are [inputs or groups, outputs], and pack the outputs."""

from dataclasses import dataclass

import torch

from pdspec.core.config_reader import ConfigReader
from pdspec.kernels.quantized import Form, Quantized
from pdspec.quant.interface import Checkpoint, Module, Scheme, Shard, StoredTensor
from pdspec.quant.reading import Fields, Scales, count_groups, own_groups, require_group_size
from pdspec.quant.registry import register_format, unsupported
from pdspec.quant.unquantized import Plain

# From its lowest nibble up, a word holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7.
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


@register_format("awq")
class Awq:
    names = ("awq", "awq_marlin")

    def __init__(self, config: ConfigReader) -> None:
        if (bits := config.get("bits", 4)) != 4:
            raise unsupported(f"AWQ with {bits} bits", "4")
        version = str(config.get("version") or config.get("format", "gemm"))
        if version.lower() != "gemm":
            raise unsupported(f"AWQ's version {version}", "gemm")
        self._group_size = max(config.size("group_size", 128, least=-1), 0)

    def scheme(self, module: Module) -> Scheme:
        if module.is_plain:
            return Plain()
        require_group_size(module, self._group_size)
        return _AwqWeights(Scales(module, "scales", width=self._group_size, transposed=True, usual_dtype=torch.float16))


@dataclass(frozen=True)
class _AwqWeights:
    scales: Scales

    def tensors(self, shard: Shard) -> dict[str, StoredTensor]:
        return self._codes(shard).stored() | self._zeros(shard).stored() | self.scales.stored(shard)

    def form(self, shard: Shard) -> Form:
        return Form("int4", self.scales.width, self.scales.dtype, zeros=True)

    def load(self, checkpoint: Checkpoint, shard: Shard) -> Quantized:
        codes = self._codes(shard).read(checkpoint, shard.own_inputs, shard.own_outputs)
        zeros = self._zeros(shard).read(checkpoint, own_groups(shard, self.scales.width), shard.own_outputs)
        return Quantized(self.form(shard), checkpoint.dtype, codes.T, self.scales.read(checkpoint, shard), zeros.T)

    def _codes(self, shard: Shard) -> Fields:
        return Fields(f"{shard.name}.qweight", (shard.inputs, shard.outputs), 4, packed_dim=1, places=_PLACES)

    def _zeros(self, shard: Shard) -> Fields:
        groups = count_groups(shard, self.scales.width)
        return Fields(f"{shard.name}.qzeros", (groups, shard.outputs), 4, packed_dim=1, places=_PLACES)
