"""GPTQ: 4-bit or 8-bit integers, [inputs or groups, outputs]. Weights pack the inputs, and zeros the outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pdspec.core.config_reader import ConfigReader
from pdspec.core.errors import ConfigError
from pdspec.kernels.quantized import Form, Quantized
from pdspec.quant.interface import Checkpoint, Module, Scheme, Shard, StoredTensor
from pdspec.quant.reading import (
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

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # version 1 stores each zero point less one


@register_format("gptq")
class Gptq:
    names = ("gptq", "gptq_marlin")

    def __init__(self, config: ConfigReader) -> None:
        self._config = config
        version = str(config.get("checkpoint_format") or config.get("format", "gptq")).lower()
        if config.flag("is_marlin_format"):
            version = "marlin"
        if version not in _ZERO_OFFSETS:
            raise unsupported(f"GPTQ's format {version}", " and ".join(_ZERO_OFFSETS))
        self._zero_offset = _ZERO_OFFSETS[version]

    def scheme(self, module: Module) -> Scheme:
        if module.is_plain:
            return Plain()
        config = self._config_of(module)
        bits = config.size("bits")
        if bits not in (4, 8):
            raise unsupported(f"{module.name}: GPTQ with {bits} bits", "4 and 8")
        group_size = max(config.size("group_size", 128, least=-1), 0)
        require_group_size(module, group_size)
        return _GptqWeights(
            module=module,
            bits=bits,
            scales=Scales(module, "scales", width=group_size, transposed=True, usual_dtype=torch.float16),
            zero_offset=self._zero_offset,
            symmetric=config.flag("sym", True),
            reordered=config.flag("desc_act") and group_size > 0 and bool(module.specs),
        )

    def _config_of(self, module: Module) -> ConfigReader:
        """The first entry of `dynamic` that matches a module overrides its settings."""
        dynamic = ConfigReader(self._config.section("dynamic"))
        for pattern in dynamic.raw:
            if not pattern.startswith("-:") and matches(pattern.removeprefix("+:"), module.name):
                return ConfigReader({**self._config.raw, **dynamic.section(pattern)})
        return self._config


@dataclass(frozen=True)
class _GptqWeights:
    module: Module
    bits: int
    scales: Scales
    zero_offset: int
    symmetric: bool
    reordered: bool

    def tensors(self, shard: Shard) -> dict[str, StoredTensor]:
        tensors = self._codes(shard).stored() | self._zeros(shard).stored() | self.scales.stored(shard)
        if self._has_g_idx:
            tensors[f"{shard.name}.g_idx"] = StoredTensor((shard.inputs,), dtype=torch.int32)
        return tensors

    def form(self, shard: Shard) -> Form:
        form = Form("int4" if self.bits == 4 else "int8", self.scales.width, self.scales.dtype, not self.symmetric)
        return reordered_form(form, shard) if self.reordered else form

    def load(self, checkpoint: Checkpoint, shard: Shard) -> Quantized:
        form = self.form(shard)
        group_size = self.scales.width
        groups = range(count_groups(shard, group_size)) if self.reordered else own_groups(shard, group_size)
        codes = self._codes(shard).read(checkpoint, shard.own_inputs, shard.own_outputs).T
        scales = self.scales.read(checkpoint, shard, groups)
        zeros = self._read_zeros(checkpoint, shard, groups)
        if self._has_g_idx:
            g_idx = read_groups(checkpoint, f"{shard.name}.g_idx", shard, group_size)
            if self.reordered:
                return sort_by_group(form, checkpoint.dtype, codes, scales, zeros, g_idx)
            inputs = torch.arange(shard.own_inputs.start, shard.own_inputs.stop)
            if not torch.equal(g_idx, inputs // (group_size or shard.inputs)):
                raise ConfigError(f"{shard.name}.g_idx is in activation order; set desc_act to true in config.json")
        return Quantized(form, checkpoint.dtype, codes, scales, zeros)

    def _read_zeros(self, checkpoint: Checkpoint, shard: Shard, groups: range) -> Tensor | None:
        stored = self._zeros(shard).read(checkpoint, groups, shard.own_outputs).T
        zeros = (stored + self.zero_offset) & (1 << self.bits) - 1
        if not self.symmetric:
            return zeros
        if self.module.specs and (zeros != self.form(shard).middle).any():
            raise ConfigError(
                f"{shard.name}.qzeros is not symmetric, though config.json says so. Either `sym` is wrong there, "
                "or `checkpoint_format`, which is gptq or gptq_v2"
            )
        return None

    @property
    def _has_g_idx(self) -> bool:
        return self.reordered or self.module.spec("g_idx") is not None

    def _codes(self, shard: Shard) -> Fields:
        return Fields(f"{shard.name}.qweight", (shard.inputs, shard.outputs), self.bits, packed_dim=0)

    def _zeros(self, shard: Shard) -> Fields:
        groups = count_groups(shard, self.scales.width)
        return Fields(f"{shard.name}.qzeros", (groups, shard.outputs), self.bits, packed_dim=1)
