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

from pdspec.core.step import Phase
from pdspec.device.request_states import Seats
from pdspec.kernels.indexing import CHANCE_UNIT, Nodes
from pdspec.kernels.interface import Accepted, Batch, Kernels, KvCache, Rows, Trees
from pdspec.layers.causal_lm import Decoder
from pdspec.sampling.options import SeatOptions
from pdspec.spec.tree_drafter import ModelDrafter, Verified

__all__ = ["CHANCE_UNIT", "Batch", "Forwarded", "Shape", "Step"]

_ECHO_ROWS = 128  # whose logits exist at one time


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

    rows: Rows
    root_rows: Tensor  # [requests]
    outputs: tuple[Tensor, ...]  # by row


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
        self._indexing = kernels.indexing(seats)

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
        rows, root_rows = self._lay_out(batch, shape)
        outputs = self._forward(rows)
        self.hidden = outputs[0]
        if self.observer:
            self.observer(rows, outputs)
        return Forwarded(rows, root_rows, outputs)

    def finish(self, forwarded: Forwarded, batch: Batch, shape: Shape) -> Tensor:
        """The second half: sample, accept, draft.

        Since the first half, a request in `batch` may have lost its last guesses, or have been replaced by padding.
        One that is replaced stays as it was before the step.
        """
        rows, root_rows, outputs = forwarded
        nodes = self._indexing.lay_out_nodes(batch, root_rows, rows.positions, shape.nodes, shape.width)
        logits = self._target.logits(outputs[0][nodes.rows])
        samples = self._sample(logits, nodes, shape)

        accepted = Accepted(batch.guesses[:, None], batch.guesses)  # all zero, where there are no guesses
        if shape.width > 1:
            guessed = Trees(*self._seats.trees[:, batch.seats, : shape.width])
            accepted = self._kernels.accept(guessed, batch.guesses, samples[nodes.places])
        committed = self._indexing.commit(batch, nodes, accepted, samples, logits.amax(1))
        if shape.width > 1:
            self._kernels.copy_slots(self._kv, committed.sources, committed.destinations)
        results = [committed.results]

        if (drafter := self._drafter) and shape.draft_rows:
            verified = Verified(batch.seats, batch.known, batch.absorbs, accepted, root_rows, outputs)
            frontier = drafter.absorb(verified, shape.draft_rows)
            drafter.park(batch.seats, frontier)
            if shape.drafting:
                results.append(self._expand(drafter, batch.seats, frontier, shape))
        if shape.options:
            self.options.count(batch.seats, committed.tokens, (1 + accepted.depth) * batch.samples)
            scores = self._kernels.score(logits, samples, self.options.logprobs[nodes.seats])
            results.append(scores[committed.places].flatten(1).view(torch.int32).long())
        return torch.cat(results, 1)

    def echo(self, first_row: int, tokens: Tensor, alternatives: int) -> Tensor:
        """Scores prompt tokens from the rows of the last step, which must have run outside a graph."""
        hidden, wanted = self.hidden[first_row : first_row + len(tokens)], torch.full_like(tokens, alternatives)
        pieces = zip(*(each.split(_ECHO_ROWS) for each in (hidden, tokens, wanted)), strict=True)
        return torch.cat([self._kernels.score(self._target.logits(rows), *rest) for rows, *rest in pieces])

    def _lay_out(self, batch: Batch, shape: Shape) -> tuple[Rows, Tensor]:
        self._seats.clear_sink()
        return self._indexing.lay_out(batch, shape.rows, shape.width)

    def _sample(self, logits: Tensor, nodes: Nodes, shape: Shape) -> Tensor:
        """The target's choice at each node."""
        if shape.options:
            rules = self.options.rules(nodes.seats, nodes.numbers, nodes.masked, nodes.draws.positions)
            logits = self._kernels.adjust(logits, rules)
        return self._kernels.group.agree(self._kernels.sample(logits, nodes.draws))

    def _expand(self, drafter: ModelDrafter, seats: Tensor, frontier: Tensor, shape: Shape) -> Tensor:
        seats = seats[: shape.drafting]
        trees, chances = drafter.expand(seats, frontier[: shape.drafting], shape.depth)
        return self._indexing.store_trees(seats, trees, chances, shape.requests)
