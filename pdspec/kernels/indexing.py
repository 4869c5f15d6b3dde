"""A step's index arithmetic: from the request states and a batch's counts to tokens, and from the results back.

This is the reference. The Triton set has a kernel for each method, and the C++ set a call for most. Tensors are
int64 unless they hold scores. Tokens that a batch does not fill are padding, at position 0 of the padding request.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.core.step import BROKEN
from pdspec.device.batch import Accepted, Candidates, ForwardBatch, SamplingTensors, ScheduledBatch, Trees
from pdspec.device.request_states import RequestStates

PROB_UNIT = 1 << 24  # acceptance probabilities are read back as integers, with the tokens


class Nodes(NamedTuple):
    """The roots and draft tokens of a batch, end to end: all that need logits. The first five are [nodes]."""

    indices: Tensor  # in the target's forward pass
    req_indices: Tensor
    numbers: Tensor  # within the request's tree
    masked: Tensor
    sampling_params: SamplingTensors
    places: Tensor  # [requests, width]: where each node of each tree is in the above
    roots: Tensor  # [requests]: each root's position


class Committed(NamedTuple):
    places: Tensor  # [requests, width]: of the accepted path, among the Nodes
    tokens: Tensor  # [requests, width]: sampled along that path
    results: Tensor  # [requests, 1 + width]: the path's depth, then its tokens, or BROKEN where logits were not finite
    sources: Tensor  # [requests, width - 1], like the next: the copies that make the path's KV a plain sequence
    destinations: Tensor


class DraftExtendBatch(NamedTuple):
    """A draft model's batch for what the target has verified."""

    forward_batch: ForwardBatch
    target_indices: Tensor  # [tokens]: whose hidden states each one takes
    last_indices: Tensor  # [requests]


class Beam(NamedTuple):
    """The nodes of one level whose children a drafter chooses next. The first three are [requests, nodes]."""

    numbers: Tensor  # as Candidates
    scores: Tensor
    masks: Tensor  # a bit for the scratch slot of the node, and of each ancestor but the root
    sampling_params: SamplingTensors  # for each node's children


