"""The stored forms of a quantised matrix. Every format on disk converts to one of them without loss.

    weight[n, k] = (the value of codes[n, k] - the value of zeros[n, g]) * scales[n, g] * row_scales[n]

where g is the group of input k.

| Codes | The value of a code |
| --- | --- |
| int4, int8 | The code less 8, or less 128 |
| fp4 | E2M1: 0, 0.5, 1, 1.5, 2, 3, 4 or 6, with the sign in bit 3 |
| fp8 | E4M3 |
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Codes = Literal["int4", "int8", "fp4", "fp8"]

GROUP_STEP = 16  # every group size is a multiple of this
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, FP8)


@dataclass(frozen=True)
class Form:
    """All that decides which kernel multiplies by a matrix, and how much memory the matrix takes."""

    codes: Codes
    group_size: int  # in inputs; 0 means one group for each output
    scale_dtype: torch.dtype
    zeros: bool = False  # only with integer codes
    row_scales: bool = False
    reordered: bool = False  # whether the inputs are stored in another order, so that each group is one run
    activations: str = ""  # what the checkpoint asks for: int8, fp8 or fp4. Empty means the model's dtype

    def __str__(self) -> str:
        words = [self.codes, f"in groups of {self.group_size}" if self.group_size else "by output channel"]
        if self.zeros:
            words.append("with zero points")
        if self.reordered:
            words.append("in activation order")
        return " ".join(words)

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("int4", "fp4") else 8

    @property
    def middle(self) -> int:
        """The integer code whose value is 0."""
        return 1 << self.bits - 1

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group_size) if self.group_size else 1

    def bytes_of(self, outputs: int, inputs: int) -> int:
        group_bytes = self.scale_dtype.itemsize + self.zeros
        return outputs * (inputs * self.bits // 8 + self.groups(inputs) * group_bytes)


@dataclass(frozen=True)
class Quantized:
    """A matrix on its way from a checkpoint to the kernels."""

    form: Form
    dtype: torch.dtype  # the model's. Under float32, no product may round its activations
    codes: Tensor  # uint8 [outputs, stored inputs], one to a byte
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # uint8 [outputs, groups]
    row_scales: Tensor | None = None  # float32 [outputs]
    order: Tensor | None = None  # int32 [stored inputs]: the input that each column multiplies

    def __post_init__(self) -> None:
        """The kernels trust these, and would read past the end of another shape."""
        form = self.form
        outputs, columns = self.codes.shape
        by_group = (outputs, form.groups(columns))
        expected = {
            "codes": (torch.uint8, (outputs, columns)),
            "scales": (form.scale_dtype, by_group),
            "zeros": (torch.uint8, by_group) if form.zeros else None,
            "row_scales": (torch.float32, (outputs,)) if form.row_scales else None,
            "order": (torch.int32, (columns,)) if form.reordered else None,
        }
        for name, wanted in expected.items():
            tensor = getattr(self, name)
            found = None if tensor is None else (tensor.dtype, tuple(tensor.shape))
            if found != wanted:
                raise ValueError(f"the {name} of a matrix of {form} must be {wanted}, not {found}")
        has_float_zeros = form.zeros and form.codes in ("fp4", "fp8")
        if form.group_size % GROUP_STEP or form.scale_dtype not in SCALE_DTYPES or has_float_zeros:
            raise ValueError(f"no kernel has {form}, with {form.scale_dtype} scales")

    @property
    def inputs(self) -> int:
        """Of the activations. A reordered matrix may store some twice, as padding."""
        if self.order is None or self.order.is_meta:
            return self.codes.shape[1]
        return int(self.order.max()) + 1

    def rows(self, index: Tensor) -> "Quantized":
        return self._with({name: tensor[index] for name, tensor in self._by_output().items()})

    def padded(self, outputs: int) -> "Quantized":
        """With zero weights for any further outputs."""
        missing = outputs - len(self.codes)
        if not missing:
            return self
        padding = {name: rows.new_zeros(missing, *rows.shape[1:]) for name, rows in self._by_output().items()}
        return self._with({name: torch.cat([rows, padding[name]]) for name, rows in self._by_output().items()})

    def dequantize(self) -> Tensor:
        """float32 [outputs, stored inputs]"""
        values = values_of(self.codes, self.form)
        if self.zeros is not None:
            values -= self._by_column(values_of(self.zeros, self.form))
        values *= self._by_column(self.scales.float())
        if self.row_scales is not None:
            values *= self.row_scales[:, None]
        return values

    def to_plain(self) -> Tensor:
        """[outputs, inputs], rounded to the model's dtype."""
        values = self.dequantize()
        if self.order is not None:  # a column of padding has weights of zero
            values = values.new_zeros(len(values), self.inputs).index_add_(1, self.order, values)
        return values.to(self.dtype)

    def _by_column(self, by_group: Tensor) -> Tensor:
        if not self.form.group_size:
            return by_group
        return by_group.repeat_interleave(self.form.group_size, 1)[:, : self.codes.shape[1]]

    def _with(self, tensors: dict[str, Any]) -> "Quantized":
        return dataclasses.replace(self, **tensors)

    def _by_output(self) -> dict[str, Tensor]:
        tensors = {name: getattr(self, name) for name in ("codes", "scales", "zeros", "row_scales")}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}


Weight = Tensor | Quantized


def values_of(codes: Tensor, form: Form) -> Tensor:
    """float32"""
    if form.codes == "fp8":
        return codes.view(FP8).float()
    if form.codes != "fp4":
        return codes.float() - form.middle
    # Moved up, the bits are an fp16 of 2^-14 of the value.
    bits = codes.to(torch.int16)
    return ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).float() * 2.0**14


def stack(weights: Sequence[Weight]) -> Weight:
    """One above the other, and without a copy if there is only one. They must share a form and an order."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    parts = [weight._by_output() for weight in weights if isinstance(weight, Quantized)]
    return first._with({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
