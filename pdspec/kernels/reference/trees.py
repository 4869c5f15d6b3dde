"""Building trees of guesses, and finding the path through one that the target agrees with."""

import torch
from torch import Tensor

from pdspec.device.request_states import Seats
from pdspec.kernels.indexing import Indexing
from pdspec.kernels.interface import Accepted, Candidates, Trees


class TreeOps:
    """These touch a few dozen numbers for each request, so the C++ set uses them as they are."""

    def indexing(self, seats: Seats) -> Indexing:
        return Indexing(seats)

    def top(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        scores, columns = scores.sort(dim=1, descending=True, stable=True)
        return scores[:, :count], columns[:, :count]

    def build_trees(self, candidates: Candidates, guesses: int, depth: int) -> tuple[Trees, Tensor]:
        # No child scores above its parent, and the sort is stable, so parents come first.
        scores, chosen = candidates.scores.sort(dim=1, descending=True, stable=True)
        node_of = _after_root(chosen.argsort(dim=1) + 1)
        scores, chosen = scores[:, :guesses], chosen[:, :guesses]
        parents = _after_root(node_of.gather(1, candidates.parents.gather(1, chosen)))

        node = torch.arange(1 + guesses, device=parents.device)
        depths, masks = torch.zeros_like(parents), torch.ones_like(parents)
        for _ in range(depth):
            depths = (depths.gather(1, parents) + 1) * (node > 0)
            masks = masks.gather(1, parents) | 1 << node
        return Trees(_after_root(candidates.tokens.gather(1, chosen)), parents, depths, masks), scores.exp()

    def accept(self, trees: Trees, guesses: Tensor, samples: Tensor) -> Accepted:
        """A guess is accepted exactly when its parent is, and it equals the target's sample at that parent.

        Since a sample depends only on the tokens before it, the output is what plain decoding gives, whatever the tree.
        Only each request's first `guesses` guesses count.
        """
        node = torch.arange(samples.shape[1], device=samples.device)
        wrong = (trees.tokens != samples.gather(1, trees.parents)) & (node > 0) | (node > guesses[:, None])
        wrong_bits = (wrong.long() << node).sum(1, keepdim=True)
        depth, last = torch.where(trees.masks & wrong_bits == 0, trees.depths, -1).max(1)
        off_path = ~trees.masks.gather(1, last[:, None]) >> node & 1
        return Accepted(off_path.argsort(dim=1, stable=True), depth)


def _after_root(guesses: Tensor) -> Tensor:
    return torch.nn.functional.pad(guesses, (1, 0))
