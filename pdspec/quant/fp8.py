"""FP8 weights, with a scale for the tensor, for each output channel or for each block."""

from dataclasses import dataclass

import torch

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.kernels.quantized import FP8, Form, Quantized
from pdspec.quant.interface import Checkpoint, Module, Scheme, Shard, StoredTensor, as_slice
from pdspec.quant.reading import DAMAGED, Scales, require_group_size
from pdspec.quant.registry import register_format, unsupported
from pdspec.quant.unquantized import Plain

_NAN = 0x7F  # with either sign


@register_format("fp8")
class Fp8:
    names = ("fp8", "w8a8_fp8")

    def __init__(self, config: ConfigReader) -> None:
        if (kind := config.get("fmt", "e4m3")) != "e4m3":
            raise unsupported(f"FP8 in the format {kind}", "e4m3")
        self._block = read_block(config, "weight_block_size")

    def scheme(self, module: Module) -> Scheme:
        if module.is_plain:
            return Plain()
        if self._block:
            return Fp8Weights(Scales(module, "weight_scale_inv", *self._block), "fp8")  # a factor, despite its name
        # transformers gives a tensor's one scale the name that blocks have.
        tensor = "weight_scale_inv" if module.spec("weight_scale_inv") else "weight_scale"
        return Fp8Weights(tensor_or_channel_scales(module, tensor), "fp8")


@dataclass(frozen=True)
class Fp8Weights:
    scales: Scales
    activations: str

    def __post_init__(self) -> None:
        require_group_size(self.scales.module, self.scales.width)

    def tensors(self, shard: Shard) -> dict[str, StoredTensor]:
        weight = StoredTensor((shard.outputs, shard.inputs), dtype=FP8)
        return {f"{shard.name}.weight": weight} | self.scales.stored(shard)

    def form(self, shard: Shard) -> Form:
        return Form("fp8", self.scales.width, self.scales.dtype, activations=self.activations)

    def load(self, checkpoint: Checkpoint, shard: Shard) -> Quantized:
        own = (as_slice(shard.own_outputs), as_slice(shard.own_inputs))
        name = f"{shard.name}.weight"
        codes = checkpoint.take(name, shard.outputs, shard.inputs, dtype=FP8, own=own).view(torch.uint8)
        if not codes.is_meta and codes.numel() and (codes & _NAN).max() == _NAN:
            raise ConfigError(f"{name} has a value that is not finite. {DAMAGED}")
        return Quantized(self.form(shard), checkpoint.dtype, codes, self.scales.read(checkpoint, shard))


def tensor_or_channel_scales(module: Module, tensor: str) -> Scales:
    """No key of the config tells the two apart."""
    spec = module.spec(tensor)
    by_channel = spec is not None and max(spec.shape, default=1) > 1
    return Scales(module, tensor, height=1 if by_channel else 0)


def read_block(config: ConfigReader, key: str) -> tuple[int, int] | None:
    """A block's outputs and inputs."""
    block = config.get(key)
    if block is None:
        return None
    if not isinstance(block, list) or len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise ConfigError(f"config.json: {key} must be two positive integers, not {block!r}")
    return block[0], block[1]
