"""The routed experts of one layer: which of them a rank holds, and how they are read.

The ranks form --ep-size groups of neighbours. Each group has a run of whole experts, and its ranks share out each
expert's intermediate size, as they would an MLP's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.core.model_config import ModelConfig
from pdspec.core.moe_config import MoeConfig
from pdspec.kernels.experts import Experts, ExpertWeights
from pdspec.kernels.matrix import Gate
from pdspec.kernels.quantized import Quantized
from pdspec.layers.base import Layer, MatrixShape, Placement, Source
from pdspec.layers.shards import bias_tensors, common_form, cut_size, read_bias, read_shards, scheme_of
from pdspec.quant.interface import Shard, StoredTensor

FUSED = "gate_up_proj"  # the name of an expert's gate and up projections, where they are one tensor
FUSED_DOWN = "down_proj"


class ExpertStyle(NamedTuple):
    """How a family stores an expert, and what it computes."""

    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # where experts are stored apart
    gate: Gate = "silu"
    bias: bool = False
    interleaved: bool = False  # whether a fused tensor's rows alternate between the gate and the up projection


class ExpertsShape(NamedTuple):
    """One rank's experts of a layer, for the launch check."""

    held: range
    gate_up: MatrixShape
    down: MatrixShape


class RoutedExperts(Layer):
    packed: Experts

    def __init__(self, config: ModelConfig, moe: MoeConfig, style: ExpertStyle) -> None:
        super().__init__()
        self.is_fused = style.interleaved  # the checkpoint has the last word
        self._hidden_size = config.hidden_size
        self._size = moe.expert_size
        self._count = moe.routing.experts
        self._style = style

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        """Of every expert, since each rank checks the whole checkpoint."""
        tensors: dict[str, StoredTensor] = {}
        for number in range(self._count):
            gate_up, down = self._shards(path, number, range(self._size))
            for shard in (*gate_up, down):
                tensors |= scheme_of(shard, placement).tensors(shard)
            tensors |= bias_tensors([*gate_up, down], self._style.bias, placement)
        return tensors

    def shape(self, path: str, placement: Placement) -> ExpertsShape:
        """Refuses a layout that leaves this rank nothing."""
        held, own = self._share(path, placement)
        gate_up, down = self._shards(path, held[0], own)
        style = self._style
        return ExpertsShape(
            held,
            MatrixShape(len(own), self._hidden_size, style.bias, style.gate, common_form(gate_up, placement)),
            MatrixShape(self._hidden_size, len(own), style.bias, None, common_form([down], placement)),
        )

    def loaded_bytes(self, path: str, placement: Placement) -> int:
        held, gate_up, down = self.shape(path, placement)
        return len(held) * (gate_up.bytes_in(placement.dtype) + down.bytes_in(placement.dtype))

    def load(self, path: str, source: Source) -> None:
        held, own = self._share(path, source.placement)
        experts = [self._shards(path, number, own) for number in held]
        common_form([shard for gate_up, _ in experts for shard in gate_up], source.placement)
        common_form([down for _, down in experts], source.placement)
        self.packed = self.kernels.pack_experts(self._read(experts, source), held, self._style.gate)

    def _share(self, path: str, placement: Placement) -> tuple[range, range]:
        """This rank's experts, and its part of their intermediate size."""
        rank = placement.rank
        ranks_each = rank.size // placement.ep_size
        _, down = self._shards(path, 0, range(self._size))
        block = cut_size(down, placement)
        blocks = -(-self._size // block)
        if ranks_each > blocks or placement.ep_size > self._count:
            raise self._cannot_share(placement, block, blocks)
        held = Rank(rank.number // ranks_each, placement.ep_size).share(self._count)
        return held, Rank(rank.number % ranks_each, ranks_each).share_blocks(self._size, block)

    def _cannot_share(self, placement: Placement, block: int, blocks: int) -> ConfigError:
        ranks = placement.rank.size
        ep_size = placement.ep_size
        problem = f"--ep-size is {ep_size}, but a layer has only {self._count} experts"
        if ep_size <= self._count:
            problem = (
                f"--tp-size {ranks} with --ep-size {ep_size} would cut each expert {ranks // ep_size} ways, but its "
                f"{self._size} intermediate values have room for only {blocks}, in blocks of {block} that share a scale"
            )
        sizes = [str(size) for size in range(1, self._count + 1) if ranks % size == 0 and ranks // size <= blocks]
        remedy = f"use --ep-size {' or '.join(sizes)}" if sizes else "use a smaller --tp-size"
        return ConfigError(f"{problem}; {remedy}")

    def _shards(self, path: str, number: int, own: range) -> tuple[list[Shard], Shard]:
        """Those that make up an expert's gate and up projections, and that of its down projection."""
        size = self._size
        hidden = self._hidden_size
        prefix = f"{path}.{number}"
        if not self.is_fused:
            *first_names, down_name = self._style.names
            gate_up = [Shard(f"{prefix}.{name}", size, hidden, own, range(hidden)) for name in first_names]
            return gate_up, Shard(f"{prefix}.{down_name}", hidden, size, range(hidden), own)

        runs = [own, range(size + own.start, size + own.stop)]
        if self._style.interleaved:
            runs = [range(2 * own.start, 2 * own.stop)]
        gate_up = [Shard(f"{prefix}.{FUSED}", 2 * size, hidden, run, range(hidden)) for run in runs]
        return gate_up, Shard(f"{prefix}.{FUSED_DOWN}", hidden, size, range(hidden), own)

    def _read(self, experts: list[tuple[list[Shard], Shard]], source: Source) -> Iterator[ExpertWeights]:
        for gate_up_shards, down_shard in experts:
            gate_up = read_shards(gate_up_shards, source, self.kernels)
            gate_up_bias = read_bias(gate_up_shards, self._style.bias, source)
            if self.is_fused and self._style.interleaved:
                rows = torch.arange(len(gate_up_shards[0].own_outputs)).view(-1, 2).T.flatten()
                gate_up = gate_up.rows(rows) if isinstance(gate_up, Quantized) else gate_up[rows]
                gate_up_bias = None if gate_up_bias is None else gate_up_bias[rows]

            down_bias = read_bias([down_shard], self._style.bias, source)
            if down_bias is not None and down_shard.own_inputs.start:  # the first rank of the group adds it
                down_bias = torch.zeros_like(down_bias)
            yield ExpertWeights(gate_up, read_shards([down_shard], source, self.kernels), gate_up_bias, down_bias)
