"""The host's part in speculation, for a whole batch in one call. The source is in csrc/drafts and csrc/ngram.

An array has one entry for each of `req_indices`, unless it is said to be by request index. `tokens` is
[requests, width], and a request's step committed the first `counts` of its row.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]

class Forest:
    """A draft tree for each request index, at first empty. See core.step.Tree."""

    def __init__(self, max_requests: int, /) -> None: ...
    def get(self, req_index: int, /) -> tuple[list[int], list[int], list[float]]: ...
    def set(
        self, req_index: int, tokens: Sequence[int], parents: Sequence[int], accept_probs: Sequence[float], /
    ) -> None: ...
    def assign(self, req_indices: Ints, sizes: Ints, tokens: Ints, parents: Ints, accept_probs: Floats, /) -> None: ...
    def copy(self, other: Forest, req_indices: Ints, /) -> None: ...
    def sizes(self, req_indices: Ints, /) -> Ints: ...
    def first_tokens(self, req_indices: Ints, /) -> Ints: ...
    def accept_probs(self, req_indices: Ints, width: int, /) -> Floats:
        """[requests, width], with zeros after a tree's end. None is given as higher than the one before it."""

    def nodes(self, req_indices: Ints, num_draft_tokens: Ints, /) -> Ints:
        """The first `num_draft_tokens` of each tree, as RequestStates takes them: [6, nodes]."""

    def cut(self, req_indices: Ints, depth: int, /) -> Forest:
        """The draft tokens that are at most `depth` deep."""

    def fuse(self, other: Forest, req_indices: Ints, most: int, /) -> Forest:
        """The likeliest `most` draft tokens of both, with common paths shared. One that both propose is likelier."""

    def count_accepted(
        self,
        req_indices: Ints,
        num_draft_tokens: Ints,
        tokens: Ints,
        counts: Ints,
        drafters: Ints,
        reached: Ints,
        accepted: Ints,
        /,
    ) -> None:
        """Adds to `reached` and `accepted`, both [drafters, 63], by depth. See core.worker.Acceptance."""

class Calibration:
    """What one drafter's confidence is worth, apart for greedy and sampled requests.

    `sampled` is by request index.
    """

    def __init__(self) -> None: ...
    def apply(self, forest: Forest, req_indices: Ints, sampled: Ints, rank: bool) -> Forest:
        """The trees with corrected acceptance probabilities. With `rank`, likeliest first again."""

    def observe(self, forest: Forest, req_indices: Ints, sampled: Ints, tokens: Ints, counts: Ints, /) -> None: ...

class Search:
    def __init__(
        self,
        min_window: int,
        max_window: int,
        min_breadth: int,
        max_breadth: int,
        breadth_first: bool,
        num_draft_tokens: int,
    ) -> None: ...

class Ngrams:
    """A trie that learns in the background, and each request's last tokens. `urgent` text passes the rest."""

    def __init__(self, capacity: int, depth: int, max_requests: int) -> None: ...
    def open(self, req_index: int, tokens: Sequence[int], tenant: int, urgent: bool) -> None:
        """Starts a request's text. As much of its start as the trie has already is not counted again."""

    def extend(self, req_indices: Ints, tokens: Ints, counts: Ints, urgent: bool) -> None: ...
    def propose(
        self, req_indices: Ints, search: Search, pending: Forest | None = None, pending_draft_tokens: Ints | None = None
    ) -> Forest:
        """With `pending`, each request has a pending step that verifies `pending_draft_tokens` of that tree.

        Its new tree then follows the tokens that this step is likeliest to commit.
        """

    def catch_up(self, slices: int, /) -> bool:
        """Learns up to so many slices, of 32 tokens, on this thread. Says whether nothing is left."""

    def reset(self) -> None: ...
    def size(self) -> int: ...
    def count(self, ngram: Sequence[int], /) -> int: ...
