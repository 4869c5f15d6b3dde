"""Qwen3-Next-80B-A3B's gated delta nets, as a rank of eight holds them."""

from typing import NamedTuple

import torch
from torch import Tensor

from checks import one_rank, timing
from checks.run import Run
from pdspec.cache.pool import allocate
from pdspec.cache.recurrent import state_cache
from pdspec.core.config import NgramConfig, SpeculationConfig
from pdspec.device.batch import Accepted, ForwardBatch, ScheduledBatch
from pdspec.kernels.delta_net import DeltaWeights
from pdspec.kernels.interface import Kernels
from pdspec.runner.check import Sizes, delta_cases, kv_inputs
from pdspec.runner.check.trial import Trial

_TOY = {
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_NODES = 16
_TOY_NODES = 3
_ACCEPTED = 2  # of each tree's draft tokens


class _Case(NamedTuple):
    requests: int
    num_tokens: int  # of each
    tree: bool = False

    def __str__(self) -> str:
        return f"{self.requests} x {self.num_tokens} tokens{' in a tree' if self.tree else ''}"


_DECODES = (_Case(1, 1), _Case(128, 1), _Case(1, _NODES, tree=True), _Case(32, 4, tree=True), _Case(128, 4, tree=True))
_PROMPT = _Case(1, 8192)
_TOY_CASE = _Case(2, _TOY_NODES, tree=True)


class _Layers:
    """A step's delta nets, and then its commit."""

    def __init__(self, sizes: Sizes, kernels: Kernels, case: _Case) -> None:
        trial = Trial(sizes, kernels, thorough=True)
        layout = sizes.state
        assert layout
        self.count = len(layout.config.layers)
        self.bytes_each = 2 * case.requests * layout.state_bytes // sizes.rank.size // self.count  # read, and written
        self._kernels = kernels
        self._tree = case.tree

        pool = allocate(case.requests * layout.pages, sizes.page_bytes, kernels.device)
        self.cache = state_cache(pool, layout, sizes.rank, case.requests)
        self.cache.pages.copy_(1 + trial.permutation(len(pool) - 1).view(case.requests, -1))
        self._weights = trial.on_device(delta_cases.made_up_weights(trial, self.cache))
        self._stack = DeltaWeights.stack([self._weights] * self.count)

        runs = [kv_inputs.Run(100, case.num_tokens, case.tree)] * case.requests
        batch = kv_inputs.forward_batch(trial, runs)._replace(runs=case.requests + 1)
        self._batch: ForwardBatch = trial.on_device(batch)
        heads = self.cache.key_heads
        self._qkvz = trial.on_device(trial.normal(len(batch.masks), heads * layout.config.projected))
        self._ba = trial.on_device(trial.normal(len(batch.masks), heads * 2 * layout.config.group))

        ones = torch.ones(case.requests, dtype=torch.int64, device=kernels.device)
        self._scheduled = ScheduledBatch(ones.cumsum(0) - 1, ones, ones * (case.num_tokens - 1), ones, ones, ones * 0)
        self._accepted = Accepted(
            torch.arange(layout.nodes).repeat(case.requests, 1).to(kernels.device), ones * _ACCEPTED
        )
        self._roots = 100 * ones

    def __call__(self) -> Tensor:
        outputs = [
            self._kernels.delta_net(self._qkvz, self._ba, self._batch, self._weights, self.cache, layer)
            for layer in range(self.count)
        ]
        if self._tree:
            self._kernels.commit_states(self.cache, self._stack, self._scheduled, self._accepted, self._roots)
        return torch.stack(outputs)

    def vary(self) -> None:
        """Other inputs and paths, in the same tensors."""
        self._qkvz.normal_()
        self._accepted.depth.random_(_ACCEPTED + 1)


def check(run: Run) -> None:
    torch.manual_seed(0)
    kernels = one_rank.triton_kernels(run)
    sizes = _sizes(run, kernels)
    trial = Trial(sizes, kernels, thorough=not run.rehearsal)
    for cases in (delta_cases.sigmoid_gate, delta_cases.delta_net, delta_cases.commit_states):
        for case, error in cases(trial):
            run.expect(error <= 1, f"{cases.__name__}: {case}: {error:.2g} times the tolerance")
    for shape in [_TOY_CASE] if run.rehearsal else _DECODES:
        layers = _Layers(sizes, one_rank.graph_kernels(run), shape)
        run.expect(_replays_exactly(run, layers), f"a graph of {shape} gives the eager outputs and states, bit for bit")


def _replays_exactly(run: Run, layers: _Layers) -> bool:
    replay = one_rank.record(run, layers)
    states = layers.cache.data
    for _ in range(4):
        layers.vary()
        before = states.clone()
        replayed = replay()
        after = states.clone()
        states.copy_(before)
        if not torch.equal(replayed, layers()) or not torch.equal(after, states) or torch.equal(after, before):
            return False
    return True


def check_speed(run: Run) -> None:
    """Without the projections. A rehearsal's figures mean nothing."""
    torch.manual_seed(0)
    kernels = one_rank.graph_kernels(run)
    sizes = _sizes(run, kernels)
    bandwidth = timing.bandwidth(kernels.device)
    for case in [_TOY_CASE] if run.rehearsal else [*_DECODES, _PROMPT]:
        layers = _Layers(sizes, kernels, case)
        replay = one_rank.record(run, layers)
        run.expect(bool(replay().isfinite().all()), f"{case} gives finite results")
        seconds = timing.seconds(replay, kernels.device, 1 if run.rehearsal else 15) / layers.count
        run.figure(str(case), 1e6 * seconds, "us a layer")
        run.figure(f"{case}, share of bandwidth", 100 * layers.bytes_each / seconds / bandwidth, "%")


def _sizes(run: Run, kernels: Kernels) -> Sizes:
    speculation = SpeculationConfig(ngram=NgramConfig(nodes=_TOY_NODES if run.rehearsal else _NODES))
    return Sizes.read(one_rank.config(run, "Qwen3-Next-80B-A3B", _TOY, speculation=speculation), kernels)
