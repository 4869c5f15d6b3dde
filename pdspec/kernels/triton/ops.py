"""The Triton kernel set. Activations have the model's dtype, and products with plain matrices go to cuBLAS."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.device.batch import (
    Accepted,
    Candidates,
    ForwardBatch,
    LogitsProcessors,
    SamplingTensors,
    ScheduledBatch,
    Trees,
)
from pdspec.device.request_states import RequestStates
from pdspec.distributed.group import ALONE, Group
from pdspec.kernels.delta_net import DeltaWeights, StateCache
from pdspec.kernels.experts import Experts, ExpertWeights, Router, Routes, SharedExpert
from pdspec.kernels.interface import KvCache, LatentUp, Rotary, require_activations
from pdspec.kernels.matrix import Gate, Matrix
from pdspec.kernels.quantized import Form
from pdspec.kernels.reference import ReferenceKernels
from pdspec.kernels.reference.quantized import QuantizedMatrix
from pdspec.kernels.triton import latent, routing, rowwise, sampler, tree
from pdspec.kernels.triton import logits as logit_ops
from pdspec.kernels.triton.attention import Attention
from pdspec.kernels.triton.delta_commit import commit_states
from pdspec.kernels.triton.delta_net import DeltaNet
from pdspec.kernels.triton.expert_stacks import ExpertStacks, stack_experts
from pdspec.kernels.triton.experts import ExpertProducts
from pdspec.kernels.triton.fp8 import as_bytes
from pdspec.kernels.triton.indexing import TritonIndexing
from pdspec.kernels.triton.quantized import QuantizedProduct, multiplies_fp8
from pdspec.kernels.triton.tiles import TileTable, Tiling


class TritonKernels(ReferenceKernels):
    """Quantising, packing, embedding, joining, adding and scaling stay the reference's."""

    name = "Triton"

    def __init__(self, device: str | torch.device, group: Group = ALONE) -> None:
        super().__init__(device, group)
        self.tiles = TileTable(self.device)
        processors = 4  # under the interpreter: enough that work is split
        if self.device.type == "cuda":
            processors = torch.cuda.get_device_properties(self.device).multi_processor_count
        self._attention = Attention(processors, self.tiles)
        self._quantized_product = QuantizedProduct(processors)
        self._expert_products = ExpertProducts()
        self._delta_net = DeltaNet()
        self._processors = processors

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def activation_format(self, form: Form, dtype: torch.dtype) -> str:
        return "fp8" if multiplies_fp8(form, dtype) else ""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            require_activations(x)
            out = self._quantized_product(x, matrix)
        else:
            out = functional.linear(x, matrix.data, matrix.bias)
        return rowwise.gate(out, matrix.gate) if matrix.gate else out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        return rowwise.rms_norm(x, weight, eps, add)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return rowwise.sigmoid_gate(x, gate)

    def rope_and_store(self, qkv: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int) -> Tensor:
        return rowwise.rope_and_store(qkv, batch, rotary, kv.layer(layer))

    def attention(
        self,
        q: Tensor,
        batch: ForwardBatch,
        kv: KvCache,
        layer: int,
        window: int = 0,
        scale: float | None = None,
        sinks: Tensor | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """A sweep passes the `tiling` that it is timing. Otherwise the tile table decides."""
        require_activations(q, batch)
        if scale is None:
            scale = kv.data.shape[5] ** -0.5
        return self._attention(q.contiguous(), batch, kv, layer, window, scale, sinks, tiling)

    def store_latent(self, compressed: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int) -> None:
        latent.store_latent(compressed, batch, rotary, kv.layer(layer))

    def latent_attention(
        self, q: Tensor, batch: ForwardBatch, rotary: Rotary, up: LatentUp, kv: KvCache, layer: int, scale: float
    ) -> Tensor:
        return latent.latent_attention(self._attention, q, batch, rotary, up, kv, layer, scale)

    def delta_net(
        self, qkvz: Tensor, ba: Tensor, batch: ForwardBatch, weights: DeltaWeights, cache: StateCache, layer: int
    ) -> Tensor:
        return self._delta_net(qkvz, ba, batch, weights, cache, layer)

    def commit_states(
        self, cache: StateCache, weights: DeltaWeights, batch: ScheduledBatch, accepted: Accepted, roots: Tensor
    ) -> None:
        commit_states(cache, weights, batch, accepted, roots)

    def pack_experts(self, weights: Iterable[ExpertWeights], held: range, gate: Gate) -> Experts:
        return stack_experts(weights, held, gate, self.pack)

    def route(self, x: Tensor, router: Router, slots: Tensor, page_size: int) -> Routes:
        return routing.route(x, router, slots, page_size, self._processors)

    def experts(self, x: Tensor, routes: Routes, experts: Experts, shared: SharedExpert | None = None) -> Tensor:
        assert isinstance(experts, ExpertStacks)
        return self._expert_products(x, routes, experts, shared)

    def adjust(self, logits: Tensor, processors: LogitsProcessors) -> Tensor:
        return logit_ops.adjust(logits.contiguous(), processors)

    def gather_logprobs(self, logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
        return logit_ops.gather_logprobs(logits.contiguous(), tokens, wanted)

    def sample(self, logits: Tensor, sampling_params: SamplingTensors) -> Tensor:
        return sampler.topk(logits.contiguous(), sampling_params, 1, None)[0].view(-1)

    def topk(
        self, logits: Tensor, sampling_params: SamplingTensors, count: int, ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return sampler.topk(logits.contiguous(), sampling_params, count, ids)

    def indexing(self, states: RequestStates) -> TritonIndexing:
        return TritonIndexing(states)

    def top(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return tree.top(scores, count)

    def build_trees(self, candidates: Candidates, num_draft_tokens: int, depth: int) -> tuple[Trees, Tensor]:
        return tree.build(candidates, num_draft_tokens)

    def accept(self, trees: Trees, num_draft_tokens: Tensor, samples: Tensor) -> Accepted:
        return tree.accept(trees, num_draft_tokens, samples)

    def copy_slots(self, kv: KvCache, source: Tensor, destination: Tensor) -> None:
        tree.copy_slots(as_bytes(kv.data), source, destination)
