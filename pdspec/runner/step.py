"""The step function: target, accept, draft.

Its shapes depend only on `Shape`. Lengths, offsets and paths stay in tensors, and nothing is read on the host, so a
graph can capture it whole.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.core.plan import BROKEN, Phase
from pdspec.drafting.model import ModelDrafter, Verified
from pdspec.kernels.interface import Accepted, Kernels, KvCache, Rows, Trees
from pdspec.kernels.seats import Ragged, Seats
from pdspec.models.decoder import Decoder
from pdspec.sampling.options import SeatOptions

CHANCE_UNIT = 1 << 24  # chances are read back as integers, with the tokens
_ECHO_ROWS = 128  # whose logits exist at one time


class Batch(NamedTuple):
    """int64 [requests]; see core.plan.Work. A request's root is its last known row."""

    seats: Tensor
    known: Tensor
    guesses: Tensor
    samples: Tensor
    absorbs: Tensor
    masked: Tensor


class Shape(NamedTuple):
    """Upper bounds; rows beyond what the batch needs are padding. A padding request is one row on the sink seat."""

    phase: Phase
    requests: int
    rows: int
    nodes: int  # roots and guesses: the rows that need logits
    width: int  # the nodes of the largest tree
    draft_rows: int  # for the drafter to absorb
    drafting: int  # how many requests, from the first, get a new tree
    depth: int = 0  # of those trees
    options: bool = False  # whether any request has a bias, a penalty, a mask or logprobs


class Forwarded(NamedTuple):
    """What the target's pass leaves for the rest of the step."""

    run: Ragged
    rows: Rows
    root_rows: Tensor  # [requests]
    outputs: tuple[Tensor, ...]  # by row


class _Draw(NamedTuple):
    """The target's choice at each node."""

    rows: Tensor  # [requests, width]: each node's row in the rest
    tokens: Tensor
    logits: Tensor
    seats: Tensor


