"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from pdspec.core.rope_config import RopeConfig
from pdspec.layers.base import Source


def shared_rope_table(rope: RopeConfig | None, head_dim: int, source: Source, device: torch.device) -> Tensor:
    """One copy for all the layers that have these settings."""
    key = (rope, head_dim)
    if key not in source.shared:
        source.shared[key] = rope_table(rope, head_dim, source.positions).to(device)
    return source.shared[key]


def rope_table(rope: RopeConfig | None, head_dim: int, positions: int) -> Tensor:
    """float32 [positions, rotated]: cosines, then sines. A position's entry does not depend on the table's length.

    With no `rope` every angle is zero, which leaves queries and keys as they are.
    """
    if rope is None:
        zeros = torch.zeros(positions, head_dim // 2)
        return torch.cat([zeros + 1, zeros], 1)
    rotated = rope.rotated(head_dim)
    frequencies = 1.0 / rope.theta ** (torch.arange(0, rotated, 2).float() / rotated)
    kept = _share_kept(rope, frequencies)
    frequencies = frequencies * kept + frequencies / rope.factor * (1 - kept)
    # In float64, so that vectorised and scalar stretches of the table round to the same float32.
    angles = torch.outer(torch.arange(positions).float(), frequencies).double()
    return torch.cat([angles.cos().float(), angles.sin().float()], 1) * rope.attention_factor


def _share_kept(rope: RopeConfig, frequencies: Tensor) -> Tensor:
    """For each frequency, from 0 where it is slowed by the full factor to 1 where it is left alone."""
    if rope.kind == "llama3":
        turns = rope.original_length * frequencies / (2 * math.pi)
        return ((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns)).clamp(0, 1)
    if rope.kind == "yarn":
        pairs = len(frequencies)

        def pair_with(turns: float) -> float:
            return pairs * math.log(rope.original_length / (2 * math.pi * turns), rope.theta)

        first = max(pair_with(rope.fast_turns), 0)
        last = min(pair_with(rope.slow_turns), 2 * pairs - 1)
        if rope.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        return 1 - ((torch.arange(pairs) - first) / max(last - first, 1e-3)).clamp(0, 1)
    return torch.zeros_like(frequencies)
