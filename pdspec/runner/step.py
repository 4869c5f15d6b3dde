"""The step function: target, accept, draft.

Its shapes depend only on `Shape`. Lengths, offsets and paths stay in tensors, and nothing is read on the host, so a
graph can capture all of it.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.cache.caches import Caches
from pdspec.core.step import Phase
from pdspec.device.batch import Accepted, ForwardBatch, ImageTokens, ScheduledBatch, Trees
from pdspec.device.request_states import RequestStates
from pdspec.kernels.indexing import PROB_UNIT, Nodes
from pdspec.kernels.interface import Kernels
from pdspec.layers.causal_lm import CausalLM
from pdspec.runner.expert_loads import ExpertLoads
from pdspec.runner.images import StepImages
from pdspec.sampling.options import LogitsProcessorState
from pdspec.spec.drafter import Drafter, Verified

__all__ = ["PROB_UNIT", "Forwarded", "ScheduledBatch", "Shape", "Step"]

_ECHO_TOKENS = 128  # whose logits exist at one time

Observer = Callable[[ForwardBatch, tuple[Tensor, ...]], None]


class Shape(NamedTuple):
    """Upper bounds. What the batch does not need is padding, and a padding request has one token."""

    phase: Phase
    requests: int
    num_tokens: int
    nodes: int  # roots and draft tokens: those that need logits
    width: int  # the nodes of the largest tree
    num_extend_tokens: int  # for draft extend
    drafting: int  # how many requests, from the first, get a new tree
    depth: int = 0  # of those trees
    options: bool = False  # whether any request has a bias, a penalty, a mask or logprobs


class Forwarded(NamedTuple):
    """What the target's pass leaves for the rest of the step."""

    forward_batch: ForwardBatch
    root_indices: Tensor  # [requests]
    outputs: tuple[Tensor, ...]  # each [tokens, hidden_size]
    next_images: ImageTokens | None = None


