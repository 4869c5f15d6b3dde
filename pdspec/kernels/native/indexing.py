"""The target's share of kernels/indexing.py, with one C++ call for each method. A drafter's stays the reference's."""

import torch
from torch import Tensor

from pdspec import _kernels
from pdspec.core.step import BROKEN
from pdspec.device.batch import Accepted, ForwardBatch, SamplingTensors, ScheduledBatch, Trees
from pdspec.device.request_states import RequestStates
from pdspec.kernels.indexing import Committed, Indexing, Nodes
from pdspec.kernels.native.addresses import address, floats, longs


class NativeIndexing(Indexing):
    def __init__(self, states: RequestStates) -> None:
        super().__init__(states)
        self._native = _kernels.RequestStates(
            *(address(states.tokens, torch.int32), longs(states.lengths), address(states.page_table, torch.int32)),
            *(floats(states.settings), longs(states.seeds), [longs(field) for field in states.trees]),
            *(states.tokens.shape[1], states.page_table.shape[1], states.page_size, states.trees.shape[2]),
            states.padding_index,
        )

    def lay_out(self, batch: ScheduledBatch, num_tokens: int, width: int) -> tuple[ForwardBatch, Tensor]:
        requests = batch.req_indices.shape[0]
        out = _empty(6, num_tokens)
        root_indices = _empty(requests)
        _kernels.lay_out(self._native, _scheduled(batch), num_tokens, width, longs(out), longs(root_indices))
        tokens, positions, slots, req_indices, prefixes, masks = out.unbind()
        return ForwardBatch(tokens, positions, slots, req_indices, prefixes, masks, requests + 1), root_indices

    def lay_out_nodes(
        self, batch: ScheduledBatch, root_indices: Tensor, positions: Tensor, nodes: int, width: int
    ) -> Nodes:
        requests = batch.req_indices.shape[0]
        by_node = _empty(6, nodes)
        settings = torch.empty(nodes, 4)
        places = _empty(requests, width)
        roots = _empty(requests)
        out = _kernels.Nodes(nodes, width, longs(by_node), floats(settings), longs(places), longs(roots))
        _kernels.lay_out_nodes(self._native, _scheduled(batch), longs(root_indices), longs(positions), out)
        indices, req_indices, numbers, masked, seeds, positions = by_node.unbind()
        return Nodes(indices, req_indices, numbers, masked, SamplingTensors(settings, seeds, positions), places, roots)

    def commit(
        self, batch: ScheduledBatch, nodes: Nodes, accepted: Accepted, samples: Tensor, peaks: Tensor
    ) -> Committed:
        requests, width = nodes.places.shape
        committed = Committed(*(_empty(requests, each) for each in (width, width, 1 + width, width - 1, width - 1)))
        _kernels.commit(
            self._native,
            _scheduled(batch),
            _kernels.Nodes(samples.shape[0], width, 0, 0, longs(nodes.places), longs(nodes.roots)),
            *(longs(accepted.path), longs(accepted.depth), longs(samples), floats(peaks)),
            *(BROKEN, [longs(field) for field in committed]),
        )
        return committed


def accept(trees: Trees, num_draft_tokens: Tensor, samples: Tensor) -> Accepted:
    requests, width = samples.shape
    *fields, num_draft_tokens, samples = (each.contiguous() for each in (*trees, num_draft_tokens, samples))
    out = Accepted(_empty(requests, width), _empty(requests))
    _kernels.accept(
        *([longs(field) for field in fields], longs(num_draft_tokens), longs(samples)),
        *(requests, width, longs(out.path), longs(out.depth)),
    )
    return out


def _scheduled(batch: ScheduledBatch) -> _kernels.ScheduledBatch:
    return _kernels.ScheduledBatch(
        *(longs(batch.req_indices), longs(batch.num_scheduled_tokens), longs(batch.num_draft_tokens)),
        *(longs(batch.samples), longs(batch.masked), batch.req_indices.shape[0]),
    )


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64)
