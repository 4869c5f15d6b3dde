"""The reference kernel set. No operation reads a tensor's values on the host."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pdspec.core.config import MASK_BITS
from pdspec.device.batch import ForwardBatch, LogitsProcessors, SamplingTensors
from pdspec.distributed.group import ALONE, Group
from pdspec.kernels.interface import Forward, Gate, KvCache, Matrix, Rotary, require_gate
from pdspec.kernels.quantized import Form, Quantized, Weight
from pdspec.kernels.reference import logits as logit_ops
from pdspec.kernels.reference import sampler
from pdspec.kernels.reference.quantized import QuantizedMatrix
from pdspec.kernels.reference.search import search_scales
from pdspec.kernels.reference.trees import TreeOps

_ROWS_AT_ONCE = 8192  # of a quantised matrix, while they are widened
_ACTIVATIONS: dict[Gate, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


class ReferenceKernels(TreeOps):
    name = "reference"

    def __init__(self, device: str | torch.device = "cpu", group: Group = ALONE) -> None:
        self.device = torch.device(device)
        self.group = group

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def activation_format(self, form: Form, dtype: torch.dtype) -> str:
        return ""

    def quantize(self, weight: Tensor, form: Form) -> Quantized:
        return search_scales(weight.to(self.device), form)

    def pack(self, weight: Weight, bias: Tensor | None = None, gate: Gate | None = None) -> Matrix:
        require_gate(gate)
        if bias is not None:
            bias = bias.to(self.device, self.activation_dtype(weight.dtype))
        if isinstance(weight, Quantized):
            return QuantizedMatrix.pack(weight, bias, gate, self.device)
        outputs, inputs = weight.shape
        if gate:
            outputs //= 2
        return Matrix(weight.to(self.device, copy=True), bias, outputs, inputs, gate)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        if isinstance(table, QuantizedMatrix):
            return table.dequantize(tokens).to(self.activation_dtype(table.dtype))
        return table.data[tokens].to(self.activation_dtype(table.data.dtype))

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            out = _quantized_linear(x, matrix)
        else:
            out = functional.linear(x, matrix.data.to(x.dtype), matrix.bias)
        if matrix.gate is None:
            return out
        gate, up = out.chunk(2, dim=1)
        return _ACTIVATIONS[matrix.gate](gate) * up

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        return _rms_norm(x.float(), weight, eps).to(x.dtype)

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        return x.add_(update)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(factor)

    def rope_and_store(self, qkv: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int) -> Tensor:
        pages = kv.layer(layer)
        _, kv_heads, _, page_size, head_dim = pages.shape
        every_head = qkv.float().view(len(qkv), -1, head_dim)
        heads = every_head.shape[1] - 2 * kv_heads
        q, k, v = every_head.split([heads, kv_heads, kv_heads], dim=1)
        if rotary.q_norm is not None and rotary.k_norm is not None:
            q = _rms_norm(q, rotary.q_norm, rotary.eps)
            k = _rms_norm(k, rotary.k_norm, rotary.eps)
        angles = rotary.table[batch.positions, None]  # [tokens, 1, head_dim]
        keys = _rotate(k, angles) * _reciprocal(rotary.key_scale)
        values = v * _reciprocal(rotary.value_scale)
        entries = torch.stack([keys, values], dim=2)  # [tokens, kv_heads, 2, head_dim]
        limit = torch.finfo(pages.dtype).max
        entries = entries.clamp(-limit, limit).to(pages.dtype)
        pages[batch.slots // page_size, :, :, batch.slots % page_size] = entries
        return _rotate(q, angles).flatten(1).to(qkv.dtype)

    def attention(
        self, q: Tensor, batch: ForwardBatch, kv: KvCache, layer: int, window: int = 0, scale: float | None = None
    ) -> Tensor:
        pages = kv.layer(layer)
        _, kv_heads, _, _, head_dim = pages.shape
        if scale is None:
            scale = head_dim**-0.5
        # Each token gets a copy of every page in its request's table: [tokens, kv_heads, slots, head_dim].
        own_pages = pages[kv.page_table[batch.req_indices]]
        keys, values = own_pages.permute(3, 0, 2, 1, 4, 5).flatten(3, 4).float()
        hidden = ~visible_slots(batch.prefixes, batch.masks, keys.shape[2], window)

        queries = q.float().view(len(q), kv_heads, -1, head_dim)
        scores = queries @ keys.transpose(2, 3) * scale  # [tokens, kv_heads, group, slots]
        weights = scores.masked_fill(hidden[:, None, None], -torch.inf).softmax(-1)
        # A hidden slot may lie in the padding page, and a weight of zero would not hide a NaN there.
        values.masked_fill_(hidden[:, None, :, None], 0)
        return torch.matmul(weights, values).flatten(1).to(q.dtype)

    def adjust(self, logits: Tensor, processors: LogitsProcessors) -> Tensor:
        return logit_ops.adjust(logits, processors)

    def gather_logprobs(self, logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
        return logit_ops.gather_logprobs(logits, tokens, wanted)

    def sample(self, logits: Tensor, sampling_params: SamplingTensors) -> Tensor:
        return sampler.perturb(logits, sampling_params).argmax(1)

    def topk(
        self, logits: Tensor, sampling_params: SamplingTensors, count: int, ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        perturbed = sampler.perturb(logits, sampling_params, ids)
        columns = perturbed.argsort(dim=1, descending=True, stable=True)[:, :count]
        logprobs = perturbed.log_softmax(1).gather(1, columns)
        if ids is None:
            return columns, logprobs
        return ids[columns].long(), logprobs

    def copy_slots(self, kv: KvCache, source: Tensor, destination: Tensor) -> None:
        page_size = kv.data.shape[4]
        entries = kv.data[source // page_size, :, :, :, source % page_size]
        kv.data[destination // page_size, :, :, :, destination % page_size] = entries

    def record(self, forward: Forward) -> Forward:
        return forward


def visible_slots(prefixes: Tensor, masks: Tensor, num_slots: int, window: int) -> Tensor:
    """bool [tokens, num_slots]: the rule of ForwardBatch, then the window."""
    bit = torch.arange(num_slots, device=prefixes.device) - prefixes[:, None]
    bit_is_set = (masks[:, None] >> bit.clamp(0, MASK_BITS - 1)) & 1 == 1
    visible = (bit < 0) | (bit_is_set & (bit < MASK_BITS))
    if window:
        later_keys = visible.sum(1, keepdim=True) - visible.cumsum(1)
        visible &= later_keys < window
    return visible


def _quantized_linear(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
    x = matrix.in_order(x)
    runs = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(matrix.data), _ROWS_AT_ONCE))
    out = torch.cat([functional.linear(x, matrix.dequantize(rows).to(x.dtype)) for rows in runs], 1)
    return out if matrix.bias is None else out + matrix.bias


def _reciprocal(scale: float) -> float:
    """In float32, as the kernels take it."""
    return float(np.reciprocal(np.float32(scale)))


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = angles.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
