"""The Triton kernel set. Activations have the type of the weights, and matrix products go to cuBLAS."""

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.device.request_states import Seats
from pdspec.distributed.group import ALONE, Group
from pdspec.kernels.interface import Accepted, Candidates, Draws, KvCache, Matrix, Rotary, Rows, Rules, Trees
from pdspec.kernels.reference import ReferenceKernels
from pdspec.kernels.triton import logits as logit_ops
from pdspec.kernels.triton import rowwise, sampler, tree
from pdspec.kernels.triton.attention import Attention
from pdspec.kernels.triton.indexing import TritonIndexing
from pdspec.kernels.triton.tiles import TileTable, Tiling


class TritonKernels(ReferenceKernels):
    """Packing, embedding and joining are single PyTorch calls already, and stay the reference's."""

    name = "Triton"

    def __init__(self, device: str | torch.device, group: Group = ALONE) -> None:
        super().__init__(device, group)
        self.tiles = TileTable(self.device)
        self._attention = Attention(self.device, self.tiles)

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = functional.linear(x, matrix.data, matrix.bias)
        return rowwise.gate(out) if matrix.gated else out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, add: Tensor | None = None) -> Tensor:
        return rowwise.rms_norm(x, weight, eps, add)

    def rope_and_store(self, qkv: Tensor, rows: Rows, rotary: Rotary, kv: KvCache, layer: int) -> Tensor:
        return rowwise.rope_and_store(qkv, rows, rotary, kv.layer(layer))

    def attention(
        self, q: Tensor, rows: Rows, kv: KvCache, layer: int, window: int = 0, tiling: Tiling | None = None
    ) -> Tensor:
        """A sweep passes the `tiling` that it is timing. Otherwise the tile table decides."""
        return self._attention(q, rows, kv, layer, window, tiling)

    def adjust(self, logits: Tensor, rules: Rules) -> Tensor:
        return logit_ops.adjust(logits, rules)

    def score(self, logits: Tensor, tokens: Tensor, wanted: Tensor) -> Tensor:
        return logit_ops.score(logits, tokens, wanted)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampler.draw(logits, draws, 1, None)[0].view(-1)

    def rank(self, logits: Tensor, draws: Draws, count: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return sampler.draw(logits, draws, count, ids)

    def indexing(self, seats: Seats) -> TritonIndexing:
        return TritonIndexing(seats)

    def top(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return tree.top(scores, count)

    def build_trees(self, candidates: Candidates, guesses: int, depth: int) -> tuple[Trees, Tensor]:
        return tree.build(candidates, guesses)

    def accept(self, trees: Trees, guesses: Tensor, samples: Tensor) -> Accepted:
        return tree.accept(trees, guesses, samples)

    def copy_slots(self, kv: KvCache, source: Tensor, destination: Tensor) -> None:
        tree.copy_slots(kv.data, source, destination)
