"""The host's copy of the draft model's trees."""

import numpy as np

from pdspec._drafts import Forest
from pdspec.core.step import Flags, Ints, StepOutput
from pdspec.spec.record import Source, TrackRecord


class ModelTrees:
    """The latest tree that the host has read for each request index.

    While a request's next tree is still growing on the device, `accept_probs` stands in for it.
    """

    def __init__(self, max_requests: int, max_draft_tokens: int, record: TrackRecord) -> None:
        self.trees = Forest(max_requests)
        # [request indices, draft tokens]: calibrated, and typical values beyond a tree's end.
        self.accept_probs = np.zeros((max_requests, max_draft_tokens), np.float32)
        self._record = record
        self._columns = np.arange(max_draft_tokens)
        self._typical_accept_probs = (0.6 / (1 + self._columns)).astype(np.float32)

    def add_request(self, req_index: int) -> None:
        self.trees.set(req_index, (), (), ())
        self.accept_probs[req_index] = self._typical_accept_probs

    def update(self, req_indices: Ints, live: Flags, step_output: StepOutput) -> None:
        """Takes the trees that a step grew for those of its requests that are still `live`."""
        req_indices = req_indices[live]
        sizes = step_output.tree_sizes[live]
        self.trees.assign(
            req_indices,
            sizes,
            step_output.tree_tokens[live],
            step_output.tree_parents[live],
            step_output.tree_accept_probs[live],
        )
        # The device has these trees in the drafter's order, and verifies a prefix of each.
        calibrated = self._record.calibrated(Source.MODEL, self.trees, req_indices, reorder=False)
        accept_probs = calibrated.accept_probs(req_indices, len(self._columns))
        in_tree = self._columns < sizes[:, None]
        padded = np.where(in_tree, accept_probs, self._typical_accept_probs)
        self.accept_probs[req_indices] = np.minimum.accumulate(padded, axis=1)
