"""Passes tensors to the C++ kernels. Activations are float32, whatever the type of the weights and KV."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from pdspec import _kernels
from pdspec.core.request import MAX_TOP_LOGPROBS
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
from pdspec.kernels.interface import Forward, KvCache, LatentUp, Rotary
from pdspec.kernels.matrix import Gate, Matrix, require_gate
from pdspec.kernels.native import attention as kv_ops
from pdspec.kernels.native import delta_net as state_ops
from pdspec.kernels.native import experts as expert_ops
from pdspec.kernels.native.addresses import address, floats, longs
from pdspec.kernels.native.indexing import NativeIndexing, accept, build_trees, top
from pdspec.kernels.native.packing import PackedExperts, PackedMatrix, Packer, has_integer_dots
from pdspec.kernels.native.replay import Launcher, Replayed
from pdspec.kernels.quantized import Form, Quantized, Weight
from pdspec.kernels.reference.logits import gather_logprobs, mask, penalise

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _recordable(method: _Method) -> _Method:
    """Marks a kernel that a recording can hold. Its own allocations and views are hidden from the guard."""

    @functools.wraps(method)
    def call(self: "NativeKernels", *args: Any, **kwargs: Any) -> Any:
        tape = self._launcher.tape
        if tape is None:
            return method(self, *args, **kwargs)
        with tape.guard.pause():
            return method(self, *args, **kwargs)

    return cast(_Method, call)


class NativeKernels:
    device = torch.device("cpu")

    def __init__(self, threads: int, instruction_set: str | None = None, group: Group = ALONE) -> None:
        self.group = group
        instruction_set = instruction_set or _kernels.Cpu.instruction_sets()[0]
        self.name = f"C++ {instruction_set}"
        self._cpu = _kernels.Cpu(instruction_set, threads)
        self._launcher = Launcher(self._cpu)
        self._packer = Packer(self._cpu)

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def activation_format(self, form: Form, dtype: torch.dtype) -> str:
        return "int8" if has_integer_dots(form, dtype) else ""

    def quantize(self, weight: Tensor, form: Form) -> Quantized:
        return self._packer.quantize(weight, form)

    def pack(self, weight: Weight, bias: Tensor | None = None, gate: Gate | None = None) -> Matrix:
        require_gate(gate)
        return self._packer.pack(weight, bias, gate)

    @_recordable
    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        tokens = self._launcher.per_token(tokens)
        packed = cast(PackedMatrix, table)
        out = self._launcher.empty(tokens.shape[0], table.inputs if packed.order is None else len(packed.order))
        op = _kernels.embed(packed.native, longs(tokens), floats(out))
        return self._launcher.run(op, out)

    @_recordable
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        x = self._launcher.activations(x)
        num_tokens, inputs = x.shape
        if inputs != matrix.inputs:
            raise ValueError(f"rows of {inputs} cannot multiply a matrix of {matrix.inputs} inputs")
        packed = cast(PackedMatrix, matrix)
        if packed.order is not None:
            x = self._gather(x, packed.order)
        out = self._launcher.empty(num_tokens, matrix.outputs)
        op = _kernels.linear(floats(x), packed.native, floats(out))
        return self._launcher.run(op, out)

    def _gather(self, x: Tensor, order: Tensor) -> Tensor:
        out = self._launcher.empty(x.shape[0], len(order))
        op = _kernels.gather(floats(x), address(order, torch.int32), floats(out), x.shape[1], len(order))
        return self._launcher.run(op, out)

    @_recordable
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        residual = self._launcher.activations(x)
        num_tokens, size = x.shape
        if weight.shape != (size,):
            raise ValueError(f"rows of {size} cannot take a norm's weight of shape {list(weight.shape)}")
        weight = self._launcher.dense(weight)
        if add is not None:
            add = self._update(add, x)
        out = self._launcher.empty(num_tokens, size)
        op = _kernels.norm(floats(add), floats(residual), floats(weight), floats(out), size, eps)
        self._launcher.run(op, out)
        if add is not None:
            _write_back(residual, x)
        return out

    @_recordable
    def join(self, *parts: Tensor) -> Tensor:
        parts = tuple(map(self._launcher.activations, parts))
        num_tokens = parts[0].shape[0]
        if any(part.shape[0] != num_tokens for part in parts):
            raise ValueError(f"parts of {[len(part) for part in parts]} tokens cannot be joined")
        out = self._launcher.empty(num_tokens, sum(part.shape[1] for part in parts))
        start = floats(out)
        for part in parts:
            op = _kernels.place(floats(part), start, part.shape[1], out.shape[1], False)
            self._launcher.run(op, out)
            start += part.shape[1] * out.itemsize
        return out

    @_recordable
    def add(self, x: Tensor, update: Tensor) -> Tensor:
        out = self._launcher.activations(x)
        update = self._update(update, x)
        op = _kernels.place(floats(update), floats(out), x.shape[1], x.shape[1], True)
        return _write_back(self._launcher.run(op, out), x)

    @_recordable
    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self._launcher.activations(x)
        op = _kernels.scale(floats(out), x.shape[1], factor)
        return _write_back(self._launcher.run(op, out), x)

    @_recordable
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        out = self._launcher.activations(x)
        gate = self._update(gate, x)
        op = _kernels.sigmoid_gate(floats(out), floats(gate), x.shape[1])
        return _write_back(self._launcher.run(op, out), x)

    @_recordable
    def rope_and_store(self, qkv: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int) -> Tensor:
        return kv_ops.rope_and_store(self._launcher, qkv, batch, rotary, kv, layer)

    @_recordable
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
        return kv_ops.attention(self._launcher, q, batch, kv, layer, window, scale, sinks)

    def pack_latent(self, keys_up: Tensor, values_up: Tensor) -> LatentUp:
        return self._packer.pack_latent(keys_up, values_up)

    @_recordable
    def store_latent(self, compressed: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int) -> None:
        kv_ops.store_latent(self._launcher, compressed, batch, rotary, kv, layer)

    @_recordable
    def latent_attention(
        self, q: Tensor, batch: ForwardBatch, rotary: Rotary, up: LatentUp, kv: KvCache, layer: int, scale: float
    ) -> Tensor:
        return kv_ops.latent_attention(self._launcher, q, batch, rotary, up, kv, layer, scale)

    @_recordable
    def delta_net(
        self, qkvz: Tensor, ba: Tensor, batch: ForwardBatch, weights: DeltaWeights, cache: StateCache, layer: int
    ) -> Tensor:
        return state_ops.delta_net(self._launcher, qkvz, ba, batch, weights, cache, layer)

    def commit_states(
        self, cache: StateCache, weights: DeltaWeights, batch: ScheduledBatch, accepted: Accepted, roots: Tensor
    ) -> None:
        state_ops.commit_states(self._launcher, cache, weights, batch, accepted, roots)

    def pack_experts(self, weights: Iterable[ExpertWeights], held: range, gate: Gate) -> Experts:
        require_gate(gate)
        return self._packer.pack_experts(weights, held, gate)

    @_recordable
    def route(self, x: Tensor, router: Router, slots: Tensor, page_size: int) -> Routes:
        return expert_ops.route(self._launcher, self.linear(x, router.matrix), router, slots, page_size)

    @_recordable
    def experts(self, x: Tensor, routes: Routes, experts: Experts, shared: SharedExpert | None = None) -> Tensor:
        return expert_ops.mix(
            self._launcher, self._launcher.activations(x), routes, cast(PackedExperts, experts), shared
        )

    def _update(self, update: Tensor, x: Tensor) -> Tensor:
        """What changes `x` in place, broadcast as PyTorch would."""
        update = self._launcher.per_token(update)
        if update.shape == x.shape:
            return update
        return self._launcher.dense(update.expand_as(x))

    def adjust(self, logits: Tensor, processors: LogitsProcessors) -> Tensor:
        """The reference's arithmetic, on only the rows that need it."""
        has_penalties = processors.penalties[processors.req_indices, 0]
        for change, needed in ((penalise, has_penalties), (mask, processors.masked)):
            rows = needed.nonzero()[:, 0]
            if len(rows):
                own = processors._replace(req_indices=processors.req_indices[rows], nodes=processors.nodes[rows])
                logits = logits.index_copy(0, rows, change(logits[rows], own))
        return logits

    def gather_logprobs(self, logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
        logprobs = torch.zeros(len(logits), 1 + 2 * MAX_TOP_LOGPROBS)
        rows = (wanted[:, 0] >= 0).nonzero()[:, 0]
        return logprobs.index_copy_(0, rows, gather_logprobs(logits[rows], tokens[rows], wanted[rows]))

    def sample(self, logits: Tensor, sampling_params: SamplingTensors) -> Tensor:
        return self._sample(logits, sampling_params, 1, None, None).view(-1)

    def topk(
        self, logits: Tensor, sampling_params: SamplingTensors, count: int, ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        logprobs = torch.empty(len(logits), count)
        return self._sample(logits, sampling_params, count, ids, logprobs), logprobs

    def _sample(
        self, logits: Tensor, sampling_params: SamplingTensors, count: int, ids: Tensor | None, logprobs: Tensor | None
    ) -> Tensor:
        logits = logits.contiguous()
        tokens = torch.empty(len(logits), count, dtype=torch.int64)
        op = _kernels.sample(
            floats(logits),
            logits.shape[1],
            floats(sampling_params.settings),
            longs(sampling_params.seeds),
            longs(sampling_params.positions),
            0 if ids is None else address(ids, torch.int32),
            count,
            longs(tokens),
            floats(logprobs),
        )
        return self._launcher.run(op, tokens)

    def indexing(self, states: RequestStates) -> NativeIndexing:
        return NativeIndexing(states)

    def top(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return top(scores, count)

    def build_trees(self, candidates: Candidates, num_draft_tokens: int, depth: int) -> tuple[Trees, Tensor]:
        return build_trees(candidates, num_draft_tokens)

    def accept(self, trees: Trees, num_draft_tokens: Tensor, samples: Tensor) -> Accepted:
        return accept(trees, num_draft_tokens, samples)

    def copy_slots(self, kv: KvCache, source: Tensor, destination: Tensor) -> None:
        _, kv_heads, layers, planes, page_size, head_dim = kv.data.shape
        size = kv.data.itemsize
        op = _kernels.copy_slots(
            kv.data.data_ptr(),
            kv.data.stride(0) * size,
            page_size,
            kv_heads * layers * planes,
            head_dim * size,
            longs(source),
            longs(destination),
        )
        self._launcher.run(op, destination.view(-1))

    def record(self, forward: Forward) -> Forward:
        # A recording holds only native calls, and collectives are not among them.
        return forward if self.group.rank.size > 1 else cast(Forward, Replayed(self._launcher, forward))


def _write_back(result: Tensor, x: Tensor) -> Tensor:
    """Completes an operation in place on `x`, which may have run on a contiguous copy."""
    if result is not x:
        x.copy_(result)
    return x
