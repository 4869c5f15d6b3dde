"""Building draft trees, and finding the path through one that the target accepts."""

import torch
from torch import Tensor

from pdspec.device.batch import Accepted, Candidates, Trees
from pdspec.device.request_states import RequestStates
from pdspec.kernels.indexing import Indexing


class TreeOps:
    def indexing(self, states: RequestStates) -> Indexing:
        return Indexing(states)

    def top(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        scores, columns = scores.sort(dim=1, descending=True, stable=True)
        return scores[:, :count], columns[:, :count]

    def build_trees(self, candidates: Candidates, num_draft_tokens: int, depth: int) -> tuple[Trees, Tensor]:
        # No child's score is above its parent's, and the sort is stable, so parents come first.
        scores, order = candidates.scores.sort(dim=1, descending=True, stable=True)
        node_of_candidate = _after_root(order.argsort(dim=1) + 1)
        chosen = order[:, :num_draft_tokens]
        tokens = _after_root(candidates.tokens.gather(1, chosen))
        parents = _after_root(node_of_candidate.gather(1, candidates.parents.gather(1, chosen)))

        # Each round settles one more level.
        node = torch.arange(1 + num_draft_tokens, device=parents.device)
        depths = torch.zeros_like(parents)
        masks = torch.ones_like(parents)
        for _ in range(depth):
            depths = (depths.gather(1, parents) + 1) * (node > 0)
            masks = masks.gather(1, parents) | 1 << node
        accept_probs = scores[:, :num_draft_tokens].exp()
        return Trees(tokens, parents, depths, masks), accept_probs

    def accept(self, trees: Trees, num_draft_tokens: Tensor, samples: Tensor) -> Accepted:
        """A draft token is accepted exactly when its parent is, and it equals the target's sample at that parent.

        A sample depends only on the tokens before it, so the output is what plain decoding gives, whatever the tree.
        Only the first `num_draft_tokens` of each request count.
        """
        node = torch.arange(samples.shape[1], device=samples.device)
        differs = (trees.tokens != samples.gather(1, trees.parents)) & (node > 0)  # [requests, nodes]
        rejected = differs | (node > num_draft_tokens[:, None])
        rejected_bits = (rejected.long() << node).sum(1, keepdim=True)
        accepted = trees.masks & rejected_bits == 0
        depth, last = torch.where(accepted, trees.depths, -1).max(1)
        off_path = ~trees.masks.gather(1, last[:, None]) >> node & 1
        return Accepted(off_path.argsort(dim=1, stable=True), depth)


def _after_root(table: Tensor) -> Tensor:
    """Puts a column of zeros first."""
    return torch.nn.functional.pad(table, (1, 0))
