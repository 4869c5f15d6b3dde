"""Grows a tree of draft tokens by beam search, one level for each pass of a draft model."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from pdspec.core.draft_needs import DraftNeeds
from pdspec.device.batch import Candidates, ForwardBatch, SamplingTensors, Trees
from pdspec.device.request_states import RequestStates
from pdspec.kernels.indexing import Beam
from pdspec.kernels.interface import Kernels


class TreeDrafter(ABC):
    """The `propose` of a Drafter whose model predicts one token at a time."""

    def __init__(self, needs: DraftNeeds, states: RequestStates, kernels: Kernels) -> None:
        assert needs.tree
        self.shape = needs.tree
        self._slots_ahead = needs.draft_slots_ahead
        self._states = states
        self._kernels = kernels
        self._indexing = kernels.indexing(states)

    @abstractmethod
    def _decode(self, batch: ForwardBatch, parent_hidden: Tensor) -> Tensor:
        """The hidden states of one level's draft tokens, given those of their parents."""

    @abstractmethod
    def _topk(self, hidden: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        """The top-k tokens that follow each hidden state, and their logprobs."""

    def propose(self, req_indices: Tensor, last_hidden: Tensor, steps: int) -> tuple[Trees, Tensor]:
        """Follows the top-k nodes of each of `steps` levels, and keeps the best of all the candidates that it saw."""
        hidden = last_hidden
        beam = self._indexing.root_beam(req_indices, self.shape.topk)
        levels = [self._children(beam, hidden)]
        for depth in range(1, steps):
            best = self._kernels.top(levels[-1].scores, self.shape.topk)
            beam, batch, parents = self._indexing.follow(req_indices, beam, levels[-1], best, depth, self._slots_ahead)
            hidden = self._decode(batch, hidden[parents])
            levels.append(self._children(beam, hidden))

        candidates = Candidates(*(torch.cat(field, 1) for field in zip(*levels, strict=True)))
        return self._kernels.build_trees(candidates, self.shape.num_draft_tokens_at(steps), steps)

    def _children(self, beam: Beam, hidden: Tensor) -> Candidates:
        tokens, logprobs = self._topk(hidden, beam.sampling_params)
        group = self._kernels.group
        return self._indexing.children(beam, group.broadcast(tokens), group.broadcast(logprobs))
