"""Draft models for the simulated GPU: what each costs, and how often it is right. All are estimates."""

import dataclasses
import functools
import heapq
from dataclasses import dataclass
from typing import NamedTuple

from pdspec.core.config import TreeShape
from pdspec.runner.step import Shape

_FREE_TOKENS = 128  # in a pass, as for the target

# On text that a draft does not know, it is right a fifth as often, and twice as sure as it should be.
_UNKNOWN_RIGHT = 0.2
_UNKNOWN_CLAIMED = 0.4


class Node(NamedTuple):
    level: int  # 0 for the root's children
    rank: int  # among its siblings
    parent: int  # a node number; the root's is 0
    accept_prob: float  # of its path, as the draft claims


@dataclass(frozen=True)
class DraftModel:
    """Times are in milliseconds."""

    tree: TreeShape
    kv_only: float  # an extend in a step that drafts nothing
    first_level: float  # with the extend
    further_level: float
    # Given that a node's parent is right: its first choice by level, and then its other choices.
    first_choice: tuple[float, ...]
    other_choices: tuple[float, ...]
    block_size: int = 0  # tokens of each request in a block drafter's pass
    block_token: float = 0.0  # for each of those past the pass's 128th
    right: float = 1.0  # scales how often it is right
    claimed: float = 1.0  # scales how often it expects to be

    def on_unknown_text(self) -> "DraftModel":
        return dataclasses.replace(self, right=_UNKNOWN_RIGHT, claimed=_UNKNOWN_CLAIMED)

    def milliseconds(self, shape: Shape) -> float:
        if not shape.depth:
            return self.kv_only if shape.num_extend_tokens else 0.0
        further_tokens = max(shape.drafting * self.block_size - _FREE_TOKENS, 0)
        levels = self.first_level + (shape.depth - 1) * self.further_level
        return levels + further_tokens * self.block_token

    def choices(self, level: int) -> tuple[float, ...]:
        """How often each of a node's choices is right, on text that the draft knows."""
        return self.first_choice[min(level, len(self.first_choice) - 1)], *self.other_choices


@functools.cache
def best_tree(draft: DraftModel, depth: int, topk: int, size: int) -> list[Node]:
    """The likeliest `size` draft tokens, likeliest first."""
    nodes: list[Node] = []
    candidates: list[tuple[float, Node]] = []

    def add_children(level: int, parent: int, parent_prob: float) -> None:
        for rank, prob in enumerate(draft.choices(level)[:topk]):
            node = Node(level, rank, parent, parent_prob * prob * draft.claimed)
            heapq.heappush(candidates, (-node.accept_prob, node))

    add_children(0, 0, 1.0)
    while len(nodes) < size:
        _, node = heapq.heappop(candidates)
        nodes.append(node)
        if node.level + 1 < depth:
            add_children(node.level + 1, len(nodes), node.accept_prob)
    return nodes


# One layer and a reduced LM head for each level. KV alone takes two of its matrices, 0.2 GB.
EAGLE3 = DraftModel(
    TreeShape(3, 2, 7),
    kv_only=0.1,
    first_level=0.5,
    further_level=0.5,
    first_choice=(0.7,),
    other_choices=(0.1, 0.04, 0.02),
)
# Five of the target's 32 layers and its LM head, 3.2 GB, once over a block. A level is only a search.
BLOCK = DraftModel(
    TreeShape(7, 4, 16),
    kv_only=0.15,
    first_level=1.5,
    further_level=0.05,
    first_choice=(0.82, 0.79, 0.76, 0.73, 0.7, 0.67, 0.64),
    other_choices=(0.08, 0.03, 0.02),
    block_size=8,
    block_token=0.006,
)
