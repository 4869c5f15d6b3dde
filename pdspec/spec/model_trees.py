"""The host's copy of the draft model's trees."""

import numpy as np

from pdspec._drafts import Forest
from pdspec.core.step import Flags, Ints, StepOutput
from pdspec.spec.record import Source, TrackRecord

_SMOOTHING = 0.25  # the weight of the latest trees in the typical one


class ModelTrees:
    """The latest tree that the host has read for each request index.

    While a request's next tree is still growing on the device, `accept_probs` stands in for it.
    """

    def __init__(self, max_requests: int, max_draft_tokens: int, record: TrackRecord) -> None:
        self.trees = Forest(max_requests)
        # [request indices, draft tokens]: calibrated, and typical values beyond a tree's end.
        self.accept_probs = np.zeros((max_requests, max_draft_tokens), np.float32)
        self._record = record
        self._typical_accept_probs = 0.6 / np.arange(1, 1 + max_draft_tokens, dtype=np.float32)

    def add_request(self, req_index: int) -> None:
        self.trees.set(req_index, (), (), ())
        self.accept_probs[req_index] = self._typical_accept_probs

    def any_for(self, req_indices: Ints) -> bool:
        return bool(np.count_nonzero(self.trees.sizes(req_indices)))

    def update(self, req_indices: Ints, live: Flags, step_output: StepOutput) -> None:
        """Takes the trees that a step grew for those of its requests that are still `live`."""
        columns = step_output.tree_sizes, step_output.tree_tokens, step_output.tree_parents
        sizes, tokens, parents = columns
        given_probs = step_output.tree_accept_probs
        if np.count_nonzero(live) < len(live):
            req_indices = req_indices[live]
            sizes, tokens, parents = (column[live] for column in columns)
            given_probs = given_probs[live]
        self.trees.assign(req_indices, sizes, tokens, parents, given_probs)

        # A request that got no tree keeps its last one's probabilities, which say more than typical ones.
        req_indices = req_indices[sizes > 0]
        if not len(req_indices):
            return
        # The device has these trees in the drafter's order, and verifies a prefix of each.
        calibrated = self._record.calibrated(Source.MODEL, self.trees, req_indices, reorder=False)
        accept_probs = calibrated.accept_probs(req_indices, len(self._typical_accept_probs))
        size = tokens.shape[1]  # of each of a step's trees
        if size < accept_probs.shape[1]:
            accept_probs[:, size:] = np.minimum(self._typical_accept_probs[size:], accept_probs[:, size - 1, None])
        self.accept_probs[req_indices] = accept_probs

    def take_as_typical(self, req_indices: Ints) -> None:
        """These have just had trees of full depth. New requests are expected to be like them."""
        mean = self.accept_probs[req_indices].sum(0) / len(req_indices)
        self._typical_accept_probs += _SMOOTHING * (mean - self._typical_accept_probs)
