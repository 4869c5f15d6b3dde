"""The device's record of each running request, and how rows are addressed in it.

A request keeps one seat, a row in each tensor here, for as long as it runs. The step reads lengths, tokens and trees
from the seats and writes them back, so the host sends it little more than counts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdspec.core.step import SINK_PAGE, PageGrant, Seating
from pdspec.device.copies import upload
from pdspec.kernels.interface import Draws, Rows, Trees


class Ragged(NamedTuple):
    """Runs of rows laid end to end, then padding, which belongs to the last request's entry and the sink seat."""

    owners: Tensor  # [rows], an index into the batch
    offsets: Tensor  # [rows], within the run; 0 for padding
    seats: Tensor  # [rows]
    starts: Tensor  # [requests], the first row of each run

    @property
    def runs(self) -> int:
        """The padding counts as one."""
        return len(self.starts) + 1


class Seats:
    def __init__(self, count: int, slots: int, page_size: int, nodes: int, device: torch.device) -> None:
        """`slots` bounds every position and slot number that a step may form."""
        self.sink = count  # the seat of padding rows; its pages are all the sink page
        self.page_size = page_size
        self.device = device
        count += 1
        self.tokens = torch.zeros(count, slots, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(count, dtype=torch.int64, device=device)  # how many tokens have their KV
        self.page_table = torch.full((count, -(-slots // page_size)), SINK_PAGE, dtype=torch.int32, device=device)
        self.settings = torch.zeros(count, 4, device=device)
        self.seeds = torch.zeros(count, dtype=torch.int64, device=device)
        self.trees = torch.zeros(len(Trees._fields), count, nodes, dtype=torch.int64, device=device)
        Trees(*self.trees).masks.fill_(1)

    def seat(self, seating: Seating) -> None:
        seat, sampling = seating.seat, seating.sampling
        settings = [sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p]
        self.tokens[seat, : len(seating.tokens)] = upload(seating.tokens, self.device, torch.int32)
        self.lengths[seat].fill_(seating.computed)
        self.page_table[seat].fill_(SINK_PAGE)
        self.settings[seat] = upload(settings, self.device, torch.float32)
        self.seeds[seat].fill_(sampling.seed)

    def grant(self, grants: Sequence[PageGrant]) -> None:
        entries = [(g.seat, index, page) for g in grants for index, page in enumerate(g.pages, g.first)]
        if entries:
            seats, indices, pages = upload(np.array(entries), self.device, torch.int32).unbind(1)
            self.page_table[seats, indices] = pages

    def plant(self, nodes: NDArray[np.int64]) -> None:
        """Gives seats trees that were made on the host. `nodes` is [6, nodes]: seat, node, then the fields of Trees."""
        if nodes.size:
            columns = upload(nodes, self.device)
            self.trees[:, columns[0], columns[1]] = columns[2:]

    def clear_sink(self) -> None:
        """Padding starts each step at position 0, however many steps it has been through."""
        self.lengths[self.sink].zero_()

    def spread(self, seats: Tensor, counts: Tensor, rows: int) -> Ragged:
        """Gives each of `seats` its count of `rows`."""
        ends = counts.cumsum(0)
        starts = ends - counts
        row = torch.arange(rows, device=self.device)
        owners = torch.searchsorted(ends[:-1], row, right=True)
        live = row < ends[-1]
        return Ragged(owners, (row - starts[owners]) * live, torch.where(live, seats[owners], self.sink), starts)

    def slots(self, seats: Tensor, index: Tensor) -> Tensor:
        """Where each seat's slot number `index` lies in the pool."""
        return torch.add(index % self.page_size, self.page_table[seats, index // self.page_size], alpha=self.page_size)

    def causal_rows(self, run: Ragged, tokens: Tensor, positions: Tensor) -> Rows:
        """Rows that each see all before them."""
        slots, masks = self.slots(run.seats, positions), torch.ones_like(positions)
        return Rows(tokens.long(), positions, slots, run.seats, positions, masks, run.runs)

    def draws(self, seats: Tensor, positions: Tensor) -> Draws:
        return Draws(self.settings[seats], self.seeds[seats], positions)
