"""Projections: replicated, column-parallel and row-parallel."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.kernels.interface import Gate
from pdspec.layers.base import MatrixShape, Placement, Source
from pdspec.layers.matrix import MatrixLayer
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


class _Projection(MatrixLayer):
    def __init__(self, bias: bool, gate: Gate | None = None) -> None:
        super().__init__()
        self._bias = bias
        self._gate = gate

    def adds_bias(self, rank: Rank) -> bool:
        return self._bias

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        tensors = super().tensors(path, placement)
        for shard in self._biased(path, placement):
            tensors[f"{shard.name}.bias"] = StoredTensor((shard.outputs,))
        return tensors

    def matrix_shape(self, path: str, placement: Placement) -> MatrixShape:
        shards = self.shards(path, placement.rank)
        outputs = sum(len(shard.own_outputs) for shard in shards)
        if self._gate:
            outputs //= 2
        return MatrixShape(outputs, len(shards[0].own_inputs), self._bias, self._gate, self.form(path, placement))

    def load(self, path: str, source: Source) -> None:
        biases = []
        for shard in self._biased(path, source.placement):
            name = f"{shard.name}.bias"
            biases.append(source.checkpoint.take(name, shard.outputs, own=(as_slice(shard.own_outputs),)))
            if not self._bias and biases[-1].any():
                raise ConfigError(f"{name} is not zero, though config.json gives that module no bias")
        bias = torch.cat(biases) if self.adds_bias(source.placement.rank) else None
        self.matrix = self.kernels.pack(self.read_weight(path, source), bias, self._gate)

    def _biased(self, path: str, placement: Placement) -> list[Shard]:
        """The shards that have a stored bias. AutoGPTQ writes one of zeros for a module that has none."""
        shards = self.shards(path, placement.rank)
        if self._bias:
            return shards
        return [shard for shard in shards if {f"{shard.name}.bias", f"{shard.name}.qweight"} <= placement.specs.keys()]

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
