"""Cases for a step's index arithmetic. Each method is given the reference's results of those before it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pdspec.core.config import MASK_BITS, TreeShape
from pdspec.device.batch import Accepted, Candidates, ScheduledBatch
from pdspec.device.request_states import RequestStates
from pdspec.runner.check.trial import Comparison, Trial, error_of, on_host

_FEW_REQUESTS = 5
_LONGEST = 300  # tokens before a step, and in a prompt's chunk
_PADDING = 3  # tokens


def indexing(trial: Trial) -> Iterator[Comparison]:
    for width in sorted({1, trial.sizes.nodes}):
        twins = _Twins(trial)
        batch = _batch(trial, twins.host, width)
        _verify(trial, twins, batch, width)
        if (tree := trial.sizes.tree) and width > 1:
            _draft(trial, twins, batch.req_indices[:-2], tree)
        yield from twins.comparisons


class _Twins:
    """Equal request states on the host and on the device."""

    def __init__(self, trial: Trial) -> None:
        sizes = trial.sizes
        count = sizes.config.scheduler.max_running if trial.thorough else _FEW_REQUESTS
        self.longest = min(_LONGEST, sizes.context_length // 2 + 1)
        slots = min(2 * self.longest + 3 * MASK_BITS, sizes.slots)
        self.comparisons: list[Comparison] = []
        self.host = RequestStates(count, slots, sizes.page_size, sizes.nodes, torch.device("cpu"))
        device_slots = sizes.slots if trial.thorough else slots
        self._device = RequestStates(count, device_slots, sizes.page_size, sizes.nodes, trial.kernels.device)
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
        """Compares the method's results, and the states afterwards. Returns the reference's."""
        actual = on_host(getattr(self._ours, method)(*self._trial.on_device(arguments)))
        expected = getattr(self._theirs, method)(*arguments)
        error = error_of((actual, self._tables(self._device)), (expected, self._tables(self.host)))
        self.comparisons.append(Comparison(method, error))
        return expected

    def _tables(self, states: RequestStates) -> tuple[Tensor, ...]:
        """As far as the host's reach."""
        tokens = states.tokens[:, : self.host.tokens.shape[1]]
        pages = states.page_table[:, : self.host.page_table.shape[1]]
        return tokens, pages, states.lengths, states.settings, states.seeds, states.trees


def _batch(trial: Trial, states: RequestStates, width: int) -> ScheduledBatch:
    """Every request in a scattered order, then two of padding. The first has a chunk, and the last a full tree."""
    count = states.padding_index
    num_scheduled_tokens = trial.integers(1, 4, count)
    num_scheduled_tokens[0] = min(_LONGEST, trial.sizes.context_length // 2 + 1)
    num_draft_tokens = trial.integers(0, width, count)
    num_draft_tokens[-1] = width - 1
    req_indices = trial.permutation(count)
    flags = trial.integers(0, 2, 3, count)
    entries = torch.stack([req_indices, num_scheduled_tokens, num_draft_tokens, *flags])
    padding = torch.tensor([[states.padding_index], [1], [0], [0], [0], [0]])
    return ScheduledBatch(*torch.cat([entries, padding, padding], 1))


def _verify(trial: Trial, twins: _Twins, batch: ScheduledBatch, width: int) -> None:
    num_tokens = int((batch.num_scheduled_tokens + batch.num_draft_tokens).sum()) + _PADDING
    forward_batch, root_indices = twins.call("lay_out", batch, num_tokens, width)
    num_nodes = int((1 + batch.num_draft_tokens).sum()) + _PADDING
    nodes = twins.call("lay_out_nodes", batch, root_indices, forward_batch.positions, num_nodes, width)

    requests = len(batch.req_indices)
    depth = trial.integers(0, width, requests).minimum(batch.num_draft_tokens)
    path = trial.integers(0, width, requests, width).minimum(batch.num_draft_tokens[:, None])
    path[:, 0] = 0
    accepted = Accepted(path, depth)
    samples = trial.integers(0, trial.sizes.target.vocab_size, num_nodes)
    peaks = trial.normal(num_nodes)
    peaks[0::5] = torch.nan
    peaks[1::5] = -torch.inf
    twins.call("commit", batch, nodes, accepted, samples, peaks)

    if trial.sizes.draft and not trial.sizes.draft_slots_ahead:  # it reads the hidden states of the target
        num_tokens = int((batch.num_scheduled_tokens + depth).sum()) + _PADDING
        twins.call(
            "lay_out_draft_extend", batch.req_indices, batch.num_scheduled_tokens, accepted, root_indices, num_tokens
        )
        twins.call("last_pages", batch.req_indices)


def _draft(trial: Trial, twins: _Twins, req_indices: Tensor, tree: TreeShape) -> None:
    beam = twins.call("root_beam", req_indices, tree.topk)
    levels = []
    for depth in range(1, 1 + tree.steps):
        tokens = trial.integers(0, trial.sizes.target.vocab_size, beam.scores.numel(), tree.topk)
        logprobs = trial.integers(-9, 2, *tokens.shape) / 4
        logprobs[0, -1] = torch.nan
        levels.append(twins.call("children", beam, tokens, logprobs))
        if depth < tree.steps:
            best = trial.reference.top(levels[-1].scores, tree.topk)
            beam, _, _ = twins.call("follow", req_indices, beam, levels[-1], best, depth, trial.sizes.draft_slots_ahead)

    candidates = Candidates(*(torch.cat(field, 1) for field in zip(*levels, strict=True)))
    trees, accept_probs = trial.reference.build_trees(candidates, tree.num_draft_tokens, tree.steps)
    twins.call("store_trees", req_indices, trees, accept_probs, len(req_indices) + 2)
