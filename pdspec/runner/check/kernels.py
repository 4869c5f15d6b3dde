"""Compares each kernel that a step uses with the reference."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from pdspec.core.errors import PdspecError
from pdspec.kernels.interface import Kernels
from pdspec.runner.check import (
    delta_cases,
    expert_cases,
    index_cases,
    kv_cases,
    latent_cases,
    layer_cases,
    sampling_cases,
    tree_cases,
)
from pdspec.runner.check.trial import Comparison, Trial
from pdspec.runner.sizes import Sizes

# For each method of Kernels. One that a config never calls yields no case.
# `pack` is judged by those that read it, and `record` by complete steps.
CASES: dict[str, Callable[[Trial], Iterator[Comparison]]] = {
    "quantize": layer_cases.quantize,
    "embed": layer_cases.embed,
    "linear": layer_cases.linear,
    "rms_norm": layer_cases.rms_norm,
    "join": layer_cases.join,
    "add": layer_cases.add,
    "scale": layer_cases.scale,
    "rope_and_store": kv_cases.rope_and_store,
    "attention": kv_cases.attention,
    "store_latent": latent_cases.store_latent,
    "latent_attention": latent_cases.latent_attention,
    "sigmoid_gate": delta_cases.sigmoid_gate,
    "delta_net": delta_cases.delta_net,
    "commit_states": delta_cases.commit_states,
    "route": expert_cases.route,
    "experts": expert_cases.experts,
    "copy_slots": kv_cases.copy_slots,
    "adjust": sampling_cases.adjust,
    "gather_logprobs": sampling_cases.gather_logprobs,
    "sample": sampling_cases.sample,
    "topk": sampling_cases.topk,
    "top": tree_cases.top,
    "build_trees": tree_cases.build_trees,
    "accept": tree_cases.accept,
    "indexing": index_cases.indexing,
}


@dataclass(frozen=True)
class Result:
    kernel: str
    cases: int
    error: float  # of the worst case, as a share of its tolerance; infinite for a wrong integer or an exception
    detail: str  # the worst case, or the exception
    seconds: float

    @property
    def passed(self) -> bool:
        return self.error <= 1

    def __str__(self) -> str:
        if math.isinf(self.error):
            return f"{self.kernel} ({self.detail})"
        return f"{self.kernel} ({self.detail}: {self.error:.2g} times the tolerance)"


@torch.inference_mode()
def check_kernels(sizes: Sizes, kernels: Kernels, thorough: bool | None = None) -> list[Result]:
    """One result for each kernel in use. It has no collectives, and raises only if the device is full or dead.

    `thorough`, the default on a GPU, adds full-size matrices, longer contexts, full batches and every size of tile.
    """
    if thorough is None:
        thorough = kernels.device.type == "cuda"
    results = [_check(kernel, Trial(sizes, kernels, thorough)) for kernel in CASES]
    return [result for result in results if result.cases]


def _check(kernel: str, trial: Trial) -> Result:
    began = time.monotonic()
    comparisons = []
    try:
        for comparison in CASES[kernel](trial):
            comparisons.append(comparison)
    except torch.OutOfMemoryError as error:  # which is no fault of the kernel's
        raise PdspecError(
            f"{trial.kernels.device} ran out of memory in the check of {kernel}, before any weights were loaded. "
            f"Is another process using it? {summary(error)}"
        ) from error
    except Exception as error:
        require_alive(trial.kernels.device, f"the {trial.kernels.name} kernel {kernel}")
        comparisons.append(Comparison(summary(error), math.inf))
    worst = max(comparisons, key=lambda comparison: comparison.error, default=Comparison("", 0.0))
    return Result(kernel, len(comparisons), worst.error, worst.case, time.monotonic() - began)


def require_alive(device: torch.device, culprit: str) -> None:
    """After an illegal address every CUDA call fails, so the process can fall back on nothing."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise PdspecError(f"{culprit} left {device} unusable: {summary(error)}") from error


def summary(error: Exception) -> str:
    """On one line. A compiler's error quotes source first, and gives its cause last."""
    text = " ".join(str(error).split())
    if len(text) > 400:
        text = f"{text[:200]} ... {text[-200:]}"
    return f"{type(error).__name__}: {text}"
