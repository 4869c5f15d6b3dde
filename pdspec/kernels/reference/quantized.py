"""A quantised matrix as PyTorch's operations and the Triton kernels hold it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.kernels.matrix import Gate, Matrix
from pdspec.kernels.quantized import Form, Quantized

# The codes are padded to whole chunks. With four bits, byte j of a chunk holds its inputs j and j + CHUNK / 2, so that
# each nibble is one operand of a product, with no shuffle.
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
            low, high = data.view(rows, -1, 2, CHUNK // 2).unbind(2)
            data = (low | high << 4).flatten(1)
        return cls(
            data=data,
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
        codes = self.data[rows]
        if self.form.bits == 4:
            chunks = codes.view(len(codes), -1, CHUNK // 2)
            codes = torch.cat([chunks & 15, chunks >> 4], 2).flatten(1)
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
