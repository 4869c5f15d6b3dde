"""gpt-oss's MXFP4. Only the experts are quantised, in blocks of 32 codes that share a power of two."""

from dataclasses import dataclass

import torch

from pdspec.core.config_reader import ConfigReader
from pdspec.kernels.quantized import Form, Quantized
from pdspec.quant.interface import Checkpoint, Module, Scheme, Shard, StoredTensor, as_slice
from pdspec.quant.reading import Scales, count_groups, own_groups
from pdspec.quant.registry import register_format
from pdspec.quant.unquantized import Plain

_BLOCK = 32


@register_format("mxfp4")
class Mxfp4:
    names = ("mxfp4",)

    def __init__(self, config: ConfigReader) -> None:
        """Its one setting lists the modules that are left plain, which their tensors tell too."""

    def scheme(self, module: Module) -> Scheme:
        if module.is_plain or ".experts." not in module.name:
            return Plain()
        return _Blocks(Scales(module, "scales", width=_BLOCK, usual_dtype=torch.uint8))


@dataclass(frozen=True)
class _Blocks:
    scales: Scales

    def tensors(self, shard: Shard) -> dict[str, StoredTensor]:
        return {f"{shard.name}.blocks": StoredTensor(_shape(shard), dtype=torch.uint8)} | self.scales.stored(shard)

    def form(self, shard: Shard) -> Form:
        return Form("fp4", _BLOCK, self.scales.dtype)

    def load(self, checkpoint: Checkpoint, shard: Shard) -> Quantized:
        own = (as_slice(shard.own_outputs), as_slice(own_groups(shard, _BLOCK)))
        blocks = checkpoint.take(f"{shard.name}.blocks", *_shape(shard), dtype=torch.uint8, own=own)
        codes = torch.stack([blocks & 15, blocks >> 4], 3).flatten(1)  # the even input is the low nibble
        codes = codes[:, : len(shard.own_inputs)]
        return Quantized(self.form(shard), checkpoint.dtype, codes, self.scales.read(checkpoint, shard))


def _shape(shard: Shard) -> tuple[int, int, int]:
    return shard.outputs, count_groups(shard, _BLOCK), _BLOCK // 2
