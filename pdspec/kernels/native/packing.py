"""Lays matrices out in the C++ kernels' panels."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from pdspec import _kernels
from pdspec.device.memory import Arena
from pdspec.kernels.experts import Experts, ExpertWeights
from pdspec.kernels.interface import LatentUp
from pdspec.kernels.matrix import Gate, Matrix
from pdspec.kernels.quantized import FP8, Form, Quantized, Weight, values_of
from pdspec.kernels.reference.search import PEAKS, SCALE_DTYPE

DTYPES = {
    torch.float32: _kernels.DType.f32,
    torch.bfloat16: _kernels.DType.bf16,
    torch.float16: _kernels.DType.f16,
    FP8: _kernels.DType.f8,
}
_LARGEST_BLOCK = 64  # of int8 activations


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    native: _kernels.Packed
    scaling: tuple[Tensor | None, ...] = ()  # what `native` points into, beside the data and the bias
    order: Tensor | None = None


@dataclass(frozen=True)
class PackedLatent(LatentUp):
    native: _kernels.HeadMatrices
    matrices: tuple[PackedMatrix, ...]  # what `native` points into


@dataclass(frozen=True)
class PackedExperts(Experts):
    native: _kernels.ExpertList
    matrices: tuple[PackedMatrix, ...]  # what `native` points into


def has_integer_dots(form: Form, dtype: torch.dtype) -> bool:
    return form.codes != "fp8" and dtype != torch.float32


class Packer:
    def __init__(self, cpu: _kernels.Cpu) -> None:
        self._cpu = cpu
        self._data_arena = Arena(_kernels.STREAMS)
        self._scale_arena = Arena()

    def quantize(self, weight: Tensor, form: Form) -> Quantized:
        weight = weight.contiguous()
        outputs, inputs = weight.shape
        codes = torch.empty(outputs, inputs, dtype=torch.uint8)
        scales = torch.empty(outputs, form.groups(inputs), dtype=SCALE_DTYPE)
        matrix = (weight.data_ptr(), DTYPES[weight.dtype], outputs, inputs)
        kind = _kernels.Codes[form.codes]
        self._cpu.search_scales(*matrix, form.group_size, kind, PEAKS[form.codes], codes.data_ptr(), scales.data_ptr())
        return Quantized(form, weight.dtype, codes, scales)

    def pack(self, weight: Weight, bias: Tensor | None, gate: Gate | None) -> PackedMatrix:
        if bias is not None:
            bias = self._by_panel(bias.float()[:, None], gate)
        if isinstance(weight, Tensor):
            data, native = self._pack_data(weight, bias, gate, _kernels.Quantization())
            return PackedMatrix(data, bias, _outputs(weight, gate), weight.shape[1], gate, native)

        form = weight.form
        scales = self._by_panel(weight.scales, gate)
        zeros = None
        row_scales = None
        if weight.zeros is not None:
            zeros = self._by_panel(values_of(weight.zeros, form).to(torch.int8), gate)
        if weight.row_scales is not None:
            row_scales = self._by_panel(weight.row_scales[:, None], gate)
        columns = weight.codes.shape[1]
        quantization = _kernels.Quantization(
            _kernels.Codes[form.codes],
            form.group_size or columns + -columns % _LARGEST_BLOCK,
            scales.data_ptr(),
            DTYPES[form.scale_dtype],
            _address(zeros),
            _address(row_scales),
            has_integer_dots(form, weight.dtype),
        )
        data, native = self._pack_data(weight.codes.view(FP8), bias, gate, quantization)
        outputs = _outputs(weight.codes, gate)
        return PackedMatrix(data, bias, outputs, weight.inputs, gate, native, (scales, zeros, row_scales), weight.order)

    def pack_latent(self, keys_up: Tensor, values_up: Tensor) -> PackedLatent:
        heads, nope_dim, latent_dim = keys_up.shape
        keys = [self.pack(head.T, None, None) for head in keys_up]
        values = [self.pack(head, None, None) for head in values_up]
        native = _kernels.HeadMatrices([matrix.native for matrix in keys], [matrix.native for matrix in values])
        return PackedLatent(heads, latent_dim, nope_dim, values_up.shape[1], native, (*keys, *values))

    def pack_experts(self, weights: Iterable[ExpertWeights], held: range, gate: Gate) -> PackedExperts:
        native = _kernels.ExpertList()
        matrices: list[PackedMatrix] = []
        for _, expert in zip(held, weights, strict=True):
            gate_up = self.pack(expert.gate_up, expert.gate_up_bias, gate)
            down = self.pack(expert.down, expert.down_bias, None)
            matrices += [gate_up, down]
            sizes = (matrices[0].inputs, matrices[0].outputs)
            if (gate_up.inputs, gate_up.outputs) != sizes or (down.outputs, down.inputs) != sizes:
                raise ValueError(f"every expert must go from {sizes[0]} values to {sizes[1]}, and back")
            native.append(gate_up.native, _address(gate_up.order), down.native, _address(down.order))
        return PackedExperts(held, matrices[0].inputs, gate, native, tuple(matrices))

    def _pack_data(
        self, rows: Tensor, bias: Tensor | None, gate: Gate | None, quantization: _kernels.Quantization
    ) -> tuple[Tensor, _kernels.Packed]:
        rows = rows.contiguous()
        outputs = _outputs(rows, gate)
        described = (
            _address(bias),
            outputs,
            rows.shape[1],
            DTYPES[rows.dtype],
            _kernels.Gate[gate or "none"],
            quantization,
        )
        data = self._data_arena.take(self._cpu.stream_bytes(_kernels.Packed(0, *described, 0)))
        native = _kernels.Packed(data.data_ptr(), *described, data.stride(0))
        self._cpu.pack(rows.data_ptr(), rows[outputs:].data_ptr(), native)
        return data, native

    def _by_panel(self, values: Tensor, gate: Gate | None) -> Tensor:
        """From [halves * outputs, groups] to [panels, groups, halves, outputs in a panel]."""
        halves = 2 if gate else 1
        outputs = _outputs(values, gate)
        groups = values.shape[1]
        per_panel = 2 * self._cpu.lanes // halves
        panels = -(-outputs // per_panel)
        padded = values.new_zeros(halves, panels * per_panel, groups)
        padded[:, :outputs] = values.reshape(halves, outputs, groups)
        laid_out = padded.view(halves, panels, per_panel, groups).permute(1, 3, 0, 2)
        return self._scale_arena.take(padded.nbytes)[0].view(values.dtype).view(laid_out.shape).copy_(laid_out)


def _outputs(rows: Tensor, gate: Gate | None) -> int:
    return len(rows) // 2 if gate else len(rows)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
