"""What every model drafter shares: growing a tree from its frontier."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.core.config import TreeShape
from pdspec.kernels.interface import Accepted, Candidates, Kernels, Rows, Trees
from pdspec.kernels.seats import Seats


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
    def _rank(self, hidden: Tensor, seats: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The top-k tokens for `positions`, and the log of each one's chance."""

    def expand(self, seats: Tensor, frontier: Tensor, steps: int) -> tuple[Trees, Tensor]:
        """Follows the top-k nodes of each of `steps` levels, and keeps the best of all that it saw.

        Returns the trees, and the chances of their guesses.
        """
        state, k, requests = self._seats, self.shape.topk, len(seats)
        lengths = state.lengths[seats]
        tokens, scores = self._guess(frontier, seats, lengths + 1)
        levels = [Candidates(tokens, scores, torch.zeros_like(tokens))]

        beam = torch.arange(k, device=state.device)
        request = torch.arange(requests, device=state.device)[:, None]
        row_seats, row_lengths = seats.repeat_interleave(k), lengths.repeat_interleave(k)
        prefixes = row_lengths + self.lead
        hidden, masks, first = frontier[:, None], torch.zeros_like(tokens), 1
        for depth in range(1, steps):
            level = levels[-1]
            scores, best = self._kernels.top(level.scores, k)
            origin = best // k  # the parent's place in the last beam
            scratch = (depth - 1) * k + beam
            masks = masks.gather(1, origin) | 1 << scratch
            slots = state.slots(row_seats, prefixes + scratch.repeat(requests))
            tokens, positions = level.tokens.gather(1, best).flatten(), prefixes + (depth - 1)
            rows = Rows(tokens, positions, slots, row_seats, prefixes, masks.flatten(), requests)
            flat = self._advance(rows, hidden[request, origin].flatten(0, 1))
            tokens, gains = self._guess(flat, row_seats, row_lengths + (depth + 1))
            scores = scores.repeat_interleave(k, 1) + gains.reshape(requests, -1)
            levels.append(Candidates(tokens.reshape(requests, -1), scores, (first + best).repeat_interleave(k, 1)))
            hidden, first = flat.view(requests, k, -1), first + level.tokens.shape[1]

        candidates = Candidates(*(torch.cat(field, 1) for field in zip(*levels, strict=True)))
        return self._kernels.build_trees(candidates, self.shape.guesses_at(steps), steps)

    def _guess(self, hidden: Tensor, seats: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        tokens, scores = map(self._kernels.group.agree, self._rank(hidden, seats, positions))
        return tokens, scores.nan_to_num(-torch.inf).clamp(max=0)
