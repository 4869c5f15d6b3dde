"""Reads shards of a checkpoint's modules, in whatever format, and stacks them into one matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pdspec.core.errors import ConfigError
from pdspec.kernels.interface import Kernels
from pdspec.kernels.quantized import Form, Quantized, Weight, stack
from pdspec.layers.base import Placement, Source
from pdspec.quant.interface import Module, Role, Scheme, Shard, StoredTensor, as_slice
from pdspec.quant.reading import require_finite


def scheme_of(shard: Shard, placement: Placement, role: Role = "projection") -> Scheme:
    return placement.weight_format.scheme(Module(shard.name, placement.specs, role))


def common_form(shards: Sequence[Shard], placement: Placement, role: Role = "projection") -> Form | None:
    """Refuses shards that one kernel cannot take together."""
    if all(shard.name in placement.skip_list for shard in shards):
        return None
    first, *others = (scheme_of(shard, placement, role).form(shard) for shard in shards)
    for shard, form in zip(shards[1:], others, strict=True):
        if form != first:
            raise _unstackable(shards[0], shard, f"are stored differently ({first or 'plain'}; {form or 'plain'})")
    return first


def cut_size(shard: Shard, placement: Placement) -> int:
    """A module's inputs can be cut between ranks only at multiples of this, where a new scale starts."""
    form = common_form([shard], placement)
    if form is None or form.reordered:
        return 1
    return form.group_size or 1


def read_shards(shards: Sequence[Shard], source: Source, kernels: Kernels, role: Role = "projection") -> Weight:
    weights = [_read(shard, source, kernels, role) for shard in shards]
    orders = [weight.order for weight in weights if isinstance(weight, Quantized) and weight.order is not None]
    for shard, order in zip(shards[1:], orders[1:], strict=False):
        if not torch.equal(order, orders[0]):
            raise _unstackable(shards[0], shard, "have different activation orders")
    return stack(weights)


def bias_tensors(shards: Sequence[Shard], has_bias: bool, placement: Placement) -> dict[str, StoredTensor]:
    return {f"{shard.name}.bias": StoredTensor((shard.outputs,)) for shard in _biased(shards, has_bias, placement)}


def read_bias(shards: Sequence[Shard], has_bias: bool, source: Source) -> Tensor | None:
    biases = []
    for shard in _biased(shards, has_bias, source.placement):
        name = f"{shard.name}.bias"
        biases.append(source.checkpoint.take(name, shard.outputs, own=(as_slice(shard.own_outputs),)))
        if not has_bias and biases[-1].any():
            raise ConfigError(f"{name} is not zero, though config.json gives that module no bias")
    return torch.cat(biases) if has_bias else None


def _biased(shards: Sequence[Shard], has_bias: bool, placement: Placement) -> Sequence[Shard]:
    """The shards that have a stored bias. AutoGPTQ writes one of zeros for a module that has none."""
    if has_bias:
        return shards
    return [shard for shard in shards if {f"{shard.name}.bias", f"{shard.name}.qweight"} <= placement.specs.keys()]


def _read(shard: Shard, source: Source, kernels: Kernels, role: Role) -> Weight:
    scheme = scheme_of(shard, source.placement, role)
    weight = scheme.load(source.checkpoint, shard)
    form = scheme.form(shard)
    if form is None or isinstance(weight, Quantized):
        return weight
    quantized = kernels.quantize(weight, form)
    require_finite(f"{shard.name}.weight", quantized.scales)
    return quantized


def _unstackable(first: Shard, second: Shard, problem: str) -> ConfigError:
    return ConfigError(
        f"{first.name} and {second.name} {problem}, but are multiplied as one matrix; "
        "quantise the checkpoint again, with one scheme for both"
    )
