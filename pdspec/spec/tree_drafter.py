"""What every model drafter shares: growing a tree from its frontier."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.core.config import TreeShape
from pdspec.device.request_states import Seats
from pdspec.kernels.indexing import Beam
from pdspec.kernels.interface import Accepted, Candidates, Draws, Kernels, Rows, Trees


class Verified(NamedTuple):
    """What the target has just made sure of, for each request: its known rows, then its accepted guesses."""

    seats: Tensor
    known: Tensor
    absorbs: Tensor  # 0 for a request whose draft KV is left to lag
    accepted: Accepted
    root_rows: Tensor
    outputs: tuple[Tensor, ...]  # of the target's forward pass, by row


class ModelDrafter(ABC):
    """After each target step it *absorbs* the new tokens into its own KV, which leaves a *frontier*: its hidden state
    at the root of the next tree. It then *expands* the frontier into that tree.

    Nothing here reads a tensor's values on the host.
    """

    lead: int  # how many slots its KV runs ahead of the target's

    def __init__(self, shape: TreeShape, seats: Seats, kernels: Kernels) -> None:
        self.shape = shape
        self._seats = seats
        self._kernels = kernels
        self._indexing = kernels.indexing(seats)

    def seat(self, seat: int, absorbed: int) -> None:  # noqa: B027
        """A request takes a seat, with draft KV in its first `absorbed` slots."""

    @abstractmethod
    def absorb(self, verified: Verified, rows: int) -> Tensor:
        """Catches up with the target, in at most `rows` rows, and returns each request's frontier."""

    def park(self, seats: Tensor, frontier: Tensor) -> None:  # noqa: B027
        """Leaves in the requests' pages what `resume` will need on another worker."""

    @abstractmethod
    def resume(self, seats: Tensor, rows: int) -> Tensor:
        """The frontiers of requests that have just been handed over."""

    @abstractmethod
    def _advance(self, rows: Rows, parents: Tensor) -> Tensor:
        """The hidden states of guessed rows, given those of their parents."""

    @abstractmethod
    def _rank(self, hidden: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """The top-k tokens that follow each row, and the log of each one's chance."""

    def expand(self, seats: Tensor, frontier: Tensor, steps: int) -> tuple[Trees, Tensor]:
        """Follows the top-k nodes of each of `steps` levels, and keeps the best of all that it saw.

        Returns the trees, and the chances of their guesses.
        """
        hidden = frontier
        beam = self._indexing.root_beam(seats, self.shape.topk)
        levels = [self._children(beam, hidden)]
        for depth in range(1, steps):
            best = self._kernels.top(levels[-1].scores, self.shape.topk)
            beam, rows, parents = self._indexing.follow(seats, beam, levels[-1], best, depth, self.lead)
            hidden = self._advance(rows, hidden[parents])
            levels.append(self._children(beam, hidden))

        candidates = Candidates(*(torch.cat(field, 1) for field in zip(*levels, strict=True)))
        return self._kernels.build_trees(candidates, self.shape.guesses_at(steps), steps)

    def _children(self, beam: Beam, hidden: Tensor) -> Candidates:
        tokens, gains = map(self._kernels.group.agree, self._rank(hidden, beam.draws))
        return self._indexing.children(beam, tokens, gains)
