"""One expert layer of each model in checks/published.py, as a rank of eight holds it."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from checks import one_rank, timing
from checks.model import device_of
from checks.run import Run
from pdspec.kernels.experts import Router, Routes
from pdspec.kernels.interface import Kernels
from pdspec.runner.check import Sizes, expert_cases
from pdspec.runner.check.trial import Trial

# Each model, with an --ep-size.
_LAYOUTS = (
    ("DeepSeek-V3", 8),
    ("DeepSeek-V3", 1),
    ("Qwen3-235B-A22B", 1),
    ("Qwen3-235B-A22B-FP8", 8),
    ("gpt-oss-120b", 1),
    ("gpt-oss-120b", 8),
)
_TOY_LAYOUTS = (("gpt-oss-120b", 8),)
_TOY = {"hidden_size": 64, "intermediate_size": 32, "num_local_experts": 16}
_CALLS = 16  # in a timed graph, each with other tokens, so that the experts do not stay in the L2 cache
_PROMPT_TOKENS = 8192


class _Layer:
    """A made-up router and experts."""

    def __init__(self, sizes: Sizes, kernels: Kernels) -> None:
        trial = Trial(sizes, kernels, thorough=True)
        ((routing, router),) = sizes.routers()
        (self.shape,) = sizes.experts()
        self._sizes = sizes
        self._kernels = kernels
        self._experts, _ = expert_cases.made_up_layer(trial, self.shape)
        weight = trial.normal(routing.experts, router.inputs, scale=router.inputs**-0.5, dtype=sizes.dtype)
        loads = torch.zeros(routing.experts, dtype=torch.int64, device=kernels.device)
        self._router = Router(kernels.pack(weight), routing, None, loads)
        self._slots = torch.full((_PROMPT_TOKENS,), sizes.page_size, device=kernels.device)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.experts(x, self.route(x), self._experts)

    def route(self, x: Tensor) -> Routes:
        return self._kernels.route(x, self._router, self._slots[: len(x)], self._sizes.page_size)

    def tokens(self, count: int) -> Tensor:
        return torch.randn(count, self._sizes.target.hidden_size, dtype=self._sizes.dtype, device=self._kernels.device)

    def held_choices(self, x: Tensor) -> Tensor:
        """The expert of each of the tokens' choices that this rank serves."""
        chosen = self.route(x).experts
        return chosen[(chosen >= self.shape.held.start) & (chosen < self.shape.held.stop)]

    @property
    def expert_bytes(self) -> int:
        return self.shape.gate_up.bytes_in(self._sizes.dtype) + self.shape.down.bytes_in(self._sizes.dtype)


def check(run: Run) -> None:
    torch.manual_seed(0)
    kernels = one_rank.triton_kernels(run)
    for name, sizes in _layouts(run, kernels):
        trial = Trial(sizes, kernels, thorough=not run.rehearsal)
        for case, error in (*expert_cases.route(trial), *expert_cases.experts(trial)):
            run.expect(error <= 1, f"{name}: {case}: {error:.2g} times the tolerance")
        layer = _Layer(sizes, one_rank.graph_kernels(run))
        for num_tokens in (1, 200):
            claim = f"{name}: a graph of {num_tokens} tokens gives the eager bits for other tokens and routes"
            run.expect(_replays_exactly(run, layer, num_tokens), claim)


def _replays_exactly(run: Run, layer: _Layer, num_tokens: int) -> bool:
    x = layer.tokens(num_tokens)
    replay = one_rank.record(run, lambda: layer(x))
    for _ in range(8):
        x.copy_(layer.tokens(num_tokens))
        if not torch.equal(replay(), layer(x)):
            return False
    return True


def check_speed(run: Run) -> None:
    """Routing is included. A rehearsal's figures mean nothing."""
    torch.manual_seed(0)
    kernels = one_rank.graph_kernels(run)
    bandwidth = timing.bandwidth(kernels.device)
    for name, sizes in _layouts(run, kernels):
        layer = _Layer(sizes, kernels)
        for num_tokens in (1, 16) if run.rehearsal else (1, 16, 128, 1024):
            batches = [layer.tokens(num_tokens) for _ in range(_CALLS)]
            seconds = _seconds_each(run, layer, batches)
            woken = sum(len(layer.held_choices(x).unique()) for x in batches) / _CALLS
            share = woken * layer.expert_bytes / seconds / bandwidth
            run.figure(f"{name}, {num_tokens} tokens, which wake {woken:.1f} experts", 1e6 * seconds, "us a layer")
            run.figure(f"{name}, {num_tokens} tokens, the woken experts' share of bandwidth", 100 * share, "%")
            if run.rehearsal:
                run.expect(math.isfinite(share), f"{name} was timed for {num_tokens} tokens; a rehearsal has no target")
            elif num_tokens == 1:
                all_seconds = len(layer.shape.held) * layer.expert_bytes / bandwidth
                run.expect(seconds < all_seconds, f"{name}: one token takes less time than a read of every held expert")

        x = layer.tokens(64 if run.rehearsal else _PROMPT_TOKENS)
        operations = 2 * 3 * layer.shape.down.inputs * layer.shape.down.outputs * len(layer.held_choices(x))
        run.figure(f"{name}, {len(x)} tokens", operations / _seconds_each(run, layer, [x]) / 1e12, "TFLOP/s")


def _seconds_each(run: Run, layer: _Layer, batches: list[Tensor]) -> float:
    replay = one_rank.record(run, lambda: [layer(x) for x in batches])
    return timing.seconds(replay, device_of(run), 1 if run.rehearsal else 15) / len(batches)


def _layouts(run: Run, kernels: Kernels) -> Iterator[tuple[str, Sizes]]:
    for model, ep_size in _TOY_LAYOUTS if run.rehearsal else _LAYOUTS:
        config = one_rank.config(run, model, _TOY, ep_size)
        yield f"{model} with --ep-size {ep_size}", Sizes.read(config, kernels)
