"""Cases for a step's index arithmetic. Each method is given the reference's results of those before it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pdspec.core.config import MASK_BITS, TreeShape
from pdspec.device.request_states import Seats
from pdspec.kernels.interface import Accepted, Batch, Candidates
from pdspec.runner.check.trial import Comparison, Trial, error_of, on_host

_FEW_SEATS = 5
_LONGEST = 300  # tokens before a step, and in a prompt's chunk
_PADDING = 3  # rows


def indexing(trial: Trial) -> Iterator[Comparison]:
    for width in sorted({1, trial.sizes.nodes}):
        twins = _Twins(trial)
        batch = _batch(trial, twins.host, width)
        _verify(trial, twins, batch, width)
        if (tree := trial.sizes.tree) and width > 1:
            _draft(trial, twins, batch.seats[:-2], tree)
        yield from twins.comparisons


class _Twins:
    """Equal seats on the host and on the device."""

    def __init__(self, trial: Trial) -> None:
        sizes = trial.sizes
        count = sizes.config.scheduler.max_running if trial.thorough else _FEW_SEATS
        self.longest = min(_LONGEST, sizes.context_length // 2 + 1)
        slots = min(2 * self.longest + 3 * MASK_BITS, sizes.slots)
        self.comparisons: list[Comparison] = []
        self.host = Seats(count, slots, sizes.page_size, sizes.nodes, torch.device("cpu"))
        self._device = Seats(
            count, sizes.slots if trial.thorough else slots, sizes.page_size, sizes.nodes, trial.kernels.device
        )
        self._trial = trial
        self._theirs = trial.reference.indexing(self.host)
        self._ours = trial.kernels.indexing(self._device)

        for table in (self.host.tokens, self.host.page_table, self.host.settings, self.host.seeds):
            table.copy_(trial.integers(1, 2**30, *table.shape))
        self.host.lengths[:count] = trial.integers(0, self.longest, count)
        self.host.trees[:, :, 1:] = trial.integers(0, sizes.nodes, 4, count + 1, sizes.nodes - 1)
        for ours, theirs in zip(self._tables(self._device), self._tables(self.host), strict=True):
            ours.copy_(theirs)

    def call(self, method: str, *arguments: Any) -> Any:
        """Compares the method's results, and the seats afterwards. Returns the reference's."""
        actual = on_host(getattr(self._ours, method)(*self._trial.on_device(arguments)))
        expected = getattr(self._theirs, method)(*arguments)
        error = error_of((actual, self._tables(self._device)), (expected, self._tables(self.host)))
        self.comparisons.append(Comparison(method, error))
        return expected

    def _tables(self, seats: Seats) -> tuple[Tensor, ...]:
        """As far as the host's reach."""
        tokens = seats.tokens[:, : self.host.tokens.shape[1]]
        pages = seats.page_table[:, : self.host.page_table.shape[1]]
        return tokens, pages, seats.lengths, seats.settings, seats.seeds, seats.trees


def _batch(trial: Trial, seats: Seats, width: int) -> Batch:
    """Every seat, in a scattered order, then two padding requests. The first has a chunk, and the last a full tree."""
    count = seats.sink
    known = trial.integers(1, 4, count)
    known[0] = min(_LONGEST, trial.sizes.context_length // 2 + 1)
    guesses = trial.integers(0, width, count)
    guesses[-1] = width - 1
    entries = torch.stack([trial.permutation(count), known, guesses, *trial.integers(0, 2, 3, count)])
    padding = torch.tensor([[seats.sink], [1], [0], [0], [0], [0]])
    return Batch(*torch.cat([entries, padding, padding], 1))


def _verify(trial: Trial, twins: _Twins, batch: Batch, width: int) -> None:
    row_count = int((batch.known + batch.guesses).sum()) + _PADDING
    rows, root_rows = twins.call("lay_out", batch, row_count, width)
    node_count = int((1 + batch.guesses).sum()) + _PADDING
    nodes = twins.call("lay_out_nodes", batch, root_rows, rows.positions, node_count, width)

    requests = len(batch.seats)
    depth = trial.integers(0, width, requests).minimum(batch.guesses)
    path = trial.integers(0, width, requests, width).minimum(batch.guesses[:, None])
    path[:, 0] = 0
    accepted = Accepted(path, depth)
    samples = trial.integers(0, trial.sizes.target.vocab_size, node_count)
    peaks = trial.normal(node_count)
    peaks[0::5] = torch.nan
    peaks[1::5] = -torch.inf
    twins.call("commit", batch, nodes, accepted, samples, peaks)

    if trial.sizes.draft and trial.sizes.draft.head:
        row_count = int((batch.known + depth).sum()) + _PADDING
        twins.call("lay_out_absorbed", batch.seats, batch.known, accepted, root_rows, row_count)
        twins.call("last_pages", batch.seats)


def _draft(trial: Trial, twins: _Twins, seats: Tensor, tree: TreeShape) -> None:
    beam = twins.call("root_beam", seats, tree.topk)
    levels = []
    for depth in range(1, 1 + tree.steps):
        tokens = trial.integers(0, trial.sizes.target.vocab_size, beam.scores.numel(), tree.topk)
        gains = trial.integers(-9, 2, *tokens.shape) / 4
        gains[0, -1] = torch.nan
        levels.append(twins.call("children", beam, tokens, gains))
        if depth < tree.steps:
            best = trial.reference.top(levels[-1].scores, tree.topk)
            beam, _, _ = twins.call("follow", seats, beam, levels[-1], best, depth, trial.sizes.lead)

    candidates = Candidates(*(torch.cat(field, 1) for field in zip(*levels, strict=True)))
    trees, chances = trial.reference.build_trees(candidates, tree.guesses, tree.steps)
    twins.call("store_trees", seats, trees, chances, len(seats) + 2)
