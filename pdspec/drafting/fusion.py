"""Merges two drafters' guesses into one tree."""

from dataclasses import dataclass, field

from pdspec.core.plan import Tree


@dataclass(slots=True)
class _Node:
    miss: float = 1.0  # the chance, given its parent, that no drafter is right about it
    children: dict[int, "_Node"] = field(default_factory=dict)


def fuse(first: Tree, second: Tree, guesses: int) -> Tree:
    """The likeliest `guesses` of both trees, with common paths shared.

    The drafters count as independent witnesses, so a guess that both make ranks above what either alone would give it.
    """
    root = _Node()
    for tree in (first, second):
        nodes, chances = [root], [1.0, *tree.chances]
        for token, parent, chance in zip(tree.tokens, tree.parents, tree.chances, strict=True):
            nodes.append(nodes[parent].children.setdefault(token, _Node()))
            nodes[-1].miss *= 1 - min(chance / chances[parent], 1) if chance else 1

    found = [(1.0, 0, 0, root)]  # chance, token, parent, node; it grows while it is walked
    for index, (chance, _, _, node) in enumerate(found):
        rivals = max(1.0, sum(1 - child.miss for child in node.children.values()))  # only one sibling can be right
        found += [(chance * (1 - child.miss) / rivals, token, index, child) for token, child in node.children.items()]

    order = sorted(range(len(found)), key=lambda index: -found[index][0])[: 1 + guesses]  # stable, so parents first
    node_of = {index: node for node, index in enumerate(order)}
    kept = [found[index] for index in order[1:]]
    return Tree([entry[1] for entry in kept], [node_of[entry[2]] for entry in kept], [entry[0] for entry in kept])
