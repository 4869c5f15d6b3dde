"""Merges two drafters' guesses for one request. Forest.fuse does so for a batch."""

import numpy as np

from pdspec._drafts import Forest
from pdspec.core.step import Tree

_ONLY_SEAT = np.zeros(1, np.int64)


def fuse(first: Tree, second: Tree, guesses: int) -> Tree:
    """The likeliest `guesses` of both trees, with common paths shared."""
    return Tree(*_alone(first).fuse(_alone(second), _ONLY_SEAT, guesses).get(0))


def _alone(tree: Tree) -> Forest:
    forest = Forest(1)
    forest.set(0, tree.tokens, tree.parents, tree.chances)
    return forest