class Indexing:
    def __init__(self, states: RequestStates) -> None:
        self._states = states

    def lay_out(self, batch: ScheduledBatch, num_tokens: int, width: int) -> tuple[ForwardBatch, Tensor]:
        """The target's batch, and each root's index in it. With n tokens before the root, node i takes slot n + i."""
        states = self._states
        run = states.spread(batch.req_indices, batch.num_scheduled_tokens + batch.num_draft_tokens, num_tokens)
        index = states.lengths[run.req_indices] + run.offsets
        root_indices = run.starts + batch.num_scheduled_tokens - 1
        if width == 1:
            return states.causal_batch(run, states.tokens[run.req_indices, index], index), root_indices
        node = (run.offsets + 1 - batch.num_scheduled_tokens[run.owners]).clamp(min=0)
        prefixes = index - node
        tree = Trees(*states.trees[:, run.req_indices, node])
        tokens = torch.where(node > 0, tree.tokens, states.tokens[run.req_indices, prefixes])
        slots = states.slots(run.req_indices, index)
        positions = prefixes + tree.depths
        forward_batch = ForwardBatch(tokens, positions, slots, run.req_indices, prefixes, tree.masks, run.runs)
        return forward_batch, root_indices

    def lay_out_nodes(
        self, batch: ScheduledBatch, root_indices: Tensor, positions: Tensor, nodes: int, width: int
    ) -> Nodes:
        """`positions` are those of the target's batch."""
        states = self._states
        run = states.spread(batch.req_indices, 1 + batch.num_draft_tokens, nodes)
        indices = root_indices[run.owners] + run.offsets
        sampling_params = states.sampling_params(run.req_indices, positions[indices] + 1)
        places = (run.starts[:, None] + torch.arange(width, device=states.device)).clamp(max=nodes - 1)
        roots = states.lengths[batch.req_indices] + batch.num_scheduled_tokens - 1
        return Nodes(indices, run.req_indices, run.offsets, batch.masked[run.owners], sampling_params, places, roots)

    def commit(
        self, batch: ScheduledBatch, nodes: Nodes, accepted: Accepted, samples: Tensor, peaks: Tensor
    ) -> Committed:
        """Writes the requests' new tokens and lengths. `samples` and `peaks`, the highest logits, are by node."""
        states = self._states
        req_indices = batch.req_indices[:, None]
        roots = nodes.roots[:, None]
        places = nodes.places.gather(1, accepted.path)
        tokens = samples[places]
        depth = torch.arange(1, 1 + tokens.shape[1], device=states.device)

        written = req_indices, roots + depth
        states.tokens[written] = torch.where(batch.samples[:, None] > 0, tokens.int(), states.tokens[written])
        states.lengths[batch.req_indices] = nodes.roots + 1 + accepted.depth
        finite = peaks[places].abs() < torch.inf
        results = torch.cat([accepted.depth[:, None], torch.where(finite, tokens, BROKEN)], 1)

        if len(depth) == 1:
            return Committed(places, tokens, results, tokens[:, 1:], tokens[:, 1:])
        depth = depth[:-1]
        node = torch.where(depth <= accepted.depth[:, None], accepted.path[:, 1:], depth)
        sources = states.slots(req_indices, roots + node)
        destinations = states.slots(req_indices, roots + depth)
        return Committed(places, tokens, results, sources, destinations)

    def lay_out_draft_extend(
        self,
        req_indices: Tensor,
        num_scheduled_tokens: Tensor,
        accepted: Accepted,
        root_indices: Tensor,
        num_tokens: int,
    ) -> DraftExtendBatch:
        """After `commit`: for each scheduled token and each accepted draft token, the token that follows it."""
        states = self._states
        counts = num_scheduled_tokens + accepted.depth
        run = states.spread(req_indices, counts, num_tokens)
        positions = (states.lengths[run.req_indices] - counts[run.owners] + run.offsets).clamp(min=0)
        # Counted from the root: scheduled tokens lie before it in order, and accepted ones where their nodes were.
        past_root = run.offsets + 1 - num_scheduled_tokens[run.owners]
        node = accepted.path[run.owners, past_root.clamp(min=0)]
        target_indices = root_indices[run.owners] + past_root.clamp(max=0) + node
        forward_batch = states.causal_batch(run, states.tokens[run.req_indices, positions + 1], positions)
        return DraftExtendBatch(forward_batch, target_indices, run.starts + counts - 1)

    def last_pages(self, req_indices: Tensor) -> Tensor:
        """The page of each request's last computed token."""
        states = self._states
        last_positions = (states.lengths[req_indices] - 1).clamp(min=0)
        return states.page_table[req_indices, last_positions // states.page_size].long()

    def root_beam(self, req_indices: Tensor, k: int) -> Beam:
        """For a drafter that takes the top `k` children of each node."""
        zeros = req_indices.new_zeros(len(req_indices), 1)
        positions = self._states.lengths[req_indices] + 1
        sampling_params = self.draft_sampling_params(req_indices, positions, k)
        return Beam(zeros, zeros.float(), zeros, sampling_params)

    def children(self, beam: Beam, tokens: Tensor, logprobs: Tensor) -> Candidates:
        """The next level, from the top-k `tokens` of each node of the beam and their `logprobs`, [nodes, k]."""
        requests = len(beam.numbers)
        k = tokens.shape[1]
        logprobs = logprobs.nan_to_num(-torch.inf).clamp(max=0).reshape(requests, -1)
        scores = beam.scores.repeat_interleave(k, 1) + logprobs
        return Candidates(tokens.reshape(requests, -1), scores, beam.numbers.repeat_interleave(k, 1))

    def follow(
        self,
        req_indices: Tensor,
        beam: Beam,
        level: Candidates,
        best: tuple[Tensor, Tensor],
        depth: int,
        draft_slots_ahead: int,
    ) -> tuple[Beam, ForwardBatch, Tensor]:
        """The next beam, its forward batch, and the index of each node's parent in `beam`.

        `level` holds the children of `beam`, which lie `depth` below the root, and `best` is Kernels.top of them. The
        batch's KV goes to scratch slots, after the drafter's own, which end `draft_slots_ahead` after the target's.
        """
        states = self._states
        scores, columns = best
        requests, k = columns.shape
        origins = columns // k
        scratch = torch.arange((depth - 1) * k, depth * k, device=states.device)
        masks = beam.masks.gather(1, origins) | 1 << scratch

        token_req_indices = req_indices.repeat_interleave(k)
        lengths = states.lengths[token_req_indices]
        prefixes = lengths + draft_slots_ahead
        slots = states.slots(token_req_indices, prefixes + scratch.repeat(requests))
        tokens = level.tokens.gather(1, columns).flatten()
        positions = prefixes + (depth - 1)
        forward_batch = ForwardBatch(tokens, positions, slots, token_req_indices, prefixes, masks.flatten(), requests)

        parents = origins + torch.arange(requests, device=states.device)[:, None] * beam.masks.shape[1]
        sampling_params = self.draft_sampling_params(token_req_indices, lengths + (depth + 1), k)
        next_beam = Beam(columns + first_number(depth, k), scores, masks, sampling_params)
        return next_beam, forward_batch, parents.flatten()

    def store_trees(self, req_indices: Tensor, trees: Trees, accept_probs: Tensor, requests: int) -> Tensor:
        """Writes the trees to the request states.

        Returns [requests, 3 * draft tokens], padded with zeros: the tokens, parents and acceptance probabilities.
        """
        self._states.trees[:, req_indices, : trees.tokens.shape[1]] = torch.stack(trees)
        packed = torch.cat([trees.tokens[:, 1:], trees.parents[:, 1:], (accept_probs * PROB_UNIT).long()], 1)
        return functional.pad(packed, (0, 0, 0, requests - len(req_indices)))

    def draft_sampling_params(self, req_indices: Tensor, positions: Tensor, k: int) -> SamplingTensors:
        """For ranking the top `k` draft tokens at `positions`."""
        sampling_params = self._states.sampling_params(req_indices, positions)
        if not filters_drafts(k):
            _, top_k, top_p, min_p = sampling_params.settings.unbind(1)
            top_k.zero_()
            top_p.fill_(1)
            min_p.zero_()
        return sampling_params


def filters_drafts(k: int) -> bool:
    """Whether top-k, top-p and min-p apply to a drafter that takes the top `k` tokens. Neither way changes the output.

    They make its first choice better, but may drop the target's token from the others. For a tree that evens out.
    """
    return k == 1


def first_number(depth: int, k: int) -> int:
    """Of the candidates at `depth`. The root has k children, and each later level has k for each of k nodes."""
    if depth == 1:
        return 1
    return 1 + k + (depth - 2) * k * k
