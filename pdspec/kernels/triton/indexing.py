"""The index arithmetic of kernels/indexing.py, in one launch for each method."""

import torch
import triton
from torch import Tensor

from pdspec.device.batch import Accepted, Candidates, ForwardBatch, SamplingTensors, ScheduledBatch, Trees
from pdspec.device.request_states import RequestStates
from pdspec.kernels.indexing import Beam, Committed, DraftExtendBatch, Indexing, Nodes, filters_drafts, first_number
from pdspec.kernels.triton import ragged
from pdspec.kernels.triton import request_states as by_request


class TritonIndexing(Indexing):
    def __init__(self, states: RequestStates) -> None:
        super().__init__(states)
        self._paging = {"SLOTS": states.tokens.shape[1], "PAGE": states.page_size}
        self._forest = {"PADDING_INDEX": states.padding_index, "NODES": states.trees.shape[2]}

    def lay_out(self, batch: ScheduledBatch, num_tokens: int, width: int) -> tuple[ForwardBatch, Tensor]:
        states = self._states
        requests = len(batch.req_indices)
        out = self._empty(6, num_tokens)
        root_indices = self._empty(requests)
        ragged.lay_out[(requests + 1,)](
            *_dense(batch.req_indices, batch.num_scheduled_tokens, batch.num_draft_tokens),
            *(states.tokens, states.lengths, states.page_table, states.trees),
            *(out, root_indices, requests, num_tokens),
            **self._paging,
            **self._forest,
        )
        return _forward_batch(out, requests + 1), root_indices

    def lay_out_nodes(
        self, batch: ScheduledBatch, root_indices: Tensor, positions: Tensor, nodes: int, width: int
    ) -> Nodes:
        states = self._states
        requests = len(batch.req_indices)
        out = self._empty(4, nodes)
        sampling_params = self._empty_sampling_params(nodes)
        places = self._empty(requests, width)
        roots = self._empty(requests)
        ragged.lay_out_nodes[(requests + 1,)](
            *_dense(batch.req_indices, batch.num_scheduled_tokens, batch.num_draft_tokens),
            *_dense(batch.masked, root_indices, positions),
            *(states.lengths, states.settings, states.seeds),
            *(out, *sampling_params, places, roots, requests, nodes, width, states.padding_index),
            num_warps=1,
        )
        indices, req_indices, numbers, masked = out.unbind()
        return Nodes(indices, req_indices, numbers, masked, sampling_params, places, roots)

    def commit(
        self, batch: ScheduledBatch, nodes: Nodes, accepted: Accepted, samples: Tensor, peaks: Tensor
    ) -> Committed:
        states = self._states
        requests, width = nodes.places.shape
        widths = (width, width, 1 + width, width - 1, width - 1)
        committed = Committed(*(self._empty(requests, each) for each in widths))
        by_request.commit[(requests,)](
            *_dense(batch.req_indices, batch.samples, nodes.places, nodes.roots, *accepted, samples, peaks),
            *(states.tokens, states.lengths, states.page_table),
            *(*committed, width),
            **self._paging,
            num_warps=1,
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
        states = self._states
        requests, width = accepted.path.shape
        out = self._empty(6, num_tokens)
        target_indices = self._empty(num_tokens)
        last_indices = self._empty(requests)
        ragged.lay_out_draft_extend[(requests + 1,)](
            *_dense(req_indices, num_scheduled_tokens, *accepted, root_indices),
            *(states.tokens, states.lengths, states.page_table),
            *(out, target_indices, last_indices, requests, num_tokens, width, states.padding_index),
            **self._paging,
        )
        return DraftExtendBatch(_forward_batch(out, requests + 1), target_indices, last_indices)

    def last_pages(self, req_indices: Tensor) -> Tensor:
        states = self._states
        pages = self._empty(len(req_indices))
        by_request.last_pages[(len(req_indices),)](
            req_indices.contiguous(), states.lengths, states.page_table, pages, **self._paging, num_warps=1
        )
        return pages

    def root_beam(self, req_indices: Tensor, k: int) -> Beam:
        states = self._states
        zeros = self._empty(len(req_indices), 1)
        scores = torch.empty_like(zeros, dtype=torch.float32)
        sampling_params = self._empty_sampling_params(len(req_indices))
        by_request.root_beam[(len(req_indices),)](
            *(req_indices.contiguous(), states.lengths, states.settings, states.seeds),
            *(zeros, scores, *sampling_params, filters_drafts(k)),
            num_warps=1,
        )
        return Beam(zeros, scores, zeros, sampling_params)

    def children(self, beam: Beam, tokens: Tensor, logprobs: Tensor) -> Candidates:
        nodes, k = tokens.shape
        tokens = tokens.reshape(len(beam.numbers), -1)
        scores = logprobs.new_empty(tokens.shape)
        parents = self._empty(*tokens.shape)
        by_request.children[(nodes,)](
            *_dense(beam.numbers, beam.scores, logprobs), scores, parents, k, triton.next_power_of_2(k), num_warps=1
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
        states = self._states
        scores, columns = best
        requests, k = columns.shape
        out = self._empty(6, requests * k)
        numbers = self._empty(requests, k)
        parents = self._empty(requests * k)
        sampling_params = self._empty_sampling_params(requests * k)
        by_request.follow[(requests,)](
            *_dense(req_indices, beam.masks, level.tokens, columns),
            *(states.lengths, states.page_table, states.settings, states.seeds),
            *(out, numbers, parents, *sampling_params),
            *(beam.masks.shape[1], first_number(depth, k), depth, draft_slots_ahead, k, filters_drafts(k)),
            **self._paging,
            num_warps=1,
        )
        forward_batch = _forward_batch(out, requests)
        return Beam(numbers, scores, forward_batch.masks.view(requests, k), sampling_params), forward_batch, parents

    def store_trees(self, req_indices: Tensor, trees: Trees, accept_probs: Tensor, requests: int) -> Tensor:
        drafting, width = trees.tokens.shape
        packed = self._empty(requests, 3 * (width - 1))
        by_request.store_trees[(requests,)](
            *_dense(req_indices, *trees),
            *(accept_probs, self._states.trees, packed, drafting, width, accept_probs.stride(0)),
            **self._forest,
            num_warps=1,
        )
        return packed

    def _empty(self, *shape: int) -> Tensor:
        return self._states.lengths.new_empty(shape)

    def _empty_sampling_params(self, num_tokens: int) -> SamplingTensors:
        settings = self._states.settings.new_empty(num_tokens, 4)
        return SamplingTensors(settings, seeds=self._empty(num_tokens), positions=self._empty(num_tokens))


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _forward_batch(table: Tensor, runs: int) -> ForwardBatch:
    tokens, positions, slots, req_indices, prefixes, masks = table.unbind()
    return ForwardBatch(tokens, positions, slots, req_indices, prefixes, masks, runs)
