"""A drafter that takes one pass of its model for each level of a tree."""

from abc import ABC, abstractmethod

from torch import Tensor

from pdspec.core.draft_needs import DraftNeeds
from pdspec.device.batch import ForwardBatch, SamplingTensors, Trees
from pdspec.device.request_states import RequestStates
from pdspec.kernels.interface import Kernels
from pdspec.spec.tree_search import Level, TreeSearch


class TreeDrafter(ABC):
    """The `propose` of a Drafter whose model predicts one token at a time."""

    def __init__(self, needs: DraftNeeds, states: RequestStates, kernels: Kernels) -> None:
        assert needs.tree
        self.shape = needs.tree
        self._slots_ahead = needs.draft_slots_ahead
        self._states = states
        self._indexing = kernels.indexing(states)
        self._search = TreeSearch(needs, states, kernels)

    @abstractmethod
    def _decode(self, batch: ForwardBatch, parent_hidden: Tensor) -> Tensor:
        """The hidden states of one level's draft tokens, given those of their parents."""

    @abstractmethod
    def _topk(self, hidden: Tensor, sampling: SamplingTensors) -> tuple[Tensor, Tensor]:
        """The top-k tokens that follow each hidden state, and their logprobs."""

    def propose(self, req_indices: Tensor, last_hidden: Tensor, steps: int) -> tuple[Trees, Tensor]:
        hidden = last_hidden

        def expand(level: Level) -> tuple[Tensor, Tensor]:
            nonlocal hidden
            if level.batch:
                hidden = self._decode(level.batch, hidden[level.parents])
            return self._topk(hidden, level.sampling_params)

        return self._search.grow(req_indices, steps, expand)
