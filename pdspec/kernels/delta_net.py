"""The operands of the kernels for gated delta nets."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pdspec.core.state_layout import StateLayout

L2_EPS = 1e-6  # under the root, where queries and keys are normalised


@dataclass(frozen=True)
class DeltaWeights:
    """float32, for this rank's heads of one layer. A stack has a first dimension more, for its layers."""

    conv: Tensor  # [key_heads, conv_size, channels], from the oldest input to the newest
    decay_rate: Tensor  # [value_heads]: exp(A_log)
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float

    @classmethod
    def stack(cls, layers: Sequence["DeltaWeights"]) -> "DeltaWeights":
        by_field = zip(*((each.conv, each.decay_rate, each.dt_bias, each.norm) for each in layers), strict=True)
        conv, decay_rate, dt_bias, norm = map(torch.stack, by_field)
        return cls(conv, decay_rate, dt_bias, norm, layers[0].eps)


@dataclass(frozen=True)
class StateCache:
    """The running requests' recurrent states. All but `data` are by request index.

    A request whose first page is the padding page has no state. Its tokens change nothing, and give zeros.
    """

    layout: StateLayout
    data: Tensor  # float32 [pages, key_heads, layout.page_floats]; only the pages are strided
    pages: Tensor  # int32 [requests, layout.pages]
    snapshot_pages: Tensor  # int32 [requests, layout.snapshot_pages]
    snapshot_at: Tensor  # int64: a state that comes to hold so many tokens is also written to its snapshot pages
    # int64: whether the request may be withdrawn in mid-step, so that even a root with no draft tokens must wait.
    tentative: Tensor

    @property
    def key_heads(self) -> int:
        return self.data.shape[1]


def require_projections(qkvz: Tensor, ba: Tensor, cache: StateCache) -> None:
    """For kernels that take addresses."""
    config = cache.layout.config
    expected = (cache.key_heads * config.projected, cache.key_heads * 2 * config.group)
    if (qkvz.shape[1], ba.shape[1]) != expected:
        raise ValueError(f"rows of {qkvz.shape[1]} and {ba.shape[1]} do not match a state that takes {expected}")
