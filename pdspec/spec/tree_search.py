"""Grows a tree of draft tokens by beam search, a level at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.core.draft_needs import DraftNeeds
from pdspec.device.batch import Candidates, ForwardBatch, SamplingTensors, Trees
from pdspec.device.request_states import RequestStates
from pdspec.kernels.indexing import Beam
from pdspec.kernels.interface import Kernels


class Level(NamedTuple):
    """The nodes whose children are chosen next: each request's root, or its top-k at one depth."""

    depth: int
    sampling_params: SamplingTensors  # for their children
    batch: ForwardBatch | None = None  # this and the next are None for the roots
    parents: Tensor | None = None  # [nodes]: indices into the level before


Expand = Callable[[Level], tuple[Tensor, Tensor]]  # gives each node's top-k tokens and their logprobs, [nodes, k]


class TreeSearch:
    def __init__(self, needs: DraftNeeds, states: RequestStates, kernels: Kernels) -> None:
        assert needs.tree
        self._shape = needs.tree
        self._slots_ahead = needs.draft_slots_ahead
        self._kernels = kernels
        self._indexing = kernels.indexing(states)

    def grow(self, req_indices: Tensor, steps: int, expand: Expand) -> tuple[Trees, Tensor]:
        """Follows the top-k nodes of each of `steps` levels, and keeps the best of all the candidates that it saw."""
        beam = self._indexing.root_beam(req_indices, self._shape.topk)
        levels = [self._children(beam, *expand(Level(0, beam.sampling_params)))]
        for depth in range(1, steps):
            best = self._kernels.top(levels[-1].scores, self._shape.topk)
            beam, batch, parents = self._indexing.follow(req_indices, beam, levels[-1], best, depth, self._slots_ahead)
            levels.append(self._children(beam, *expand(Level(depth, beam.sampling_params, batch, parents))))

        candidates = Candidates(*(torch.cat(field, 1) for field in zip(*levels, strict=True)))
        return self._kernels.build_trees(candidates, self._shape.num_draft_tokens_at(steps), steps)

    def _children(self, beam: Beam, tokens: Tensor, logprobs: Tensor) -> Candidates:
        group = self._kernels.group
        return self._indexing.children(beam, group.broadcast(tokens), group.broadcast(logprobs))
