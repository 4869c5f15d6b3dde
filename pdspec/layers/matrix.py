"""A layer whose weights are one matrix, made by stacking shards of a checkpoint's modules."""

import torch

from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.kernels.interface import Matrix
from pdspec.kernels.quantized import Form, Quantized, Weight, stack
from pdspec.layers.base import Layer, Placement, Source
from pdspec.quant.interface import Module, Scheme, Shard, StoredTensor
from pdspec.quant.reading import require_finite


class MatrixLayer(Layer):
    matrix: Matrix
    is_vocabulary = False

    def shards(self, path: str, rank: Rank) -> list[Shard]:
        raise NotImplementedError

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for shard in self.shards(path, placement.rank):
            tensors |= self._scheme(shard, placement).tensors(shard)
        return tensors

    def form(self, path: str, placement: Placement) -> Form | None:
        """Refuses shards that one matrix cannot hold."""
        shards = self.shards(path, placement.rank)
        first, *others = (self._scheme(shard, placement).form(shard) for shard in shards)
        for shard, form in zip(shards[1:], others, strict=True):
            if form != first:
                raise _unstackable(shards[0], shard, f"are stored differently ({first or 'plain'}; {form or 'plain'})")
        if first:
            _require_whole_groups(shards[0], first, placement.rank)
        return first

    def loaded_bytes(self, path: str, placement: Placement) -> int:
        shards = self.shards(path, placement.rank)
        outputs = sum(len(shard.own_outputs) for shard in shards)
        inputs = len(shards[0].own_inputs)
        if form := self.form(path, placement):
            return form.bytes_of(outputs, inputs)
        return outputs * inputs * placement.dtype.itemsize

    def read_weight(self, path: str, source: Source) -> Weight:
        shards = self.shards(path, source.placement.rank)
        weights = [self._read_shard(shard, source) for shard in shards]
        orders = [weight.order for weight in weights if isinstance(weight, Quantized) and weight.order is not None]
        for shard, order in zip(shards[1:], orders[1:], strict=False):
            if not torch.equal(order, orders[0]):
                raise _unstackable(shards[0], shard, "have different activation orders")
        return stack(weights)

    def _read_shard(self, shard: Shard, source: Source) -> Weight:
        scheme = self._scheme(shard, source.placement)
        weight = scheme.load(source.checkpoint, shard)
        form = scheme.form(shard)
        if form is None or isinstance(weight, Quantized):
            return weight
        quantized = self.kernels.quantize(weight, form)
        require_finite(f"{shard.name}.weight", quantized.scales)
        return quantized

    def _scheme(self, shard: Shard, placement: Placement) -> Scheme:
        return placement.weight_format.scheme(Module(shard.name, placement.specs, self.is_vocabulary))


def _require_whole_groups(shard: Shard, form: Form, rank: Rank) -> None:
    """Both ranks beside a cut refuse it."""
    if not form.group_size or form.reordered:
        return
    for cut in (shard.own_inputs.start, shard.own_inputs.stop):
        if cut % form.group_size and cut < shard.inputs:
            raise ConfigError(
                f"--tp-size {rank.size} would cut {shard.name} at input {cut} of {shard.inputs}, inside a group of "
                f"{form.group_size} that shares a scale; use a --tp-size that gives each rank whole groups"
            )


def _unstackable(first: Shard, second: Shard, problem: str) -> ConfigError:
    return ConfigError(
        f"{first.name} and {second.name} {problem}, but are multiplied as one matrix; "
        "quantise the checkpoint again, with one scheme for both"
    )