class Step:
    def __init__(
        self,
        target: CausalLM,
        caches: Caches,
        aux_layers: tuple[int, ...],
        drafter: Drafter | None,
        states: RequestStates,
        kernels: Kernels,
    ) -> None:
        self.observer: Observer | None = None  # of the target's outputs, for training
        self.options = LogitsProcessorState(states, target.config.vocab_size)
        self.hidden = torch.empty(0)  # of the last step's tokens
        self.expert_loads = ExpertLoads(target)
        self._target = target
        self._forward = caches.bind(partial(target, aux_layers=aux_layers))
        self._forward_images = caches.bind(partial(target, aux_layers=aux_layers))  # it has more inputs
        self.caches = caches
        self._drafter = drafter
        self._states = states
        self._kernels = kernels
        self._indexing = kernels.indexing(states)

    def __call__(self, batch: ScheduledBatch, shape: Shape) -> Tensor:
        """For each request: how many draft tokens were accepted, `width` tokens, its next tree, and logprobs."""
        if shape.phase is not Phase.RESUME:
            return self.finish(self.forward(batch, shape), batch, shape)
        assert self._drafter
        self._states.clear_padding()
        last_hidden = self._drafter.resume(batch.req_indices, shape.num_extend_tokens)
        trees = self._draft_decode(self._drafter, batch.req_indices, last_hidden, shape)
        return functional.pad(trees, (1 + shape.width, 0))

    def forward(self, batch: ScheduledBatch, shape: Shape, images: StepImages | None = None) -> Forwarded:
        """The first half. It needs no grammar mask, so the host computes those while it runs."""
        forward_batch, root_indices = self._lay_out(batch, shape)
        outputs = self._run_with_images(forward_batch, images.own) if images else self._forward(forward_batch)
        self.hidden = outputs[0]
        if self.observer:
            self.observer(forward_batch, outputs)
        return Forwarded(forward_batch, root_indices, outputs, images.following if images else None)

    def finish(self, forwarded: Forwarded, batch: ScheduledBatch, shape: Shape) -> Tensor:
        """The second half: sample, accept, draft.

        Since the first half, a request in `batch` may have lost its last draft tokens, or have been replaced by
        padding. One that is replaced stays as it was before the step.
        """
        forward_batch, root_indices, outputs, next_images = forwarded
        nodes = self._indexing.lay_out_nodes(batch, root_indices, forward_batch.positions, shape.nodes, shape.width)
        logits = self._target.logits(outputs[0][nodes.indices])
        samples = self._sample(logits, nodes, shape)

        accepted = self._accept(batch, nodes, samples, shape)
        committed = self._indexing.commit(batch, nodes, accepted, samples, logits.amax(1))
        if shape.width > 1:
            self.caches.commit(committed.sources, committed.destinations)
        if shape.width > 1 or shape.options:  # only trees, and requests that a grammar may withdraw, have waited
            self.caches.commit_states(batch, accepted, nodes.roots)
        results = [committed.results]

        if (drafter := self._drafter) and shape.num_extend_tokens:
            leaves = shape.phase is Phase.PROMPT  # only then may a request's pages move to another worker
            kv_only = not (leaves or shape.drafting)
            is_plain = kv_only and shape.num_tokens == shape.requests
            verified = Verified(
                batch.req_indices,
                batch.num_scheduled_tokens,
                batch.draft_extends,
                accepted,
                root_indices,
                outputs,
                kv_only,
                forward_batch._replace(tokens=samples) if is_plain else None,
                next_images,
            )
            last_hidden = drafter.extend(verified, shape.num_extend_tokens)
            if leaves:
                drafter.store(batch.req_indices, last_hidden)
            if shape.drafting:
                results.append(self._draft_decode(drafter, batch.req_indices, last_hidden, shape))

        if shape.options:
            new_tokens = (1 + accepted.depth) * batch.samples
            self.options.count(batch.req_indices, committed.tokens, new_tokens)
            logprobs = self._kernels.gather_logprobs(logits, samples, self.options.logprobs[nodes.req_indices])
            results.append(logprobs[committed.places].flatten(1).view(torch.int32).long())
        return torch.cat(results, 1)

    def echo(self, first_index: int, tokens: Tensor, num_top_logprobs: int) -> Tensor:
        """Logprobs of prompt tokens, from the hidden states of the last step, which must have run outside a graph."""
        hidden = self.hidden[first_index : first_index + len(tokens)]
        wanted = torch.ones(len(tokens), 2, device=tokens.device)  # no temperature applies to a prompt
        wanted[:, 0].fill_(num_top_logprobs)
        logprobs = []
        for start in range(0, len(tokens), _ECHO_TOKENS):
            piece = slice(start, start + _ECHO_TOKENS)
            logits = self._target.logits(hidden[piece])
            logprobs.append(self._kernels.gather_logprobs(logits, tokens[piece], wanted[piece]))
        return torch.cat(logprobs)

    def _lay_out(self, batch: ScheduledBatch, shape: Shape) -> tuple[ForwardBatch, Tensor]:
        self._states.clear_padding()
        return self._indexing.lay_out(batch, shape.num_tokens, shape.width)

    def _run_with_images(self, batch: ForwardBatch, images: ImageTokens) -> tuple[Tensor, ...]:
        embeddings = self._target.embed(batch.tokens)
        first, *later = images.features.split(embeddings.shape[1], 1)
        embeddings.index_copy_(0, images.indices, first)
        deepstack = [torch.zeros_like(embeddings).index_copy_(0, images.indices, features) for features in later]
        return self._forward_images(batch._replace(embeddings=embeddings), *deepstack)

    def _sample(self, logits: Tensor, nodes: Nodes, shape: Shape) -> Tensor:
        """The target's choice at each node."""
        if shape.options:
            positions = nodes.sampling_params.positions
            processors = self.options.processors(nodes.req_indices, nodes.numbers, nodes.masked, positions)
            logits = self._kernels.adjust(logits, processors)
        return self._kernels.group.broadcast(self._kernels.sample(logits, nodes.sampling_params))

    def _accept(self, batch: ScheduledBatch, nodes: Nodes, samples: Tensor, shape: Shape) -> Accepted:
        if shape.width == 1:
            zeros = batch.num_draft_tokens
            return Accepted(path=zeros[:, None], depth=zeros)
        trees = Trees(*self._states.trees[:, batch.req_indices, : shape.width])
        return self._kernels.accept(trees, batch.num_draft_tokens, samples[nodes.places])

    def _draft_decode(self, drafter: Drafter, req_indices: Tensor, last_hidden: Tensor, shape: Shape) -> Tensor:
        req_indices = req_indices[: shape.drafting]
        trees, accept_probs = drafter.propose(req_indices, last_hidden[: shape.drafting], shape.depth)
        return self._indexing.store_trees(req_indices, trees, accept_probs, shape.requests)
