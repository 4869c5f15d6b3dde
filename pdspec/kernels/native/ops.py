"""Hands tensors to the C++ kernels. Activations are float32, whatever the type of the weights and KV."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from pdspec import _kernels
from pdspec.core.request import MOST_ALTERNATIVES
from pdspec.device.memory import Arena
from pdspec.distributed.group import ALONE, Group
from pdspec.kernels.interface import Draws, Forward, KvCache, Matrix, Rotary, Rows, Rules
from pdspec.kernels.native.replay import Launcher, Replayed
from pdspec.kernels.reference.logits import mask, penalise, score
from pdspec.kernels.reference.trees import TreeOps

_DTYPES = {torch.float32: _kernels.DType.f32, torch.bfloat16: _kernels.DType.bf16, torch.float16: _kernels.DType.f16}


@dataclass(frozen=True)
class _Packed(Matrix):
    native: _kernels.Packed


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

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        weight, lanes, parts = weight.contiguous(), self._cpu.lanes, 2 if gated else 1
        outputs, inputs, per_panel = weight.shape[0] // parts, weight.shape[1], 2 * lanes // parts
        panels, dtype = -(-outputs // per_panel), _DTYPES[weight.dtype]
        data = self._weights.take(self._cpu.packed_size(outputs, inputs, dtype, gated) * weight.itemsize)
        if bias is not None:
            padded = torch.nn.functional.pad(bias.float().view(parts, outputs), (0, panels * per_panel - outputs))
            bias = padded.view(parts, panels, per_panel).transpose(0, 1).contiguous()
        native = _kernels.Packed(data.data_ptr(), _floats(bias), outputs, inputs, dtype, gated)
        self._cpu.pack(weight.data_ptr(), weight[outputs:].data_ptr(), native)
        return _Packed(data, bias, outputs, inputs, gated, native)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        out = self._launcher.empty(len(tokens), table.inputs)
        return self._launcher.run(_kernels.embed(cast(_Packed, table).native, _longs(tokens), _floats(out)), out)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.shape[1] != matrix.inputs:
            raise ValueError(f"rows of {x.shape[1]} cannot multiply a matrix of {matrix.inputs} inputs")
        out = self._launcher.empty(len(x), matrix.outputs)
        return self._launcher.run(_kernels.linear(_floats(x), cast(_Packed, matrix).native, _floats(out)), out)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        out = self._launcher.empty(*x.shape)
        op = _kernels.norm(_floats(add), _floats(x), _floats(weight), _floats(out), x.shape[1], eps)
        return self._launcher.run(op, out)

    def join(self, *parts: Tensor) -> Tensor:
        out, column = self._launcher.empty(len(parts[0]), sum(part.shape[1] for part in parts)), 0
        for part in parts:
            start = _floats(out) + column * out.itemsize
            self._launcher.run(_kernels.place(_floats(part), start, part.shape[1], out.shape[1], False), out)
            column += part.shape[1]
        return out

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        return self._launcher.run(_kernels.place(_floats(update), _floats(x), x.shape[1], x.shape[1], True), x)

    def rope_and_store(self, qkv: Tensor, rows: Rows, rotary: Rotary, kv: KvCache, layer: int) -> Tensor:
        heads, head_dim = kv.data.shape[1], kv.data.shape[5]
        q = self._launcher.empty(len(qkv), qkv.shape[1] - 2 * heads * head_dim)
        op = _kernels.rope(
            _floats(qkv),
            _floats(rotary.table),
            _floats(rotary.q_norm),
            _floats(rotary.k_norm),
            rotary.eps,
            _longs(rows.positions),
            _longs(rows.slots),
            _layer_kv(kv, layer),
            q.shape[1] // head_dim,
            _floats(q),
        )
        return self._launcher.run(op, q)

    def attention(self, q: Tensor, rows: Rows, kv: KvCache, layer: int, window: int = 0) -> Tensor:
        out = self._launcher.empty(*q.shape)
        op = _kernels.attention(
            _floats(q),
            _layer_kv(kv, layer),
            _address(kv.page_table, torch.int32),
            kv.page_table.shape[1],
            _longs(rows.seats),
            _longs(rows.prefixes),
            _longs(rows.masks),
            q.shape[1] // kv.data.shape[5],
            window,
            _floats(out),
        )
        return self._launcher.run(op, out)

    def adjust(self, logits: Tensor, rules: Rules) -> Tensor:
        """The reference's arithmetic, on only the rows that need it."""
        adjusted = logits
        for change, needed in ((penalise, rules.penalties[rules.seats, 0]), (mask, rules.masked)):
            if len(rows := needed.nonzero()[:, 0]):
                own = rules._replace(seats=rules.seats[rows], nodes=rules.nodes[rows])
                adjusted = adjusted.index_copy(0, rows, change(adjusted[rows], own))
        return adjusted

    def score(self, logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
        scores = torch.zeros(len(logits), 1 + 2 * MOST_ALTERNATIVES)
        rows = (wanted >= 0).nonzero()[:, 0]
        return scores.index_copy_(0, rows, score(logits[rows], tokens[rows]))

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return self._draw(logits, draws, 1, None, None).view(-1)

    def rank(self, logits: Tensor, draws: Draws, count: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        scores = torch.empty(len(logits), count)
        return self._draw(logits, draws, count, ids, scores), scores

    def _draw(self, logits: Tensor, draws: Draws, count: int, ids: Tensor | None, scores: Tensor | None) -> Tensor:
        tokens = torch.empty(len(logits), count, dtype=torch.int64)
        op = _kernels.sample(
            _floats(logits),
            logits.shape[1],
            _floats(draws.settings),
            _longs(draws.seeds),
            _longs(draws.positions),
            0 if ids is None else _address(ids, torch.int32),
            count,
            _longs(tokens),
            _floats(scores),
        )
        return self._launcher.run(op, tokens)

    def copy_slots(self, kv: KvCache, source: Tensor, destination: Tensor) -> None:
        _, heads, layers, _, page_size, head_dim = kv.data.shape
        size = kv.data.itemsize
        op = _kernels.copy_slots(
            kv.data.data_ptr(),
            kv.data.stride(0) * size,
            page_size,
            heads * layers * 2,
            head_dim * size,
            _longs(source),
            _longs(destination),
        )
        self._launcher.run(op, destination.view(-1))

    def record(self, forward: Forward) -> Forward:
        # A recording holds only native calls, and collectives are not among them.
        return forward if self.group.rank.size > 1 else cast(Forward, Replayed(self._launcher, forward))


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
    _, heads, _, page_size, head_dim = pages.shape
    dtype = _DTYPES[pages.dtype]
    return _kernels.LayerKv(pages.data_ptr(), dtype, pages.stride(0), pages.stride(1), heads, page_size, head_dim)
