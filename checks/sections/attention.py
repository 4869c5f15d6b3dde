"""The attention kernel alone, at Llama-3.1-8B's heads: beside PyTorch's, and under each tiling."""

import itertools
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton.runtime.errors import OutOfResources

from checks import timing
from checks.model import device_of
from checks.run import Run
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache
from pdspec.kernels.triton import TritonKernels
from pdspec.kernels.triton.tiles import AttentionShape, TileTable, Tiling, candidates
from pdspec.runner.graphs import CudaRecorder

_SHAPE = AttentionShape(group=4, head_dim=128, page_size=16, dtype=torch.bfloat16)
_LAYERS = 8  # each with keys of its own, so that they do not stay in the L2 cache
_CALLS = 32  # in a pass of Llama-3.1-8B
_MOST_ERROR = 0.02  # relative, over all of the output; bf16's own is about 0.003
_LEAST_GAIN = 0.97  # a tiling replaces the default only if it takes less than this share of its time


class _Case(NamedTuple):
    requests: int
    new: int  # the last tokens of each request are computed
    context: int

    def __str__(self) -> str:
        return f"{self.requests} x {self.new} tokens over {self.context} keys"


# By the size of the tile that serves them: decoding, trees and prompts.
_CASES = {
    16: [_Case(1, 1, 8192), _Case(1, 1, 32768), _Case(32, 1, 1024), _Case(128, 1, 2048)],
    64: [_Case(1, 16, 8192), _Case(32, 16, 1024)],
    128: [_Case(1, 2048, 2048), _Case(1, 8192, 8192)],
}
_TOY_CASES = {16: [_Case(2, 1, 32)], 64: [_Case(1, 8, 16), _Case(1, 16, 16)]}  # the interpreter is slow


class _Problem:
    """One case's inputs: on scattered pages for our kernel, and dense for PyTorch's."""

    def __init__(self, run: Run, case: _Case) -> None:
        self._case = case
        self._device = device = device_of(run)
        kv_heads = 1 if run.rehearsal else 8
        group, head_dim, page_size, dtype = _SHAPE
        pages = case.requests * case.context // page_size

        torch.manual_seed(0)
        pool_shape = (pages, kv_heads, _LAYERS, 2, page_size, head_dim)
        data = torch.randn(pool_shape, dtype=dtype, device=device)
        order = torch.randperm(pages, device=device).view(case.requests, -1)
        # The kernel is compiled for each size of page table, so all cases have the same.
        self._kv = KvCache(data, functional.pad(order, (0, 2048 - order.shape[1])).int())
        req_indices = torch.arange(case.requests, device=device).repeat_interleave(case.new)
        positions = torch.arange(case.context - case.new, case.context, device=device)
        positions = positions.repeat(case.requests)
        self._batch = ForwardBatch(
            tokens=req_indices,  # attention reads neither these nor the slots
            positions=positions,
            slots=positions,
            req_indices=req_indices,
            prefixes=positions,
            masks=torch.ones_like(req_indices),
            runs=case.requests,
        )
        q_size = kv_heads * group * head_dim
        self._q = 2 * torch.randn(len(req_indices), q_size, dtype=dtype, device=device)

        # [layers, 2, requests, kv_heads, context, head_dim]
        self._dense_kv = data[order].permute(3, 4, 0, 2, 1, 5, 6).flatten(4, 5).contiguous()
        by_request = self._q.view(case.requests, case.new, -1, head_dim)
        self._dense_q = by_request.transpose(1, 2).contiguous()  # [requests, heads, new, head_dim]
        self._mask = None
        if 1 < case.new < case.context:  # is_causal would align the queries with the first keys
            self._mask = torch.arange(case.context, device=device) <= positions[: case.new, None]

    def ours(self, kernels: TritonKernels, tiling: Tiling | None = None) -> Callable[[int], Tensor]:
        def attend(layer: int) -> Tensor:
            return kernels.attention(self._q, self._batch, self._kv, layer, 0, tiling=tiling)

        return attend

    def theirs(self, layer: int) -> Tensor:
        keys, values = self._dense_kv[layer]
        causal = self._case.new == self._case.context
        return functional.scaled_dot_product_attention(
            self._dense_q, keys, values, self._mask, is_causal=causal, enable_gqa=True
        )

    def error(self, attend: Callable[[int], Tensor]) -> float:
        expected = self.theirs(0).transpose(1, 2).reshape(self._q.shape).float()
        relative = (attend(0) - expected).norm() / expected.norm()
        return float(relative.nan_to_num(math.inf, math.inf))

    def seconds(self, attend: Callable[[int], Tensor]) -> float:
        """For one layer, in a graph of all the layers. The first makes the work list for all."""
        calls = _CALLS if self._device.type == "cuda" else 1

        def every_layer() -> Tensor:
            first = attend(0)
            for call in range(1, calls):
                attend(1 + call % (_LAYERS - 1))
            return first

        if self._device.type == "cpu":
            return timing.seconds(every_layer, self._device, 1)
        return timing.seconds(CudaRecorder()(every_layer), self._device, 7) / calls


@torch.inference_mode()
def check_speed(run: Run) -> None:
    kernels = TritonKernels(device_of(run))
    cases = _TOY_CASES if run.rehearsal else _CASES
    for case in itertools.chain(*cases.values()):
        problem = _Problem(run, case)
        ours = problem.ours(kernels)
        error = problem.error(ours)
        claim = f"{case}: {error:.2%} from PyTorch's result, of {_MOST_ERROR:.0%} allowed"
        run.expect(error <= _MOST_ERROR, claim)
        run.figure(f"{case}, ours", 1e6 * problem.seconds(ours), "us")
        run.figure(f"{case}, PyTorch", 1e6 * problem.seconds(problem.theirs), "us")


@torch.inference_mode()
def sweep_tiles(run: Run) -> None:
    """Saves after each size of tile, so that a time limit loses little."""
    device = device_of(run)
    kernels = TritonKernels(device)
    cases_by_size = _TOY_CASES if run.rehearsal else _CASES
    for size, cases in cases_by_size.items():
        problems = [_Problem(run, case) for case in cases]
        tilings = [tiling for tiling in candidates(_SHAPE) if tiling.queries == size]
        if run.rehearsal:
            tilings = tilings[:2]
        times = {tiling: _time_tiling(run, kernels, problems, tiling) for tiling in tilings}

        default = tilings[0]
        winner = min(tilings, key=times.__getitem__)
        if times[winner] == math.inf:
            run.expect(False, f"no tiling of {size} queries works")
            continue
        if times[winner] > _LEAST_GAIN * times[default]:
            winner = default
        file = kernels.tiles.save(_SHAPE, [winner])
        saved = TileTable(device).tilings(_SHAPE)
        run.expect(winner in saved, f"a new start reads {winner} from {file}")


def _time_tiling(run: Run, kernels: TritonKernels, problems: list[_Problem], tiling: Tiling) -> float:
    """The geometric mean over the problems. Infinite for a tiling that must not be used."""
    try:
        error = max(problem.error(problem.ours(kernels, tiling)) for problem in problems)
    except OutOfResources:
        run.say(f"{tiling} does not fit this GPU")
        return math.inf
    if error > _MOST_ERROR:
        run.expect(False, f"{tiling} is {error:.2%} from PyTorch's result")
        return math.inf
    times = [problem.seconds(problem.ours(kernels, tiling)) for problem in problems]
    seconds = statistics.geometric_mean(times)
    run.figure(str(tiling), 1e6 * seconds, "us")
    return seconds
