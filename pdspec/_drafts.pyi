"""The host's part in speculation, for a whole batch in one call. The source is in csrc/drafts and csrc/ngram.

An array has one entry for each of `seats`, unless it is said to be by seat. `tokens` is [requests, width], and a
request's step committed the first `counts` of its row.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]

class Forest:
    """A draft tree for each seat, at first empty. See core.plan.Tree."""

    def __init__(self, seats: int, /) -> None: ...
    def get(self, seat: int, /) -> tuple[list[int], list[int], list[float]]: ...
    def set(self, seat: int, tokens: Sequence[int], parents: Sequence[int], chances: Sequence[float], /) -> None: ...
    def assign(self, seats: Ints, sizes: Ints, tokens: Ints, parents: Ints, chances: Floats, /) -> None: ...
    def copy(self, other: Forest, seats: Ints, /) -> None: ...
    def sizes(self, seats: Ints, /) -> Ints: ...
    def first_tokens(self, seats: Ints, /) -> Ints: ...
    def chances(self, seats: Ints, width: int, /) -> Floats:
        """[requests, width], with zeros after a tree's end. None is given as higher than the one before it."""

    def nodes(self, seats: Ints, guesses: Ints, /) -> Ints:
        """The first `guesses` of each tree, as Seats.plant takes them."""

    def cut(self, seats: Ints, depth: int, /) -> Forest:
        """The guesses that are at most `depth` deep."""

    def fuse(self, other: Forest, seats: Ints, most: int, /) -> Forest:
        """The likeliest `most` guesses of both, with common paths shared. A guess that both make ranks higher."""

    def count_accepted(
        self, seats: Ints, guesses: Ints, tokens: Ints, counts: Ints, drafters: Ints, reached: Ints, accepted: Ints, /
    ) -> None:
        """Adds to `reached` and `accepted`, both [drafters, 63], by depth. See core.worker.Acceptance."""

class Calibration:
    """What one drafter's confidence is worth, apart for greedy and sampled requests. `sampled` is by seat."""

    def __init__(self) -> None: ...
    def apply(self, forest: Forest, seats: Ints, sampled: Ints, rank: bool) -> Forest:
        """The trees with corrected chances. With `rank`, likeliest first again."""

    def observe(self, forest: Forest, seats: Ints, sampled: Ints, tokens: Ints, counts: Ints, /) -> None: ...

class Search:
    def __init__(
        self, min_window: int, max_window: int, min_breadth: int, max_breadth: int, breadth_first: bool, guesses: int
    ) -> None: ...

class Ngrams:
    """A trie that learns in the background, and the last tokens of each seat. `urgent` text passes the rest."""

    def __init__(self, capacity: int, depth: int, seats: int) -> None: ...
    def open(self, seat: int, tokens: Sequence[int], tenant: int, urgent: bool) -> None:
        """Gives a seat a new text. As much of its start as the trie has already is not counted again."""

    def extend(self, seats: Ints, tokens: Ints, counts: Ints, urgent: bool) -> None: ...
    def propose(
        self, seats: Ints, search: Search, pending: Forest | None = None, pending_guesses: Ints | None = None
    ) -> Forest:
        """With `pending`, each request has a step in flight that verifies the first `pending_guesses` of that tree.

        Its new tree then follows the tokens that this step is likeliest to commit.
        """

    def catch_up(self, slices: int, /) -> bool:
        """Learns up to so many slices, of 32 tokens, on this thread. Says whether nothing is left."""

    def reset(self) -> None: ...
    def size(self) -> int: ...
    def count(self, ngram: Sequence[int], /) -> int: ...
