"""kernels/indexing.py and the operations on trees, with one C++ call for each that a step spends time in."""

import torch
from torch import Tensor

from pdspec import _kernels
from pdspec.core.step import BROKEN
from pdspec.device.batch import Accepted, Candidates, ForwardBatch, SamplingTensors, ScheduledBatch, Trees
from pdspec.device.request_states import RequestStates
from pdspec.kernels.indexing import Beam, Committed, DraftExtendBatch, Indexing, Nodes, filters_drafts, first_number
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

    def lay_out_draft_extend(
        self,
        req_indices: Tensor,
        num_scheduled_tokens: Tensor,
        accepted: Accepted,
        root_indices: Tensor,
        num_tokens: int,
    ) -> DraftExtendBatch:
        requests, width = accepted.path.shape
        out = _empty(7, num_tokens)
        last_indices = _empty(requests)
        _kernels.lay_out_draft_extend(
            self._native,
            _kernels.ScheduledBatch(longs(req_indices), longs(num_scheduled_tokens), 0, 0, 0, requests),
            *(longs(accepted.path), longs(accepted.depth), longs(root_indices)),
            *(num_tokens, width, longs(out), longs(last_indices)),
        )
        tokens, positions, slots, req_indices, prefixes, masks, target_indices = out.unbind()
        forward_batch = ForwardBatch(tokens, positions, slots, req_indices, prefixes, masks, requests + 1)
        return DraftExtendBatch(forward_batch, target_indices, last_indices)

    def children(self, beam: Beam, tokens: Tensor, logprobs: Tensor) -> Candidates:
        nodes, k = tokens.shape
        tokens = tokens.reshape(beam.numbers.shape[0], -1)
        scores = torch.empty(tokens.shape)
        parents = _empty(*tokens.shape)
        numbers, beam_scores, logprobs = (each.contiguous() for each in (beam.numbers, beam.scores, logprobs))
        _kernels.children(
            longs(numbers), floats(beam_scores), floats(logprobs), nodes, k, floats(scores), longs(parents)
        )
        return Candidates(tokens, scores, parents)

    def follow(
        self,
        req_indices: Tensor,
        beam: Beam,
        level: Candidates,
        best: tuple[Tensor, Tensor],
        depth: int,
        draft_slots_ahead: int,
    ) -> tuple[Beam, ForwardBatch, Tensor]:
        scores, columns = best
        requests, k = columns.shape
        inputs = [each.contiguous() for each in (req_indices, beam.masks, level.tokens, columns)]
        out = _empty(10, requests * k)
        settings = torch.empty(requests * k, 4)
        _kernels.follow(
            self._native,
            [longs(each) for each in inputs],
            *(requests, beam.masks.shape[1], k, depth, first_number(depth, k), draft_slots_ahead),
            filters_drafts(k),
            longs(out),
            floats(settings),
        )
        tokens, positions, slots, req_indices, prefixes, masks, numbers, parents, seeds, sampled_at = out.unbind()
        sampling_params = SamplingTensors(settings, seeds, sampled_at)
        next_beam = Beam(numbers.view(requests, k), scores, masks.view(requests, k), sampling_params)
        return next_beam, ForwardBatch(tokens, positions, slots, req_indices, prefixes, masks, requests), parents


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    scores = scores.contiguous()
    rows, width = scores.shape
    count = min(count, width)
    best = torch.empty(rows, count)
    columns = _empty(rows, count)
    _kernels.top(floats(scores), rows, width, count, floats(best), longs(columns))
    return best, columns


def build_trees(candidates: Candidates, num_draft_tokens: int) -> tuple[Trees, Tensor]:
    tokens, scores, parents = (each.contiguous() for each in candidates)
    requests, width = scores.shape
    if num_draft_tokens > width:
        raise ValueError(f"{width} candidates cannot give {num_draft_tokens} draft tokens")
    trees = _empty(4, requests, 1 + num_draft_tokens)
    accept_probs = torch.empty(requests, num_draft_tokens)
    _kernels.build_trees(
        *(longs(tokens), floats(scores), longs(parents)),
        *(requests, width, num_draft_tokens, longs(trees), floats(accept_probs)),
    )
    return Trees(*trees.unbind()), accept_probs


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