class Step:
    def __init__(
        self,
        target: Decoder,
        kv: KvCache,
        taps: tuple[int, ...],
        drafter: ModelDrafter | None,
        seats: Seats,
        kernels: Kernels,
    ) -> None:
        self.observer: Callable[[Rows, tuple[Tensor, ...]], None] | None = None  # of the target's outputs, for training
        self.options = SeatOptions(seats, target.config.vocab_size)
        self.hidden = torch.empty(0)  # of the last step's rows
        self._target = target
        self._forward = kernels.record(partial(target.forward, kv=kv, taps=taps))
        self._kv = kv
        self._drafter = drafter
        self._seats = seats
        self._kernels = kernels

    def __call__(self, batch: Batch, shape: Shape) -> Tensor:
        """For each request: how many guesses were accepted, `width` tokens, its next tree, and the tokens' scores."""
        if shape.phase is Phase.RESUME:
            assert self._drafter
            self._seats.clear_sink()
            frontier = self._drafter.resume(batch.seats, shape.draft_rows)
            return functional.pad(self._expand(self._drafter, batch.seats, frontier, shape), (1 + shape.width, 0))
        return self.finish(self.forward(batch, shape), batch, shape)

    def forward(self, batch: Batch, shape: Shape) -> Forwarded:
        """The first half. It needs no grammar mask, so the host computes those while it runs."""
        self._seats.clear_sink()
        run, rows, root_rows = self._lay_out(batch, shape)
        outputs = self._forward(rows)
        self.hidden = outputs[0]
        if self.observer:
            self.observer(rows, outputs)
        return Forwarded(run, rows, root_rows, outputs)

    def finish(self, forwarded: Forwarded, batch: Batch, shape: Shape) -> Tensor:
        """The second half: sample, accept, draft.

        Since the first half, a request in `batch` may have lost its last guesses, or have been replaced by padding.
        One that is replaced stays as it was before the step.
        """
        _, _, root_rows, outputs = forwarded
        draw = self._sample(forwarded, batch, shape)

        roots, chosen = self._seats.lengths[batch.seats] + batch.known - 1, draw.rows
        accepted = Accepted(batch.guesses[:, None], batch.guesses)  # all zero, where there are no guesses
        if shape.width > 1:
            guessed = Trees(*self._seats.trees[:, batch.seats, : shape.width])
            accepted = self._kernels.accept(guessed, batch.guesses, draw.tokens[chosen])
            self._compact(batch.seats, roots, accepted)
            chosen = chosen.gather(1, accepted.path)
        tokens = draw.tokens[chosen]
        self._commit(batch, roots, accepted.depth, tokens)
        results = [accepted.depth[:, None], torch.where(draw.logits.amax(1)[chosen].abs() < torch.inf, tokens, BROKEN)]

        if (drafter := self._drafter) and shape.draft_rows:
            verified = Verified(batch.seats, batch.known, batch.absorbs, accepted, root_rows, outputs)
            drafter.park(batch.seats, frontier := drafter.absorb(verified, shape.draft_rows))
            if shape.drafting:
                results.append(self._expand(drafter, batch.seats, frontier, shape))
        if shape.options:
            self.options.count(batch.seats, tokens, (1 + accepted.depth) * batch.samples)
            scores = self._kernels.score(draw.logits, draw.tokens, self.options.logprobs[draw.seats])
            results.append(scores[chosen].flatten(1).view(torch.int32).long())
        return torch.cat(results, 1)

    def echo(self, first_row: int, tokens: Tensor, alternatives: int) -> Tensor:
        """Scores prompt tokens from the rows of the last step, which must have run outside a graph."""
        hidden, wanted = self.hidden[first_row : first_row + len(tokens)], torch.full_like(tokens, alternatives)
        pieces = zip(*(each.split(_ECHO_ROWS) for each in (hidden, tokens, wanted)), strict=True)
        return torch.cat([self._kernels.score(self._target.logits(rows), *rest) for rows, *rest in pieces])

    def _lay_out(self, batch: Batch, shape: Shape) -> tuple[Ragged, Rows, Tensor]:
        """The target's rows, and the row of each root. With n tokens before the root, node i goes to slot n + i."""
        state = self._seats
        run = state.spread(batch.seats, batch.known + batch.guesses, shape.rows)
        index = state.lengths[run.seats] + run.offsets
        root_rows = run.starts + batch.known - 1
        if shape.width == 1:
            return run, state.causal_rows(run, state.tokens[run.seats, index], index), root_rows
        node = (run.offsets + 1 - batch.known[run.owners]).clamp(min=0)
        prefixes = index - node
        tree = Trees(*state.trees[:, run.seats, node])
        tokens = torch.where(node > 0, tree.tokens, state.tokens[run.seats, prefixes])
        slots = state.slots(run.seats, index)
        return run, Rows(tokens, prefixes + tree.depths, slots, run.seats, prefixes, tree.masks, run.runs), root_rows

    def _sample(self, forwarded: Forwarded, batch: Batch, shape: Shape) -> _Draw:
        run, rows, root_rows, outputs = forwarded
        hidden = outputs[0]
        positions = rows.positions
        if shape.phase is Phase.PROMPT:  # in a decode step every row is a node
            run = self._seats.spread(batch.seats, 1 + batch.guesses, shape.nodes)
            wanted = root_rows[run.owners] + run.offsets
            hidden, positions = hidden[wanted], positions[wanted]
        drawn = positions + 1
        logits = adjusted = self._target.logits(hidden)
        if shape.options:
            rules = self.options.rules(run.seats, run.offsets, batch.masked[run.owners], drawn)
            adjusted = self._kernels.adjust(logits, rules)
        tokens = self._kernels.group.agree(self._kernels.sample(adjusted, self._seats.draws(run.seats, drawn)))
        node = torch.arange(shape.width, device=tokens.device)
        return _Draw((run.starts[:, None] + node).clamp(max=shape.nodes - 1), tokens, logits, run.seats)

    def _compact(self, seats: Tensor, roots: Tensor, accepted: Accepted) -> None:
        """Moves the accepted path's KV down to the slots of a plain sequence, shallowest first."""
        depth = torch.arange(1, accepted.path.shape[1], device=seats.device)
        node = torch.where(depth <= accepted.depth[:, None], accepted.path[:, 1:], depth)
        source, destination = (self._seats.slots(seats[:, None], roots[:, None] + i) for i in (node, depth))
        self._kernels.copy_slots(self._kv, source, destination)

    def _commit(self, batch: Batch, roots: Tensor, depth: Tensor, tokens: Tensor) -> None:
        state = self._seats
        places = batch.seats[:, None], roots[:, None] + torch.arange(1, 1 + tokens.shape[1], device=roots.device)
        state.tokens[places] = torch.where(batch.samples[:, None] > 0, tokens.int(), state.tokens[places])
        state.lengths[batch.seats] = roots + 1 + depth

    def _expand(self, drafter: ModelDrafter, seats: Tensor, frontier: Tensor, shape: Shape) -> Tensor:
        seats = seats[: shape.drafting]
        trees, chances = drafter.expand(seats, frontier[: shape.drafting], shape.depth)
        self._seats.trees[:, seats, : trees.tokens.shape[1]] = torch.stack(trees)
        packed = torch.cat([trees.tokens[:, 1:], trees.parents[:, 1:], (chances * CHANCE_UNIT).long()], 1)
        return functional.pad(packed, (0, 0, 0, shape.requests - shape.drafting))
