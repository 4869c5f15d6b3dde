"""A quantised matrix as PyTorch's operations and the Triton kernels hold it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.kernels.matrix import Gate, Matrix
from pdspec.kernels.quantized import Form, Quantized

# The codes are padded to whole chunks. A chunk's 16-bit word j holds its inputs j, j + 32, j + 64 and j + 96, from
# the low bits up, or with eight bits j and j + 64. So a GPU widens two neighbouring inputs at once, with no shuffle.
CHUNK = 128


@dataclass(frozen=True)
class QuantizedMatrix(Matrix):
    """`data` is uint8 [rows, chunks * the bytes of a chunk]. A gated matrix has twice as many rows as outputs."""

    form: Form
    dtype: torch.dtype
    columns: int  # the stored inputs, without the padding
    scales: Tensor  # [groups, rows]
    zeros: Tensor | None  # [groups, rows]
    row_scales: Tensor | None
    order: Tensor | None

    @classmethod
    def pack(cls, weight: Quantized, bias: Tensor | None, gate: Gate | None, device: torch.device) -> "QuantizedMatrix":
        def moved(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(device).contiguous()

        rows, columns = weight.codes.shape
        data = functional.pad(weight.codes.to(device), (0, -columns % CHUNK)).contiguous()
        if weight.form.bits == 4:
            low, high = data.view(rows, -1, 2, 2, CHUNK // 4).unbind(3)
            data = low | high << 4
        else:
            data = data.view(rows, -1, 2, CHUNK // 2)
        return cls(
            data=torch.stack(data.unbind(2), 3).flatten(1),
            bias=bias,
            outputs=rows // 2 if gate else rows,
            inputs=weight.inputs,
            gate=gate,
            form=weight.form,
            dtype=weight.dtype,
            columns=columns,
            scales=weight.scales.T.to(device).contiguous(),
            zeros=None if weight.zeros is None else moved(weight.zeros.T),
            row_scales=moved(weight.row_scales),
            order=moved(weight.order),
        )

    def dequantize(self, rows: Tensor | slice) -> Tensor:
        """float32 [rows, columns]"""
        data = self.data[rows]
        planes = data.unflatten(1, (-1, CHUNK * self.form.bits // 16, 2)).unbind(3)
        if self.form.bits == 4:
            planes = tuple(nibbles for plane in planes for nibbles in (plane & 15, plane >> 4))
        codes = torch.cat(planes, 2).flatten(1)
        part = Quantized(
            self.form,
            self.dtype,
            codes[:, : self.columns],
            self.scales.T[rows],
            zeros=None if self.zeros is None else self.zeros.T[rows],
            row_scales=None if self.row_scales is None else self.row_scales[rows],
            order=self.order,
        )
        return part.dequantize()

    def in_order(self, x: Tensor) -> Tensor:
        """The activations that the stored columns multiply."""
        return x if self.order is None else x.index_select(1, self.order)
