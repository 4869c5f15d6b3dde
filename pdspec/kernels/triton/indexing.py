"""The index arithmetic of kernels/indexing.py, in one launch for each method."""

import torch
import triton
from torch import Tensor

from pdspec.device.request_states import Seats
from pdspec.kernels.indexing import Absorbed, Beam, Committed, Indexing, Nodes, filters_drafts, first_number
from pdspec.kernels.interface import Accepted, Batch, Candidates, Draws, Rows, Trees
from pdspec.kernels.triton import ragged
from pdspec.kernels.triton import request_states as by_request


class TritonIndexing(Indexing):
    def __init__(self, seats: Seats) -> None:
        super().__init__(seats)
        self._paging = {"SLOTS": seats.tokens.shape[1], "PAGE": seats.page_size}
        self._forest = {"SINK": seats.sink, "NODES": seats.trees.shape[2]}

    def lay_out(self, batch: Batch, rows: int, width: int) -> tuple[Rows, Tensor]:
        state = self._seats
        requests = len(batch.seats)
        out = self._empty(6, rows)
        root_rows = self._empty(requests)
        ragged.lay_out[(requests + 1,)](
            *_dense(batch.seats, batch.known, batch.guesses),
            *(state.tokens, state.lengths, state.page_table, state.trees),
            *(out, root_rows, requests, rows),
            **self._paging,
            **self._forest,
        )
        return _rows(out, requests + 1), root_rows

    def lay_out_nodes(self, batch: Batch, root_rows: Tensor, positions: Tensor, nodes: int, width: int) -> Nodes:
        state = self._seats
        requests = len(batch.seats)
        out = self._empty(4, nodes)
        draws = self._empty_draws(nodes)
        places = self._empty(requests, width)
        roots = self._empty(requests)
        ragged.lay_out_nodes[(requests + 1,)](
            *_dense(batch.seats, batch.known, batch.guesses, batch.masked, root_rows, positions),
            *(state.lengths, state.settings, state.seeds),
            *(out, *draws, places, roots, requests, nodes, width, state.sink),
            num_warps=1,
        )
        rows, seats, numbers, masked = out.unbind()
        return Nodes(rows, seats, numbers, masked, draws, places, roots)

    def commit(self, batch: Batch, nodes: Nodes, accepted: Accepted, samples: Tensor, peaks: Tensor) -> Committed:
        state = self._seats
        requests, width = nodes.places.shape
        widths = (width, width, 1 + width, width - 1, width - 1)
        committed = Committed(*(self._empty(requests, each) for each in widths))
        by_request.commit[(requests,)](
            *_dense(batch.seats, batch.samples, nodes.places, nodes.roots, *accepted, samples, peaks),
            *(state.tokens, state.lengths, state.page_table),
            *(*committed, width),
            **self._paging,
            num_warps=1,
        )
        return committed

    def lay_out_absorbed(
        self, seats: Tensor, known: Tensor, accepted: Accepted, root_rows: Tensor, rows: int
    ) -> Absorbed:
        state = self._seats
        requests, width = accepted.path.shape
        out = self._empty(6, rows)
        target_rows = self._empty(rows)
        last_rows = self._empty(requests)
        ragged.lay_out_absorbed[(requests + 1,)](
            *_dense(seats, known, *accepted, root_rows),
            *(state.tokens, state.lengths, state.page_table),
            *(out, target_rows, last_rows, requests, rows, width, state.sink),
            **self._paging,
        )
        return Absorbed(_rows(out, requests + 1), target_rows, last_rows)

    def last_pages(self, seats: Tensor) -> Tensor:
        state = self._seats
        pages = self._empty(len(seats))
        by_request.last_pages[(len(seats),)](
            seats.contiguous(), state.lengths, state.page_table, pages, **self._paging, num_warps=1
        )
        return pages

    def root_beam(self, seats: Tensor, k: int) -> Beam:
        state = self._seats
        zeros = self._empty(len(seats), 1)
        scores = torch.empty_like(zeros, dtype=torch.float32)
        draws = self._empty_draws(len(seats))
        by_request.root_beam[(len(seats),)](
            *(seats.contiguous(), state.lengths, state.settings, state.seeds),
            *(zeros, scores, *draws, filters_drafts(k)),
            num_warps=1,
        )
        return Beam(zeros, scores, zeros, draws)

    def children(self, beam: Beam, tokens: Tensor, gains: Tensor) -> Candidates:
        nodes, k = tokens.shape
        tokens = tokens.reshape(len(beam.numbers), -1)
        scores = gains.new_empty(tokens.shape)
        parents = self._empty(*tokens.shape)
        by_request.children[(nodes,)](
            *_dense(beam.numbers, beam.scores, gains), scores, parents, k, triton.next_power_of_2(k), num_warps=1
        )
        return Candidates(tokens, scores, parents)

    def follow(
        self, seats: Tensor, beam: Beam, level: Candidates, best: tuple[Tensor, Tensor], depth: int, lead: int
    ) -> tuple[Beam, Rows, Tensor]:
        state = self._seats
        scores, columns = best
        requests, k = columns.shape
        out = self._empty(6, requests * k)
        numbers = self._empty(requests, k)
        parents = self._empty(requests * k)
        draws = self._empty_draws(requests * k)
        by_request.follow[(requests,)](
            *_dense(seats, beam.masks, level.tokens, columns),
            *(state.lengths, state.page_table, state.settings, state.seeds),
            *(out, numbers, parents, *draws),
            *(beam.masks.shape[1], first_number(depth, k), depth, lead, k, filters_drafts(k)),
            **self._paging,
            num_warps=1,
        )
        rows = _rows(out, requests)
        return Beam(numbers, scores, rows.masks.view(requests, k), draws), rows, parents

    def store_trees(self, seats: Tensor, trees: Trees, chances: Tensor, requests: int) -> Tensor:
        drafting, width = trees.tokens.shape
        packed = self._empty(requests, 3 * (width - 1))
        by_request.store_trees[(requests,)](
            *_dense(seats, *trees),
            *(chances, self._seats.trees, packed, drafting, width, chances.stride(0)),
            **self._forest,
            num_warps=1,
        )
        return packed

    def _empty(self, *shape: int) -> Tensor:
        return self._seats.lengths.new_empty(shape)

    def _empty_draws(self, rows: int) -> Draws:
        return Draws(self._seats.settings.new_empty(rows, 4), self._empty(rows), self._empty(rows))


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _rows(table: Tensor, runs: int) -> Rows:
    tokens, positions, slots, seats, prefixes, masks = table.unbind()
    return Rows(tokens, positions, slots, seats, prefixes, masks, runs)
