"""What the formats share: reading one rank's part of packed fields, of scales, and of an activation order."""

import dataclasses
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.core.errors import ConfigError
from pdspec.kernels.quantized import GROUP_STEP, SCALE_DTYPES, Form, Quantized
from pdspec.quant.interface import Checkpoint, Module, Shard, StoredTensor, TensorSpec, as_slice
from pdspec.quant.registry import unsupported

DAMAGED = "The checkpoint is damaged: download it again, or quantise it again"

_SHARED_GROUP = 32  # the stored group size, where ranks share the groups of an activation order
_NAN_EXPONENT = 255


def require_group_size(module: Module, size: int) -> None:
    if size % GROUP_STEP:
        raise unsupported(f"{module.name}: a group size of {size}", f"multiples of {GROUP_STEP}")


def spellings(name: str) -> tuple[str, str]:
    """A module's name, and the one that it has in a checkpoint with a vision tower, whose config uses that."""
    return name, re.sub(r"^model\.", "model.language_model.", name)


def matches(pattern: str, name: str) -> bool:
    """A regular expression from the config, which is anchored only at the start."""
    try:
        return any(re.match(pattern, each) for each in spellings(name))
    except re.error as error:
        raise ConfigError(f"config.json: {pattern!r} is not a regular expression: {error}") from error


