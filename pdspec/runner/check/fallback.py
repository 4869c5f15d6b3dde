"""Finds kernels that pass the check: the given set, another instruction set, or the reference for some operations."""

import copy
import logging
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from pdspec.core import progress
from pdspec.core.errors import PdspecError
from pdspec.kernels.eager_attention import eager_attention, eager_latent_attention
from pdspec.kernels.interface import Kernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.check.kernels import CASES, check_kernels
from pdspec.runner.sizes import Sizes

log = logging.getLogger(__name__)

# A matrix, a router's included, can be read only by the set that packed it.
_PACKED = {"pack", "embed", "linear", "route", "activation_format"}
_RECURRENT = {"delta_net", "commit_states"}
# A forward pass's operations.
_RECORDED = _PACKED | {"rms_norm", "join", "add", "scale", "rope_and_store", "attention"}
_RECORDED |= {"store_latent", "latent_attention", "experts", "sigmoid_gate", "delta_net"}


class Proven(NamedTuple):
    kernels: Kernels
    fallbacks: tuple[str, ...] = ()

    @property
    def capturable(self) -> bool:
        # The reference's delta net could be captured, but takes dozens of launches for each token.
        if self.kernels.latent_attention is eager_latent_attention or _RECURRENT.intersection(self.fallbacks):
            return False
        return self.kernels.attention is not eager_attention


@progress.stage("Checking the kernels")
def prove_kernels(sizes: Sizes, kernels: Kernels) -> Proven:
    """Before the weights are packed. Every rank calls it, and all take the same way."""
    began = time.monotonic()
    failures = _failures(sizes, kernels)
    if not failures:
        log.info("The %s kernels passed the launch check in %.2f s", kernels.name, time.monotonic() - began)
        return Proven(kernels)

    problem = f"{kernels.name} kernels failed the launch check: {'; '.join(failures.values())}"
    for other in _other_instruction_sets(sizes, kernels):
        if not _failures(sizes, other):
            log.warning(
                "%s. Using the %s kernels, whose bits differ from those of workers that passed: "
                "a request that moves between them may change at a near-tie",
                *(problem, other.name),
            )
            return Proven(other, tuple(failures))

    patched = _with_reference(kernels, list(failures))
    if remaining := _failures(sizes, patched):
        raise PdspecError(f"{problem}. So did PyTorch's operations in their place: {'; '.join(remaining.values())}")
    log.warning(
        "%s. Using PyTorch's operations for %s, which are slower and round differently: "
        "responses may change at near-ties",
        *(problem, ", ".join(failures)),
    )
    return Proven(patched, tuple(failures))


def on_any_rank(kernels: Kernels, flags: Sequence[bool]) -> list[bool]:
    """Each flag, if any rank has it set. Every rank gives as many."""
    counts = kernels.group.all_reduce(torch.tensor(flags, dtype=torch.float32, device=kernels.device))
    return [count > 0 for count in counts.tolist()]


def _failures(sizes: Sizes, kernels: Kernels) -> dict[str, str]:
    """A description for each kernel that fails on any rank."""
    own = {result.kernel: str(result) for result in check_kernels(sizes, kernels) if not result.passed}
    if kernels.device.type == "cuda":
        torch.cuda.empty_cache()  # or weights would settle in the cases' large blocks, and pin them
    failed = on_any_rank(kernels, [kernel in own for kernel in CASES])
    return {
        kernel: own.get(kernel, f"{kernel} (on another rank)")
        for kernel, anywhere in zip(CASES, failed, strict=True)
        if anywhere
    }


def _other_instruction_sets(sizes: Sizes, kernels: Kernels) -> Iterator[Kernels]:
    """The slower C++ sets that this processor runs. A worker's hosts must be alike, so that all find the same."""
    if isinstance(kernels, ReferenceKernels):  # as Triton's are; a GPU host need not have the C++ build
        return
    from pdspec import _kernels
    from pdspec.kernels.native import NativeKernels

    names = _kernels.Cpu.instruction_sets()
    threads = max(1, sizes.config.threads * sizes.config.device.nnodes // sizes.rank.size)
    for name in names[names.index(kernels.name.removeprefix("C++ ")) + 1 :]:
        yield NativeKernels(threads, name, kernels.group)


def _with_reference(kernels: Kernels, failed: list[str]) -> Kernels:
    replaced = set(failed)
    if replaced & _PACKED:
        replaced |= _PACKED
    if "latent_attention" in replaced:
        replaced.add("pack_latent")
    if replaced & _RECURRENT:  # a path must round as its tokens would have in a prompt
        replaced |= _RECURRENT
    if "experts" in replaced:
        replaced.add("pack_experts")
    if replaced & _RECORDED:
        replaced.add("record")  # a native recording cannot hold PyTorch's operations

    reference = ReferenceKernels(kernels.device, kernels.group)
    # The reference's own attention copies all of a request's pages for each token, which no real batch has room for.
    vars(reference).update(activation_dtype=kernels.activation_dtype, attention=eager_attention)
    vars(reference).update(latent_attention=eager_latent_attention)
    patched = copy.copy(kernels)
    vars(patched).update({name: getattr(reference, name) for name in replaced})
    patched.name = f"{kernels.name} (less {', '.join(failed)})"  # so that measured step costs are kept apart
    return patched
