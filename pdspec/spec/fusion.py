"""Merges two drafters' trees for one request. Forest.fuse does so for a batch."""

import numpy as np

from pdspec._drafts import Forest
from pdspec.core.step import Tree

_ONLY_REQUEST = np.zeros(1, np.int64)


def fuse(first: Tree, second: Tree, num_draft_tokens: int) -> Tree:
    """The likeliest `num_draft_tokens` of both trees, with common paths shared."""
    fused = _as_forest(first).fuse(_as_forest(second), _ONLY_REQUEST, num_draft_tokens)
    return Tree(*fused.get(0))


def _as_forest(tree: Tree) -> Forest:
    forest = Forest(1)
    forest.set(0, tree.tokens, tree.parents, tree.accept_probs)
    return forest
