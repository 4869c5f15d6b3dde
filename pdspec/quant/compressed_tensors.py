"""compressed-tensors, which LLM Compressor writes: FP8, W8A8, W8A16, W4A16, NVFP4 and MXFP4."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.kernels.quantized import FP8, Form, Quantized
from pdspec.quant.fp4 import Fp4Weights
from pdspec.quant.fp8 import Fp8Weights, read_block
from pdspec.quant.interface import Checkpoint, Module, Scheme, Shard, StoredTensor, as_slice
from pdspec.quant.reading import (
    DAMAGED,
    Fields,
    Scales,
    count_groups,
    matches,
    own_groups,
    read_groups,
    reordered_form,
    require_group_size,
    sort_by_group,
)
from pdspec.quant.registry import register_format, unsupported
from pdspec.quant.unquantized import Plain

_FORMATS = (
    *("dense", "naive-quantized", "float-quantized", "int-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_NAMES = {"fp8": ("fp8", "w8a8_fp8"), "int8": ("w8a8_int8",)}  # SGLang's, by the type of both weights and activations


@register_format("compressed-tensors")
class CompressedTensors:
    def __init__(self, config: ConfigReader) -> None:
        if config.get("transform_config"):
            raise unsupported("a checkpoint that rotates its activations (transform_config)", "plain ones")
        if (sparsity := config.section("sparsity_config").get("format", "dense")) != "dense":
            raise unsupported(f"the sparse format {sparsity}", "dense")
        self._format = config.get("format", "dense")
        groups = ConfigReader(config.section("config_groups"))
        every_group = (ConfigReader(groups.section(name)) for name in groups.raw)
        self._groups = [group for group in every_group if group.section("weights")]
        self.names = ["compressed-tensors"]
        for group in self._groups:
            if (kind := _kind(group, "weights")) == _kind(group, "input_activations"):
                self.names += _NAMES.get(kind, ())

    def scheme(self, module: Module) -> Scheme:
        if module.is_plain:
            return Plain()
        group = self._group_of(module)
        if group is None:
            return Plain()  # a module that is quantised all the same is then refused for its tensors
        stored_format = group.get("format", self._format)
        if stored_format not in (*_FORMATS, "mixed-precision"):
            raise unsupported(f"{module.name}: the format {stored_format}", ", ".join(_FORMATS))

        kind = _kind(group, "weights")
        activations = _kind(group, "input_activations")
        weights = ConfigReader(group.section("weights"))
        height, width = _block_of(module, weights)
        if kind == "fp8":
            return Fp8Weights(Scales(module, "weight_scale", height, width), activations)
        if kind == "fp4" and weights.get("strategy") == "tensor_group":
            scales = Scales(module, "weight_scale", height, width, usual_dtype=FP8)
            global_scale = Scales(module, "weight_global_scale", height=0)
            return Fp4Weights("weight_packed", scales, activations, global_scale, divides=True)
        scales = Scales(module, "weight_scale", height, width, usual_dtype=torch.bfloat16)
        if kind == "fp4":
            return Fp4Weights("weight_packed", scales, activations)
        if kind not in ("int4", "int8"):
            raise unsupported(f"{module.name}: a weight of type {kind}", "int4, int8, fp4 and fp8")

        require_group_size(module, width)
        return _IntegerWeights(
            module=module,
            bits=weights.size("num_bits"),
            scales=scales,
            activations=activations,
            packed=stored_format == "pack-quantized" or module.spec("weight_packed") is not None,
            has_zeros=not weights.flag("symmetric", True) or module.spec("weight_zero_point") is not None,
            reordered=width > 0 and _has_g_idx(module, weights),
        )

    def _group_of(self, module: Module) -> ConfigReader | None:
        """A target that names the module comes first, then an expression, and then its class."""
        tail = module.name.removeprefix("model")  # a multimodal checkpoint puts more in front
        rules: list[Callable[[str], bool]] = [
            lambda target: target == module.name or (tail.startswith(".") and target.endswith(tail)),
            lambda target: target.startswith("re:") and matches(target.removeprefix("re:"), module.name),
            lambda target: target == "Linear",
        ]
        for rule in rules:
            for group in self._groups:
                if any(map(rule, _targets(group))):
                    return group
        return None


@dataclass(frozen=True)
class _IntegerWeights:
    """Packed fields hold the value plus half their range. Unpacked ones are int8."""

    module: Module
    bits: int
    scales: Scales
    activations: str
    packed: bool
    has_zeros: bool
    reordered: bool

    def tensors(self, shard: Shard) -> dict[str, StoredTensor]:
        tensors = self.scales.stored(shard)
        if self.packed:
            tensors |= self._packed_codes(shard).stored()
        else:
            tensors[f"{shard.name}.weight"] = StoredTensor((shard.outputs, shard.inputs), dtype=torch.int8)
        if self.has_zeros and self._zeros_are_packed:
            tensors |= self._packed_zeros(shard).stored()
        elif self.has_zeros:
            for name, tensor in self._plain_zeros.stored(shard).items():
                tensors[name] = tensor._replace(dtype=torch.int8)
        if self.reordered:
            tensors[f"{shard.name}.weight_g_idx"] = StoredTensor((shard.inputs,), dtype=torch.int32)
        return tensors

    def form(self, shard: Shard) -> Form:
        form = Form(
            "int4" if self.bits == 4 else "int8",
            self.scales.width,
            self.scales.dtype,
            zeros=self.has_zeros,
            activations=self.activations,
        )
        return reordered_form(form, shard) if self.reordered else form

    def load(self, checkpoint: Checkpoint, shard: Shard) -> Quantized:
        group_size = self.scales.width
        groups = range(count_groups(shard, group_size)) if self.reordered else own_groups(shard, group_size)
        codes = self._read_codes(checkpoint, shard)
        scales = self.scales.read(checkpoint, shard, groups)
        zeros = self._read_zeros(checkpoint, shard, groups) if self.has_zeros else None
        if not self.reordered:
            return Quantized(self.form(shard), checkpoint.dtype, codes, scales, zeros)
        g_idx = read_groups(checkpoint, f"{shard.name}.weight_g_idx", shard, group_size)
        return sort_by_group(self.form(shard), checkpoint.dtype, codes, scales, zeros, g_idx)

    def _read_codes(self, checkpoint: Checkpoint, shard: Shard) -> Tensor:
        if self.packed:
            return self._packed_codes(shard).read(checkpoint, shard.own_outputs, shard.own_inputs)
        name = f"{shard.name}.weight"
        own = (as_slice(shard.own_outputs), as_slice(shard.own_inputs))
        return self._as_codes(name, checkpoint.take(name, shard.outputs, shard.inputs, dtype=torch.int8, own=own))

    def _read_zeros(self, checkpoint: Checkpoint, shard: Shard, groups: range) -> Tensor:
        if self._zeros_are_packed:
            return self._packed_zeros(shard).read(checkpoint, shard.own_outputs, groups)
        return self._as_codes(f"{shard.name}.weight_zero_point", self._plain_zeros.read_raw(checkpoint, shard, groups))

    def _as_codes(self, name: str, values: Tensor) -> Tensor:
        codes = values.view(torch.uint8) + (1 << self.bits - 1)  # it wraps
        if self.bits == 4 and (codes > 15).any():
            raise ConfigError(f"{name} has a value that four bits cannot hold. {DAMAGED}")
        return codes

    @property
    def _zeros_are_packed(self) -> bool:
        spec = self.module.spec("weight_zero_point")
        return spec is not None and spec.dtype == torch.int32

    @property
    def _plain_zeros(self) -> Scales:
        return Scales(self.module, "weight_zero_point", self.scales.height, self.scales.width, usual_dtype=torch.int8)

    def _packed_codes(self, shard: Shard) -> Fields:
        return Fields(f"{shard.name}.weight_packed", (shard.outputs, shard.inputs), self.bits, packed_dim=1)

    def _packed_zeros(self, shard: Shard) -> Fields:
        groups = count_groups(shard, self.scales.width)
        return Fields(f"{shard.name}.weight_zero_point", (shard.outputs, groups), self.bits, packed_dim=0)


def _kind(group: ConfigReader, part: str) -> str:
    """Such as int8 or fp4. Empty if the group leaves that part unquantised."""
    settings = ConfigReader(group.section(part))
    if not settings.raw:
        return ""
    family = "fp" if settings.get("type") == "float" else settings.get("type", "int")
    return f"{family}{settings.size('num_bits', 8)}"


def _targets(group: ConfigReader) -> list[str]:
    targets = group.get("targets", [])
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise ConfigError(f"config.json: targets must be a list of names, not {targets!r}")
    return targets


def _has_g_idx(module: Module, weights: ConfigReader) -> bool:
    if not module.specs:
        return False
    return weights.get("actorder") in ("group", "dynamic", True) or module.spec("weight_g_idx") is not None


def _block_of(module: Module, weights: ConfigReader) -> tuple[int, int]:
    """The outputs and the inputs that share a scale. 0 means all."""
    strategy = weights.get("strategy")
    if strategy == "tensor":
        return 0, 0
    if strategy == "channel":
        return 1, 0
    if strategy in ("group", "tensor_group"):
        return 1, weights.size("group_size")
    if strategy == "block" and (block := read_block(weights, "block_structure")):
        return block
    raise unsupported(f"{module.name}: the strategy {strategy}", "tensor, channel, group, tensor_group and block")
