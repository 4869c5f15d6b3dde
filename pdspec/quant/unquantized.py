"""Projections that are stored as one 16-bit or 32-bit matrix."""

import torch
from torch import Tensor

from pdspec.quant.interface import Checkpoint, Shard, StoredTensor, as_slice


class Unquantized:
    def tensors(self, shard: Shard) -> dict[str, StoredTensor]:
        return {f"{shard.name}.weight": StoredTensor((shard.outputs, shard.inputs))}

    def loaded_bytes(self, shard: Shard, dtype: torch.dtype) -> int:
        return len(shard.own_outputs) * len(shard.own_inputs) * dtype.itemsize

    def load(self, checkpoint: Checkpoint, shard: Shard) -> Tensor:
        own = (as_slice(shard.own_outputs), as_slice(shard.own_inputs))
        return checkpoint.take(f"{shard.name}.weight", shard.outputs, shard.inputs, own=own)
