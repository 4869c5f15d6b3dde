"""What a weight format provides."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Checkpoint(Protocol):
    dtype: torch.dtype  # the worker's

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None, own: tuple[slice, ...] = ()) -> Tensor:
        """The slice `own` of a tensor whose full shape is `shape`. Only that slice is read."""


class Shard(NamedTuple):
    """One projection [outputs, inputs] of a checkpoint, and the part of it that a rank holds."""

    name: str  # such as model.layers.0.mlp.up_proj
    outputs: int
    inputs: int
    own_outputs: range
    own_inputs: range


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    raw: bool = False  # if not, it must be a 16-bit or 32-bit float


class WeightFormat(Protocol):
    def tensors(self, shard: Shard) -> dict[str, StoredTensor]:
        """The tensors that the checkpoint must have for a projection, apart from its bias."""

    def loaded_bytes(self, shard: Shard, dtype: torch.dtype) -> int:
        """The memory that the shard takes once it is loaded."""

    def load(self, checkpoint: Checkpoint, shard: Shard) -> Tensor:
        """The shard in a form that the kernels can pack: [own outputs, own inputs], in the checkpoint's dtype."""


def as_slice(run: range) -> slice:
    return slice(run.start, run.stop)
