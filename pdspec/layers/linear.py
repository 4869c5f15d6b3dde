"""Projections: replicated, column-parallel and row-parallel."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.core.layout import Rank
from pdspec.kernels.interface import Gate
from pdspec.layers.base import Layer, MatrixShape, Placement, Source
from pdspec.quant.interface import Shard, StoredTensor, as_slice


class Split(NamedTuple):
    """A dimension that is dealt to the ranks in units, such as heads."""

    units: int
    unit_size: int = 1
    deal: Callable[[Rank, int], range] = Rank.share

    @property
    def size(self) -> int:
        return self.units * self.unit_size

    def own(self, rank: Rank) -> range:
        units = self.deal(rank, self.units)
        return range(units.start * self.unit_size, units.stop * self.unit_size)


class _Projection(Layer):
    """One matrix in the kernels' form, made by stacking shards of the checkpoint's projections."""

    def __init__(self, bias: bool, gate: Gate | None = None) -> None:
        super().__init__()
        self._bias = bias
        self._gate = gate

    def shards(self, path: str, rank: Rank) -> list[Shard]:
        raise NotImplementedError

    def adds_bias(self, rank: Rank) -> bool:
        return self._bias

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        for shard in self.shards(path, placement.rank):
            tensors |= placement.weight_format.tensors(shard)
            if self._bias:
                tensors[f"{shard.name}.bias"] = StoredTensor((shard.outputs,))
        return tensors

    def loaded_bytes(self, placement: Placement) -> int:
        shards = self.shards("", placement.rank)
        return sum(placement.weight_format.loaded_bytes(shard, placement.dtype) for shard in shards)

    def matrix_shape(self, rank: Rank) -> MatrixShape:
        shards = self.shards("", rank)
        outputs = sum(len(shard.own_outputs) for shard in shards)
        if self._gate:
            outputs //= 2
        return MatrixShape(outputs, len(shards[0].own_inputs), self._bias, self._gate)

    def load(self, path: str, source: Source) -> None:
        checkpoint = source.checkpoint
        placement = source.placement
        shards = self.shards(path, placement.rank)
        weight = _stack([placement.weight_format.load(checkpoint, shard) for shard in shards])
        bias = None
        if self._bias:
            biases = [checkpoint.take(f"{s.name}.bias", s.outputs, own=(as_slice(s.own_outputs),)) for s in shards]
            bias = _stack(biases)
        self.matrix = self.kernels.pack(weight, bias if self.adds_bias(placement.rank) else None, self._gate)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.matrix)


class ReplicatedLinear(_Projection):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(bias)
        self._inputs = inputs
        self._outputs = outputs

    def shards(self, path: str, rank: Rank) -> list[Shard]:
        return [Shard(path, self._outputs, self._inputs, range(self._outputs), range(self._inputs))]


class ColumnParallelLinear(_Projection):
    """Each rank computes its share of the outputs of one or more projections, side by side.

    `outputs` names them as the checkpoint does. They are this module's siblings there, as q_proj is of qkv_proj.
    With a `gate` there are two, and the result is gate(first) * second.
    """

    def __init__(self, inputs: int, outputs: Mapping[str, Split], bias: bool = False, gate: Gate | None = None) -> None:
        super().__init__(bias, gate)
        self._inputs = inputs
        self._outputs = outputs

    def shards(self, path: str, rank: Rank) -> list[Shard]:
        parent, dot, _ = path.rpartition(".")
        return [
            Shard(parent + dot + name, split.size, self._inputs, split.own(rank), range(self._inputs))
            for name, split in self._outputs.items()
        ]


class RowParallelLinear(_Projection):
    """Each rank multiplies its share of the inputs, and an all-reduce adds the products."""

    def __init__(self, inputs: Split, outputs: int, bias: bool = False) -> None:
        super().__init__(bias)
        self._inputs = inputs
        self._outputs = outputs

    def shards(self, path: str, rank: Rank) -> list[Shard]:
        return [Shard(path, self._outputs, self._inputs.size, range(self._outputs), self._inputs.own(rank))]

    def adds_bias(self, rank: Rank) -> bool:
        return self._bias and rank.number == 0

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.group.all_reduce(super().forward(x))


def _stack(tensors: list[Tensor]) -> Tensor:
    """Without a copy, if there is only one."""
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
