"""Projections: replicated, column-parallel and row-parallel."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.kernels.matrix import Gate
from pdspec.layers.base import MatrixShape, Placement, Source
from pdspec.layers.matrix import MatrixLayer
from pdspec.layers.shards import bias_tensors, cut_size, read_bias
from pdspec.quant.interface import Shard, StoredTensor


class Split(NamedTuple):
    """A dimension that is dealt to the ranks in units, such as heads."""

    units: int
    unit_size: int = 1
    deal: Callable[[Rank, int], range] = Rank.share

    @property
    def size(self) -> int:
        return self.units * self.unit_size

    def own(self, path: str, placement: Placement) -> range:
        units = self.deal(placement.rank, self.units)
        return range(units.start * self.unit_size, units.stop * self.unit_size)


class BlockSplit(NamedTuple):
    """The inputs of a row-parallel projection, dealt to the ranks in the blocks that share its scales."""

    size: int
    projection: str  # its name. It is a sibling of the modules that use the split
    outputs: int  # its own

    def own(self, path: str, placement: Placement) -> range:
        name = _sibling(path, self.projection)
        block = cut_size(Shard(name, self.outputs, self.size, range(self.outputs), range(self.size)), placement)
        ranks = placement.rank.size
        blocks = -(-self.size // block)
        if blocks < ranks:
            raise ConfigError(
                f"--tp-size {ranks} would cut {name} {ranks} ways, but its {self.size} inputs have room for only "
                f"{blocks}, in blocks of {block} that share a scale; use a --tp-size of at most {blocks}"
            )
        return placement.rank.share_blocks(self.size, block)


class _Projection(MatrixLayer):
    def __init__(self, bias: bool, gate: Gate | None = None) -> None:
        super().__init__()
        self._bias = bias
        self._gate = gate

    def adds_bias(self, rank: Rank) -> bool:
        return self._bias

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        return super().tensors(path, placement) | bias_tensors(self.shards(path, placement), self._bias, placement)

    def matrix_shape(self, path: str, placement: Placement) -> MatrixShape:
        shards = self.shards(path, placement)
        outputs = sum(len(shard.own_outputs) for shard in shards)
        if self._gate:
            outputs //= 2
        return MatrixShape(outputs, len(shards[0].own_inputs), self._bias, self._gate, self.form(path, placement))

    def load(self, path: str, source: Source) -> None:
        bias = read_bias(self.shards(path, source.placement), self._bias, source)
        if not self.adds_bias(source.placement.rank):
            bias = None
        self.matrix = self.kernels.pack(self.read_weight(path, source), bias, self._gate)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.matrix)


class ReplicatedLinear(_Projection):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(bias)
        self._inputs = inputs
        self._outputs = outputs

    def shards(self, path: str, placement: Placement) -> list[Shard]:
        return [Shard(path, self._outputs, self._inputs, range(self._outputs), range(self._inputs))]


class ColumnParallelLinear(_Projection):
    """Each rank computes its share of the outputs of one or more projections, side by side.

    `outputs` names them as the checkpoint does. They are this module's siblings there, as q_proj is of qkv_proj.
    With a `gate` there are two, and the result is gate(first) * second.
    """

    def __init__(
        self, inputs: int, outputs: Mapping[str, Split | BlockSplit], bias: bool = False, gate: Gate | None = None
    ) -> None:
        super().__init__(bias, gate)
        self._inputs = inputs
        self._outputs = outputs

    def shards(self, path: str, placement: Placement) -> list[Shard]:
        return [
            Shard(_sibling(path, name), split.size, self._inputs, split.own(path, placement), range(self._inputs))
            for name, split in self._outputs.items()
        ]


class HeadPart(NamedTuple):
    """Some outputs that a checkpoint's projection has for each head."""

    name: str
    outputs: int  # all of the projection's
    size: int
    start: int = 0  # of the first head's
    stride: int = 0  # from one head's to the next's; by default they are neighbours


class HeadwiseLinear(ColumnParallelLinear):
    """For outputs that a checkpoint has in another order: every part of a rank's first head, then of its next.

    The projections in `then` follow those.
    """

    def __init__(
        self,
        inputs: int,
        heads: int,
        parts: Sequence[HeadPart],
        deal: Callable[[Rank, int], range] = Rank.share,
        then: Mapping[str, Split] | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__(inputs, then or {}, bias)
        self._heads = heads
        self._parts = parts
        self._deal = deal

    def shards(self, path: str, placement: Placement) -> list[Shard]:
        shards = []
        for head in self._deal(placement.rank, self._heads):
            for part in self._parts:
                first = part.start + head * (part.stride or part.size)
                own = range(first, first + part.size)
                shards.append(Shard(_sibling(path, part.name), part.outputs, self._inputs, own, range(self._inputs)))
        return shards + super().shards(path, placement)


class RowParallelLinear(_Projection):
    """Each rank multiplies its share of the inputs, and an all-reduce adds the products."""

    def __init__(self, inputs: Split | BlockSplit, outputs: int, bias: bool = False, reduce: bool = True) -> None:
        """Without `reduce`, the all-reduce is left to the caller."""
        super().__init__(bias)
        self._reduce = reduce
        self._inputs = inputs
        self._outputs = outputs

    def shards(self, path: str, placement: Placement) -> list[Shard]:
        return [Shard(path, self._outputs, self._inputs.size, range(self._outputs), self._inputs.own(path, placement))]

    def adds_bias(self, rank: Rank) -> bool:
        return self._bias and rank.number == 0

    def forward(self, x: Tensor) -> Tensor:
        product = super().forward(x)
        return self.kernels.group.all_reduce(product) if self._reduce else product


def _sibling(path: str, name: str) -> str:
    parent, dot, _ = path.rpartition(".")
    return parent + dot + name
