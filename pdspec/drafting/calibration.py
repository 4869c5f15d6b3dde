"""Learns what a drafter's confidence is worth, from the tokens that the target goes on to choose."""

from collections.abc import Sequence

from pdspec.core.plan import Tree

_BINS = 12
_PRIOR_WEIGHT = 6.0  # the drafter's own word counts as this many sightings
_MEMORY = 400.0  # sightings in a bin, beyond which the older ones fade


class Calibration:
    """For a guess whose parent is right: how often it is right too, by how sure the drafter was and how deep it is.

    A guess need not be verified to be judged, so this learns even while the budget verifies nothing.
    """

    def __init__(self) -> None:
        self._seen = [0.0] * 2 * _BINS  # first guesses, then deeper ones
        self._surprise = [0.0] * 2 * _BINS  # hits, less those that the drafter expected

    def apply(self, tree: Tree) -> list[float]:
        """The guesses' chances, corrected. No guess rises above its parent."""
        claimed, corrected = [1.0, *tree.chances], [1.0]
        for parent, chance in zip(tree.parents, tree.chances, strict=True):
            given = chance / claimed[parent] if chance else 0.0
            at = _bin(given, parent)
            given += self._surprise[at] / (self._seen[at] + _PRIOR_WEIGHT)
            corrected.append(corrected[parent] * (0.0 if given < 0 else 1.0 if given > 1 else given))
        return corrected[1:]

    def observe(self, tree: Tree, committed: Sequence[int]) -> None:
        depths, claimed = {0: 0}, [1.0, *tree.chances]  # of the nodes on the path that the target took
        for node, (token, parent, chance) in enumerate(zip(tree.tokens, tree.parents, tree.chances, strict=True), 1):
            if (depth := depths.get(parent, len(committed))) >= len(committed):
                continue
            given, hit = chance / claimed[parent] if chance else 0.0, token == committed[depth]
            at = _bin(given, parent)
            fade = 1 - 1 / _MEMORY
            self._seen[at], self._surprise[at] = self._seen[at] * fade + 1, self._surprise[at] * fade + hit - given
            if hit:
                depths[node] = depth + 1


def reorder(tree: Tree, chances: Sequence[float]) -> Tree:
    """The same tree with new chances, likeliest first again."""
    order = sorted(range(len(chances)), key=chances.__getitem__, reverse=True)  # stable, so parents stay first
    node_of = {0: 0} | {old + 1: new for new, old in enumerate(order, 1)}
    return Tree([tree.tokens[i] for i in order], [node_of[tree.parents[i]] for i in order], [chances[i] for i in order])


def depths(tree: Tree) -> list[int]:
    """Of each guess."""
    found = [0]
    for parent in tree.parents:
        found.append(found[parent] + 1)
    return found[1:]


def _bin(given: float, parent: int) -> int:
    return (int(given * _BINS) if given < 1 else _BINS - 1) + (_BINS if parent else 0)
