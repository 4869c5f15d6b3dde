"""What a weight format provides."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from pdspec.kernels.quantized import Form, Weight

# A vocabulary is an embedding or an LM head. A plain module, such as a router, is held in the model's dtype however it
# is stored.
Role = Literal["projection", "vocabulary", "plain"]


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Checkpoint(Protocol):
    dtype: torch.dtype  # the worker's

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, own: tuple[slice, ...] = ()) -> Tensor:
        """The slice `own` of a tensor whose full shape is `shape`. Only that slice is read."""


@dataclass(frozen=True)
class Module:
    """A module of a checkpoint that has a matrix."""

    name: str  # such as model.layers.0.mlp.up_proj
    specs: Mapping[str, TensorSpec]  # of all the checkpoint's tensors; empty if they are made up, or not downloaded yet
    role: Role = "projection"

    def spec(self, tensor: str) -> TensorSpec | None:
        return self.specs.get(f"{self.name}.{tensor}")

    @property
    def is_plain(self) -> bool:
        """Whether a quantised checkpoint leaves it unquantised. The tensors decide, as skip lists have errors."""
        if not self.specs:
            return self.role != "projection"
        weight = self.spec("weight")
        return weight is not None and weight.dtype.is_floating_point and weight.dtype.itemsize > 1


class Shard(NamedTuple):
    """One projection [outputs, inputs] of a checkpoint, and the part of it that a rank holds."""

    name: str
    outputs: int
    inputs: int
    own_outputs: range
    own_inputs: range


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    raw: bool = False  # whether it may have any dtype
    dtype: torch.dtype | None = None  # with neither of these, it must be a 16-bit or 32-bit float


class Scheme(Protocol):
    """How one module is stored."""

    def tensors(self, shard: Shard) -> dict[str, StoredTensor]:
        """The tensors that the checkpoint must have, apart from the bias."""

    def form(self, shard: Shard) -> Form | None:
        """That in which the kernels will hold the shard. None is the model's dtype."""

    def load(self, checkpoint: Checkpoint, shard: Shard) -> Weight:
        """[own outputs, own inputs]. If this is a plain tensor and there is a form, the kernels quantise it."""


class WeightFormat(Protocol):
    @property
    def names(self) -> Collection[str]:
        """The values of --quantization that agree with it."""

    def scheme(self, module: Module) -> Scheme: ...


def as_slice(run: range) -> slice:
    return slice(run.start, run.stop)
