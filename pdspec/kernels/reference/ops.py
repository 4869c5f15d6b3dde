"""The reference kernel set. No operation reads a tensor's values on the host."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.device.batch import Accepted, ForwardBatch, LogitsProcessors, SamplingTensors, ScheduledBatch
from pdspec.distributed.group import ALONE, Group
from pdspec.kernels.delta_net import DeltaWeights, StateCache
from pdspec.kernels.experts import Experts, ExpertWeights, Router, Routes, SharedExpert
from pdspec.kernels.interface import Forward, KvCache, LatentUp, Rotary
from pdspec.kernels.matrix import Gate, Matrix, require_gate
from pdspec.kernels.quantized import Form, Quantized, Weight
from pdspec.kernels.reference import experts as expert_ops
from pdspec.kernels.reference import latent, sampler
from pdspec.kernels.reference import logits as logit_ops
from pdspec.kernels.reference.attention import paged_attention, store
from pdspec.kernels.reference.delta_net import commit_states, delta_net
from pdspec.kernels.reference.quantized import QuantizedMatrix
from pdspec.kernels.reference.rowwise import apply_gate, reciprocal, rms_norm, rotate
from pdspec.kernels.reference.search import search_scales
from pdspec.kernels.reference.trees import TreeOps

_ROWS_AT_ONCE = 8192  # of a quantised matrix, while they are widened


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
        return apply_gate(matrix.gate, *out.chunk(2, dim=1))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        return rms_norm(x.float(), weight, eps).to(x.dtype)

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        return x.add_(update)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.mul_(factor)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x.mul_(gate.sigmoid())

    def rope_and_store(self, qkv: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int) -> Tensor:
        pages = kv.layer(layer)
        _, kv_heads, _, _, head_dim = pages.shape
        every_head = qkv.float().view(len(qkv), -1, head_dim)
        heads = every_head.shape[1] - 2 * kv_heads
        q, k, v = every_head.split([heads, kv_heads, kv_heads], dim=1)
        if rotary.q_norm is not None and rotary.k_norm is not None:
            q = rms_norm(q, rotary.q_norm, rotary.eps)
            k = rms_norm(k, rotary.k_norm, rotary.eps)
        angles = rotary.table[batch.positions, None]  # [tokens, 1, rotated]
        keys = rotate(k, angles) * reciprocal(rotary.key_scale)
        values = v * reciprocal(rotary.value_scale)
        entries = torch.stack([keys, values], dim=2)  # [tokens, kv_heads, 2, head_dim]
        store(pages, batch.slots, entries)
        return rotate(q, angles).flatten(1).to(qkv.dtype)

    def attention(
        self,
        q: Tensor,
        batch: ForwardBatch,
        kv: KvCache,
        layer: int,
        window: int = 0,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return paged_attention(q, batch, kv, layer, window, scale, sinks)

    def pack_latent(self, keys_up: Tensor, values_up: Tensor) -> LatentUp:
        return latent.UpMatrices.pack(keys_up, values_up, self.device)

    def store_latent(self, compressed: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int) -> None:
        latent.store_latent(compressed, batch, rotary, kv.layer(layer))

    def latent_attention(
        self, q: Tensor, batch: ForwardBatch, rotary: Rotary, up: LatentUp, kv: KvCache, layer: int, scale: float
    ) -> Tensor:
        return latent.latent_attention(q, batch, rotary, up, kv, layer, scale)

    def delta_net(
        self, qkvz: Tensor, ba: Tensor, batch: ForwardBatch, weights: DeltaWeights, cache: StateCache, layer: int
    ) -> Tensor:
        return delta_net(qkvz, ba, batch, weights, cache, layer)

    def commit_states(
        self, cache: StateCache, weights: DeltaWeights, batch: ScheduledBatch, accepted: Accepted, roots: Tensor
    ) -> None:
        commit_states(cache, weights, batch, accepted, roots)

    def pack_experts(self, weights: Iterable[ExpertWeights], held: range, gate: Gate) -> Experts:
        gate_up = []
        down = []
        for expert in weights:
            gate_up.append(self.pack(expert.gate_up, expert.gate_up_bias, gate))
            down.append(self.pack(expert.down, expert.down_bias))
        return expert_ops.ExpertMatrices(held, down[0].outputs, gate, tuple(gate_up), tuple(down))

    def route(self, x: Tensor, router: Router, slots: Tensor, page_size: int) -> Routes:
        return expert_ops.route(x, router, is_counted=slots >= page_size)

    def experts(self, x: Tensor, routes: Routes, experts: Experts, shared: SharedExpert | None = None) -> Tensor:
        assert isinstance(experts, expert_ops.ExpertMatrices)
        return expert_ops.mix(x, routes, experts, shared, self.linear)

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


def _quantized_linear(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
    x = matrix.in_order(x)
    runs = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(matrix.data), _ROWS_AT_ONCE))
    out = torch.cat([functional.linear(x, matrix.dequantize(rows).to(x.dtype)) for rows in runs], 1)
    return out if matrix.bias is None else out + matrix.bias
