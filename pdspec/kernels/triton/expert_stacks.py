"""A layer's experts as the Triton kernels hold them: each part of their matrices is one tensor, expert by expert."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from pdspec.kernels.experts import Experts, ExpertWeights
from pdspec.kernels.matrix import Gate, Matrix
from pdspec.kernels.quantized import Form, Weight
from pdspec.kernels.reference.quantized import QuantizedMatrix
from pdspec.kernels.triton.fp8 import as_bytes

_PARTS = ("data", "bias", "scales", "zeros", "row_scales", "order")
_NO_INPUT = -1


@dataclass(frozen=True)
class MatrixStack:
    """The tensors are those of a Matrix or a QuantizedMatrix, behind a dimension of experts. FP8 scales are bytes.

    Reordered experts are padded to the columns of the widest. Such a column's order is negative, and its input zero.
    """

    outputs: int
    inputs: int
    gate: Gate | None
    form: Form | None
    data: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    row_scales: Tensor | None = None
    order: Tensor | None = None


@dataclass(frozen=True)
class ExpertStacks(Experts):
    gate_up: MatrixStack
    down: MatrixStack


def stack_experts(
    weights: Iterable[ExpertWeights],
    held: range,
    gate: Gate,
    pack: Callable[[Weight, Tensor | None, Gate | None], Matrix],
) -> ExpertStacks:
    gate_ups = _Stacker(len(held))
    downs = _Stacker(len(held))
    for index, expert in zip(range(len(held)), weights, strict=True):
        gate_ups.put(index, pack(expert.gate_up, expert.gate_up_bias, gate))
        downs.put(index, pack(expert.down, expert.down_bias, None))
    gate_up = gate_ups.finish()
    down = downs.finish()
    if (down.outputs, down.inputs) != (gate_up.inputs, gate_up.outputs):
        raise ValueError(f"every expert must go from {gate_up.inputs} values to {gate_up.outputs}, and back")
    return ExpertStacks(held, down.outputs, gate, gate_up, down)


class _Stacker:
    """Copies each matrix into its place as it arrives, so that only one is ever held twice."""

    _kind: tuple[int, int, Gate | None, Form | None]

    def __init__(self, count: int) -> None:
        self._count = count
        self._stacks: dict[str, Tensor] = {}

    def put(self, index: int, matrix: Matrix) -> None:
        form = matrix.form if isinstance(matrix, QuantizedMatrix) else None
        kind = (matrix.outputs, matrix.inputs, matrix.gate, form)
        parts = {name: as_bytes(part) for name in _PARTS if (part := getattr(matrix, name, None)) is not None}
        if index and (kind != self._kind or parts.keys() != self._stacks.keys()):
            raise ValueError("every expert of a layer must have the same sizes, forms and biases")
        self._kind = kind
        for name, part in parts.items():
            _corner(self._with_room(name, part)[index], part.shape).copy_(part)

    def finish(self) -> MatrixStack:
        outputs, inputs, gate, form = self._kind
        return MatrixStack(outputs, inputs, gate, form, **self._stacks)

    def _with_room(self, name: str, part: Tensor) -> Tensor:
        """That stack. It grows only for a reordered matrix that is the widest so far."""
        old = self._stacks.get(name)
        shape = torch.Size([self._count, *part.shape])
        if old is not None:
            shape = torch.Size(map(max, shape, old.shape))
            if shape == old.shape:
                return old
        new = self._stacks[name] = part.new_full(shape, _NO_INPUT if name == "order" else 0)
        if old is not None:
            _corner(new, old.shape).copy_(old)
        return new


def _corner(tensor: Tensor, shape: torch.Size) -> Tensor:
    return tensor if tensor.shape == shape else tensor[tuple(map(slice, shape))]
