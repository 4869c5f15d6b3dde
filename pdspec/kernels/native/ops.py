"""Passes tensors to the C++ kernels. Activations are float32, whatever the type of the weights and KV."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from pdspec import _kernels
from pdspec.core.request import MAX_TOP_LOGPROBS
from pdspec.device.batch import ForwardBatch, LogitsProcessors, SamplingTensors
from pdspec.device.memory import Arena
from pdspec.distributed.group import ALONE, Group
from pdspec.kernels.interface import Forward, Gate, KvCache, Matrix, Rotary, require_activations, require_gate
from pdspec.kernels.native.replay import Launcher, Replayed
from pdspec.kernels.reference.logits import gather_logprobs, mask, penalise
from pdspec.kernels.reference.trees import TreeOps

_DTYPES = {torch.float32: _kernels.DType.f32, torch.bfloat16: _kernels.DType.bf16, torch.float16: _kernels.DType.f16}
_GATES = {None: _kernels.Gate.none, "silu": _kernels.Gate.silu, "gelu_tanh": _kernels.Gate.gelu_tanh}


@dataclass(frozen=True)
class _Packed(Matrix):
    native: _kernels.Packed


_Method = TypeVar("_Method", bound=Callable[..., Tensor])


def _recordable(method: _Method) -> _Method:
    """Marks a kernel that a recording can hold. Its own allocations and views are hidden from the guard."""

    @functools.wraps(method)
    def call(self: "NativeKernels", *args: Any, **kwargs: Any) -> Tensor:
        tape = self._launcher.tape
        if tape is None:
            return method(self, *args, **kwargs)
        with tape.guard.pause():
            return method(self, *args, **kwargs)

    return cast(_Method, call)


class NativeKernels(TreeOps):
    device = torch.device("cpu")

    def __init__(self, threads: int, instruction_set: str | None = None, group: Group = ALONE) -> None:
        self.group = group
        instruction_set = instruction_set or _kernels.Cpu.instruction_sets()[0]
        self.name = f"C++ {instruction_set}"
        self._cpu = _kernels.Cpu(instruction_set, threads)
        self._launcher = Launcher(self._cpu)
        self._weights = Arena()

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def pack(self, weight: Tensor, bias: Tensor | None = None, gate: Gate | None = None) -> Matrix:
        require_gate(gate)
        weight = weight.contiguous()
        halves = 2 if gate else 1
        outputs = weight.shape[0] // halves
        inputs = weight.shape[1]
        dtype = _DTYPES[weight.dtype]
        elements = self._cpu.packed_size(outputs, inputs, dtype, _GATES[gate])
        data = self._weights.take(elements * weight.itemsize)
        if bias is not None:
            bias = self._pack_bias(bias.float().view(halves, outputs))
        native = _kernels.Packed(data.data_ptr(), _floats(bias), outputs, inputs, dtype, _GATES[gate])
        self._cpu.pack(weight.data_ptr(), weight[outputs:].data_ptr(), native)
        return _Packed(data, bias, outputs, inputs, gate, native)

    def _pack_bias(self, bias: Tensor) -> Tensor:
        """From [halves, outputs] to [panels, halves, outputs in a panel]."""
        halves, outputs = bias.shape
        per_panel = 2 * self._cpu.lanes // halves
        padded = torch.nn.functional.pad(bias, (0, -outputs % per_panel))
        return padded.view(halves, -1, per_panel).transpose(0, 1).contiguous()

    @_recordable
    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        tokens = self._launcher.per_token(tokens)
        out = self._launcher.empty(tokens.shape[0], table.inputs)
        op = _kernels.embed(cast(_Packed, table).native, _longs(tokens), _floats(out))
        return self._launcher.run(op, out)

    @_recordable
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        x = self._activations(x)
        num_tokens, inputs = x.shape
        if inputs != matrix.inputs:
            raise ValueError(f"rows of {inputs} cannot multiply a matrix of {matrix.inputs} inputs")
        out = self._launcher.empty(num_tokens, matrix.outputs)
        op = _kernels.linear(_floats(x), cast(_Packed, matrix).native, _floats(out))
        return self._launcher.run(op, out)

    @_recordable
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        residual = self._activations(x)
        num_tokens, size = x.shape
        if weight.shape != (size,):
            raise ValueError(f"rows of {size} cannot take a norm's weight of shape {list(weight.shape)}")
        weight = self._launcher.dense(weight)
        if add is not None:
            add = self._update(add, x)
        out = self._launcher.empty(num_tokens, size)
        op = _kernels.norm(_floats(add), _floats(residual), _floats(weight), _floats(out), size, eps)
        self._launcher.run(op, out)
        if add is not None:
            _write_back(residual, x)
        return out

    @_recordable
    def join(self, *parts: Tensor) -> Tensor:
        parts = tuple(map(self._activations, parts))
        num_tokens = parts[0].shape[0]
        if any(part.shape[0] != num_tokens for part in parts):
            raise ValueError(f"parts of {[len(part) for part in parts]} tokens cannot be joined")
        out = self._launcher.empty(num_tokens, sum(part.shape[1] for part in parts))
        start = _floats(out)
        for part in parts:
            op = _kernels.place(_floats(part), start, part.shape[1], out.shape[1], False)
            self._launcher.run(op, out)
            start += part.shape[1] * out.itemsize
        return out

    @_recordable
    def add(self, x: Tensor, update: Tensor) -> Tensor:
        out = self._activations(x)
        update = self._update(update, x)
        op = _kernels.place(_floats(update), _floats(out), x.shape[1], x.shape[1], True)
        return _write_back(self._launcher.run(op, out), x)

    @_recordable
    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self._activations(x)
        op = _kernels.scale(_floats(out), x.shape[1], factor)
        return _write_back(self._launcher.run(op, out), x)

    @_recordable
    def rope_and_store(self, qkv: Tensor, batch: ForwardBatch, rotary: Rotary, kv: KvCache, layer: int) -> Tensor:
        _, kv_heads, _, _, _, head_dim = kv.data.shape
        qkv = self._activations(qkv, batch)
        positions = self._launcher.per_token(batch.positions)
        slots = self._launcher.per_token(batch.slots)
        table = self._launcher.dense(rotary.table)
        q_norm = None if rotary.q_norm is None else self._launcher.dense(rotary.q_norm)
        k_norm = None if rotary.k_norm is None else self._launcher.dense(rotary.k_norm)
        q = self._launcher.empty(qkv.shape[0], qkv.shape[1] - 2 * kv_heads * head_dim)
        op = _kernels.rope(
            _floats(qkv),
            _floats(table),
            _floats(q_norm),
            _floats(k_norm),
            rotary.eps,
            _longs(positions),
            _longs(slots),
            _layer_kv(kv, layer),
            q.shape[1] // head_dim,
            _floats(q),
        )
        return self._launcher.run(op, q)

    @_recordable
    def attention(
        self,
        q: Tensor,
        batch: ForwardBatch,
        kv: KvCache,
        layer: int,
        window: int = 0,
        scale: float | None = None,
    ) -> Tensor:
        head_dim = kv.data.shape[5]
        if scale is None:
            scale = _default_scale(head_dim)
        q = self._activations(q, batch)
        req_indices = self._launcher.per_token(batch.req_indices)
        prefixes = self._launcher.per_token(batch.prefixes)
        masks = self._launcher.per_token(batch.masks)
        page_table = self._launcher.dense(kv.page_table)
        out = self._launcher.empty(*q.shape)
        op = _kernels.attention(
            _floats(q),
            _layer_kv(kv, layer),
            _address(page_table, torch.int32),
            page_table.shape[1],
            _longs(req_indices),
            _longs(prefixes),
            _longs(masks),
            q.shape[1] // head_dim,
            window,
            scale,
            _floats(out),
        )
        return self._launcher.run(op, out)

    def _activations(self, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        """`x`, or a contiguous copy. The kernels trust their addresses, so shapes are checked here."""
        require_activations(x, batch)
        return self._launcher.per_token(x)

    def _update(self, update: Tensor, x: Tensor) -> Tensor:
        """What is added to `x`, broadcast as PyTorch would."""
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
            _floats(logits),
            logits.shape[1],
            _floats(sampling_params.settings),
            _longs(sampling_params.seeds),
            _longs(sampling_params.positions),
            0 if ids is None else _address(ids, torch.int32),
            count,
            _longs(tokens),
            _floats(logprobs),
        )
        return self._launcher.run(op, tokens)

    def copy_slots(self, kv: KvCache, source: Tensor, destination: Tensor) -> None:
        _, kv_heads, layers, _, page_size, head_dim = kv.data.shape
        size = kv.data.itemsize
        op = _kernels.copy_slots(
            kv.data.data_ptr(),
            kv.data.stride(0) * size,
            page_size,
            kv_heads * layers * 2,
            head_dim * size,
            _longs(source),
            _longs(destination),
        )
        self._launcher.run(op, destination.view(-1))

    def record(self, forward: Forward) -> Forward:
        # A recording holds only native calls, and collectives are not among them.
        return forward if self.group.rank.size > 1 else cast(Forward, Replayed(self._launcher, forward))


@functools.cache
def _default_scale(head_dim: int) -> float:
    """Rounded to float32 after the root and after the division. Rounding once would change some models' last bits."""
    return float(np.reciprocal(np.sqrt(np.float32(head_dim))))


def _write_back(result: Tensor, x: Tensor) -> Tensor:
    """Completes an operation in place on `x`, which may have run on a contiguous copy."""
    if result is not x:
        x.copy_(result)
    return x


def _address(tensor: Tensor, dtype: torch.dtype) -> int:
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise TypeError(f"expected a contiguous {dtype} tensor, got {tensor.dtype} with strides {tensor.stride()}")
    return tensor.data_ptr()


def _floats(tensor: Tensor | None) -> int:
    return 0 if tensor is None else _address(tensor, torch.float32)


def _longs(tensor: Tensor) -> int:
    return _address(tensor, torch.int64)


def _layer_kv(kv: KvCache, layer: int) -> _kernels.LayerKv:
    pages = kv.layer(layer)
    _, kv_heads, _, page_size, head_dim = pages.shape
    dtype = _DTYPES[pages.dtype]
    return _kernels.LayerKv(pages.data_ptr(), dtype, pages.stride(0), pages.stride(1), kv_heads, page_size, head_dim)
