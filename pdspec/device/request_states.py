"""The device's record of each running request, and how tokens are addressed in it.

A request keeps one index into each tensor here for as long as it runs. The step reads lengths,
tokens and trees from them and writes them back, so the host sends it little more than counts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdspec.core.step import PADDING_PAGE, NewRequest, PageGrant
from pdspec.device.batch import ForwardBatch, SamplingTensors, Trees
from pdspec.device.copies import upload


class Ragged(NamedTuple):
    """Runs of tokens laid end to end, then padding.

    The padding belongs to the last entry of the batch, and has the padding request index.
    """

    owners: Tensor  # [tokens], an index into the batch
    offsets: Tensor  # [tokens], within the run; 0 for padding
    req_indices: Tensor  # [tokens]
    starts: Tensor  # [requests], the first token of each run

    @property
    def runs(self) -> int:
        """The padding counts as one."""
        return len(self.starts) + 1


class RequestStates:
    def __init__(
        self,
        count: int,
        slots: int,
        page_size: int,
        nodes: int,
        device: torch.device,
        tables: int = 1,
        pool_pages: int = 1,
    ) -> None:
        """`slots` bounds every position and slot number that a step may form.

        A model with several page `tables` must give `pool_pages`, which counts the padding page.
        """
        self.padding_index = count  # of padding tokens; all of its pages are the padding page
        self.page_size = page_size
        self.device = device
        count += 1
        pages = -(-slots // page_size)
        self.tokens = torch.zeros(count, slots, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(count, dtype=torch.int64, device=device)  # tokens that have KV
        self.page_tables = torch.full((tables, count, pages), PADDING_PAGE, dtype=torch.int32, device=device)
        self.page_table = self.page_tables[0]  # a step's index arithmetic uses only this one
        # By page of the first table: how many slots away each other table's page for those tokens is.
        # Requests that share a page may disagree on that, but nobody writes to a shared page.
        self._slot_shifts = torch.zeros(tables - 1, pool_pages, dtype=torch.int64, device=device)
        self.settings = torch.zeros(count, 4, device=device)
        self.seeds = torch.zeros(count, dtype=torch.int64, device=device)
        self.trees = torch.zeros(len(Trees._fields), count, nodes, dtype=torch.int64, device=device)
        Trees(*self.trees).masks.fill_(1)

    def add_request(self, new_request: NewRequest) -> None:
        req_index = new_request.req_index
        sampling = new_request.sampling
        settings = [sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p]
        tokens = upload(new_request.tokens, self.device, torch.int32)
        self.tokens[req_index, : len(new_request.tokens)] = tokens
        self.lengths[req_index].fill_(new_request.computed)
        self.page_tables[:, req_index].fill_(PADDING_PAGE)
        self.settings[req_index] = upload(settings, self.device, torch.float32)
        self.seeds[req_index].fill_(sampling.seed)

    def grant(self, grants: Sequence[PageGrant]) -> None:
        entries = [
            (grant.req_index, index, page) for grant in grants for index, page in enumerate(grant.pages, grant.first)
        ]
        if not entries:
            return
        req_indices, indices, pages = upload(np.array(entries), self.device, torch.int32).unbind(1)
        tables = len(self.page_tables)
        if tables == 1:
            self.page_table[req_indices, indices] = pages
            return
        pages = pages.view(-1, tables).T  # [tables, pages of tokens]
        self.page_tables[:, req_indices[::tables], indices[::tables] // tables] = pages
        self._slot_shifts[:, pages[0]] = (pages[1:] - pages[0]).long() * self.page_size
        self._slot_shifts[:, PADDING_PAGE].zero_()

    def set_trees(self, nodes: NDArray[np.int64]) -> None:
        """Stores trees that were made on the host.

        `nodes` is [6, nodes]: the request index, the node's number, then the fields of Trees.
        """
        if nodes.size:
            columns = upload(nodes, self.device)
            self.trees[:, columns[0], columns[1]] = columns[2:]

    def clear_padding(self) -> None:
        """Padding starts each step at position 0, however many steps it has been through."""
        self.lengths[self.padding_index].zero_()

    def spread(self, req_indices: Tensor, counts: Tensor, num_tokens: int) -> Ragged:
        """Gives each request its count of `num_tokens`. Both tensors are [requests]."""
        ends = counts.cumsum(0)
        starts = ends - counts
        index = torch.arange(num_tokens, device=self.device)
        owners = torch.searchsorted(ends[:-1], index, right=True)
        live = index < ends[-1]
        offsets = (index - starts[owners]) * live
        token_req_indices = torch.where(live, req_indices[owners], self.padding_index)
        return Ragged(owners, offsets, token_req_indices, starts)

    def slots(self, req_indices: Tensor, index: Tensor) -> Tensor:
        """Where each request's slot number `index` lies in the pool."""
        pages = self.page_table[req_indices, index // self.page_size]
        return torch.add(index % self.page_size, pages, alpha=self.page_size)

    def other_slots(self, slots: Tensor) -> Tensor:
        """[tables - 1, *slots.shape]: where the other tables keep the tokens being written to `slots`."""
        return (self._slot_shifts[:, slots // self.page_size] + slots).contiguous()

    def causal_batch(self, run: Ragged, tokens: Tensor, positions: Tensor) -> ForwardBatch:
        """Tokens that each see all before them. Both tensors are [tokens]."""
        slots = self.slots(run.req_indices, positions)
        masks = torch.ones_like(positions)
        return ForwardBatch(tokens.long(), positions, slots, run.req_indices, positions, masks, run.runs)

    def sampling_params(self, req_indices: Tensor, positions: Tensor) -> SamplingTensors:
        return SamplingTensors(self.settings[req_indices], self.seeds[req_indices], positions)