def own_groups(shard: Shard, group_size: int) -> range:
    if not group_size:
        return range(1)
    return range(shard.own_inputs.start // group_size, -(-shard.own_inputs.stop // group_size))


def count_groups(shard: Shard, group_size: int) -> int:
    return -(-shard.inputs // group_size) if group_size else 1


class Fields(NamedTuple):
    """A matrix of unsigned fields that are packed along one dimension, lowest bits first."""

    name: str
    shape: tuple[int, int]  # in fields
    bits: int
    packed_dim: int
    dtype: torch.dtype = torch.int32
    places: tuple[int, ...] = ()  # where a word keeps each of its fields, if not in order

    @property
    def per_word(self) -> int:
        return 8 * self.dtype.itemsize // self.bits

    def stored(self) -> dict[str, StoredTensor]:
        return {self.name: StoredTensor(self._stored_shape(), dtype=self.dtype)}

    def read(self, checkpoint: Checkpoint, rows: range, columns: range) -> Tensor:
        """uint8 [rows, columns]"""
        own = [as_slice(rows), as_slice(columns)]
        wanted = (rows, columns)[self.packed_dim]
        own[self.packed_dim] = slice(wanted.start // self.per_word, -(-wanted.stop // self.per_word))
        words = checkpoint.take(self.name, *self._stored_shape(), dtype=self.dtype, own=tuple(own))

        # From here on the packed dimension is the last.
        words = words.movedim(self.packed_dim, 1)
        fields = words.new_empty(words.shape).copy_(words).view(torch.uint8)
        if self.bits == 4:
            fields = torch.stack([fields & 15, fields >> 4], 2).flatten(1)
        if self.places:
            fields = fields.unflatten(1, (-1, self.per_word))[:, :, self.places].flatten(1)
        return fields.narrow(1, wanted.start % self.per_word, len(wanted)).movedim(1, self.packed_dim)

    def _stored_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        shape[self.packed_dim] = -(-shape[self.packed_dim] // self.per_word)
        return tuple(shape)


@dataclass(frozen=True)
class Scales:
    """A tensor with a number for each block of a matrix. A block's height or width of 0 means the whole matrix's."""

    module: Module
    tensor: str
    height: int = 1
    width: int = 0
    transposed: bool = False  # whether it is [groups, outputs]
    usual_dtype: torch.dtype = torch.float32  # assumed until the checkpoint is opened

    @property
    def dtype(self) -> torch.dtype:
        """Of what `read` returns."""
        stored = self._stored_dtype
        if stored == torch.uint8:
            return torch.bfloat16
        return stored if stored in SCALE_DTYPES else torch.float32

    def stored(self, shard: Shard) -> dict[str, StoredTensor]:
        dtype = self._stored_dtype
        is_usable = dtype in (*SCALE_DTYPES, torch.uint8)
        return {self._name: StoredTensor(self._stored_shape(shard), dtype=dtype if is_usable else None)}

    def read(self, checkpoint: Checkpoint, shard: Shard, groups: range | None = None) -> Tensor:
        """[own outputs, groups]. Bytes are exponents, as in MXFP4."""
        stored = self.read_raw(checkpoint, shard, groups)
        if stored.dtype == torch.uint8:
            powers = torch.ldexp(torch.ones_like(stored, dtype=torch.float64), stored.int() - 127)
            stored = powers.masked_fill(stored == _NAN_EXPONENT, torch.nan)
        scales = stored.to(self.dtype)
        require_finite(self._name, scales)
        return scales

    def read_raw(self, checkpoint: Checkpoint, shard: Shard, groups: range | None = None) -> Tensor:
        height = self.height or shard.outputs
        outputs = shard.own_outputs
        rows = slice(outputs.start // height, -(-outputs.stop // height))
        columns = as_slice(groups or own_groups(shard, self.width))
        own = (columns, rows) if self.transposed else (rows, columns)
        shape = self._stored_shape(shard)
        if shape == self._grid(shard):
            blocks = checkpoint.take(self._name, *shape, dtype=self._stored_dtype, own=own)
        else:
            blocks = checkpoint.take(self._name, *shape, dtype=self._stored_dtype).view(self._grid(shard))[own]
        if self.transposed:
            blocks = blocks.T
        return blocks[torch.arange(outputs.start, outputs.stop) // height - rows.start]

    @property
    def _name(self) -> str:
        return f"{self.module.name}.{self.tensor}"

    @property
    def _stored_dtype(self) -> torch.dtype:
        return (self.module.spec(self.tensor) or TensorSpec((), self.usual_dtype)).dtype

    def _grid(self, shard: Shard) -> tuple[int, int]:
        rows = -(-shard.outputs // (self.height or shard.outputs))
        groups = count_groups(shard, self.width)
        return (groups, rows) if self.transposed else (rows, groups)

    def _stored_shape(self, shard: Shard) -> tuple[int, ...]:
        """Writers differ in dimensions of size 1."""
        grid = self._grid(shard)
        spec = self.module.spec(self.tensor)
        if spec and [size for size in spec.shape if size != 1] == [size for size in grid if size != 1]:
            return spec.shape
        return grid


def require_finite(name: str, values: Tensor) -> None:
    if not values.is_meta and not values.float().isfinite().all():
        raise ConfigError(f"{name} has a value that is not finite. {DAMAGED}")


def reordered_form(form: Form, shard: Shard) -> Form:
    """A rank that has only some of the inputs has a few of every group. Small groups then need less padding."""
    group_size = form.group_size
    if len(shard.own_inputs) < shard.inputs:
        group_size = min(group_size, _SHARED_GROUP)
    return dataclasses.replace(form, group_size=group_size, reordered=True)


def read_groups(checkpoint: Checkpoint, name: str, shard: Shard, group_size: int) -> Tensor:
    """int64 [own inputs]: each input's group, from a g_idx. One that is all -1 was never filled in."""
    groups = checkpoint.take(name, shard.inputs, dtype=torch.int32).long()
    if (groups == -1).all():
        groups = torch.arange(shard.inputs) // (group_size or shard.inputs)
    count = count_groups(shard, group_size)
    if groups.min() < 0 or groups.max() >= count:
        raise ConfigError(f"{name} must hold groups from 0 to {count - 1}. {DAMAGED}")
    return groups[as_slice(shard.own_inputs)]


def sort_by_group(
    form: Form, dtype: torch.dtype, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor
) -> Quantized:
    """Makes each group a run of columns, padded with zero weights to a multiple of the form's group size.

    `scales` and `zeros` have a column for each of the checkpoint's groups, and `groups` one entry for each input.
    """
    counts = groups.bincount(minlength=scales.shape[1])
    pieces = -(-counts // form.group_size)
    sources = torch.arange(len(counts)).repeat_interleave(pieces)  # the checkpoint's group, for each stored one
    column_groups = sources.repeat_interleave(form.group_size)
    padded_counts = pieces * form.group_size
    places = torch.arange(len(column_groups)) - (padded_counts.cumsum(0) - padded_counts)[column_groups]
    is_padding = places >= counts[column_groups]
    # Padding repeats its group's last input, which leaves the largest of a block's activations as it is.
    places = places.minimum(counts[column_groups] - 1)
    order = groups.argsort(stable=True)[(counts.cumsum(0) - counts)[column_groups] + places]

    codes = codes[:, order]
    codes[:, is_padding] = form.middle if zeros is None else zeros[:, column_groups[is_padding]]
    if zeros is not None:
        zeros = zeros[:, sources]
    return Quantized(form, dtype, codes, scales[:, sources], zeros, order=order.int())
