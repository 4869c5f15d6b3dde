"""The reference kernel set. No operation reads a tensor's values on the host."""

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.core.config import MASK_BITS
from pdspec.distributed.group import ALONE, Group
from pdspec.kernels.interface import Draws, Forward, KvCache, Matrix, Rotary, Rows, Rules
from pdspec.kernels.reference import logits as logit_ops
from pdspec.kernels.reference import sampler
from pdspec.kernels.reference.trees import TreeOps


class ReferenceKernels(TreeOps):
    name = "reference"

    def __init__(self, device: str | torch.device = "cpu", group: Group = ALONE) -> None:
        self.device = torch.device(device)
        self.group = group

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        bias = None if bias is None else bias.to(self.device, self.activation_dtype(weight.dtype))
        outputs = weight.shape[0] // 2 if gated else weight.shape[0]
        return Matrix(weight.to(self.device, copy=True), bias, outputs, weight.shape[1], gated)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return table.data[tokens].to(self.activation_dtype(table.data.dtype))

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = functional.linear(x, matrix.data.to(x.dtype), matrix.bias)
        return functional.silu(out[:, : matrix.outputs]) * out[:, matrix.outputs :] if matrix.gated else out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        return _rms_norm(x.float(), weight, eps).to(x.dtype)

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)

    def add(self, x: Tensor, update: Tensor) -> Tensor:
        return x.add_(update)

    def rope_and_store(self, qkv: Tensor, rows: Rows, rotary: Rotary, kv: KvCache, layer: int) -> Tensor:
        pages = kv.layer(layer)
        _, heads, _, page_size, head_dim = pages.shape
        every_head = qkv.float().view(len(qkv), -1, head_dim)
        q, k, v = every_head.split([every_head.shape[1] - 2 * heads, heads, heads], dim=1)
        if rotary.q_norm is not None and rotary.k_norm is not None:
            q, k = _rms_norm(q, rotary.q_norm, rotary.eps), _rms_norm(k, rotary.k_norm, rotary.eps)
        angles = rotary.table[rows.positions, None]
        limit = torch.finfo(pages.dtype).max
        entries = torch.stack([_rotate(k, angles), v], dim=2).clamp(-limit, limit)
        pages[rows.slots // page_size, :, :, rows.slots % page_size] = entries.to(pages.dtype)
        return _rotate(q, angles).flatten(1).to(qkv.dtype)

    def attention(self, q: Tensor, rows: Rows, kv: KvCache, layer: int, window: int = 0) -> Tensor:
        pages = kv.layer(layer)
        _, heads, _, _, head_dim = pages.shape
        # Each row's whole page table: [2, rows, heads, slots, head_dim]
        keys, values = pages[kv.page_table[rows.seats]].permute(3, 0, 2, 1, 4, 5).flatten(3, 4).float()
        bit = torch.arange(keys.shape[2], device=q.device) - rows.prefixes[:, None]
        in_mask = (bit < MASK_BITS) & ((rows.masks[:, None] >> bit.clamp(0, MASK_BITS - 1)) & 1 == 1)
        visible = (bit < 0) | in_mask
        if window:
            visible &= visible.sum(1, keepdim=True) - visible.cumsum(1) < window
        scores = q.float().view(len(q), heads, -1, head_dim) @ keys.transpose(2, 3) * head_dim**-0.5
        weights = scores.masked_fill(~visible[:, None, None], -torch.inf).softmax(-1)
        return torch.matmul(weights, values).flatten(1).to(q.dtype)

    def adjust(self, logits: Tensor, rules: Rules) -> Tensor:
        return logit_ops.adjust(logits, rules)

    def score(self, logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
        return logit_ops.score(logits, tokens)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampler.perturb(logits, draws).argmax(1)

    def rank(self, logits: Tensor, draws: Draws, count: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        perturbed = sampler.perturb(logits, draws, ids)
        columns = perturbed.argsort(dim=1, descending=True, stable=True)[:, :count]
        return columns if ids is None else ids[columns].long(), perturbed.log_softmax(1).gather(1, columns)

    def copy_slots(self, kv: KvCache, source: Tensor, destination: Tensor) -> None:
        size = kv.data.shape[4]
        kv.data[destination // size, :, :, :, destination % size] = kv.data[source // size, :, :, :, source % size]

    def record(self, forward: Forward) -> Forward:
        return forward


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, -1), angles.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
