"""Loads the networks, sizes the pool, runs the launch check, and puts a runner together."""

import contextlib
import logging
import platform
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pdspec import __version__
from pdspec.cache.pool import allocate, count_pages
from pdspec.core.config import EngineConfig
from pdspec.core.layout import PageLayout
from pdspec.core.step import Phase
from pdspec.device.copies import upload
from pdspec.device.memory import release_freed_memory
from pdspec.device.request_states import Seats
from pdspec.kernels.interface import Kernels
from pdspec.layers.causal_lm import Decoder
from pdspec.loader.checkpoint import open_weights
from pdspec.runner.assembly import Networks
from pdspec.runner.check.fallback import Proven, prove_kernels
from pdspec.runner.check.largest import explained, run_largest_steps, working_bytes
from pdspec.runner.check.steps import prove_graphs, prove_replay
from pdspec.runner.graphs import CudaRecorder, Recorder, buckets
from pdspec.runner.runner import Runner
from pdspec.runner.sizes import Sizes, dtype_name
from pdspec.runner.step import Batch, Shape, Step
from pdspec.spec.registry import Draft

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    step: Step
    seats: Seats
    pool: Tensor  # uint8 [pages + 1, page_bytes]
    layout: PageLayout
    target: Decoder
    draft: Draft | None
    dtype: str
    context_length: int
    machine: str  # what the speed of a step depends on, beside the networks
    sizes: Sizes
    kernels: Kernels  # after a fall-back, not those that were given
    fallbacks: tuple[str, ...] = ()  # the names of what failed the launch check, and runs another way


def load_runner(
    config: EngineConfig,
    kernels: Kernels,
    taps: tuple[int, ...] = (),
    record: Recorder | None = None,
    check: bool = True,
    largest: bool = True,
) -> Loaded:
    """`taps` asks the target for features that no drafter needs. `record` captures graphs in CUDA's place.

    `check` runs the launch check. `largest` is its last part, the largest steps, which is for a GPU only.
    """
    device = kernels.device
    check = check and device.type != "meta"  # which has no values to compare
    largest = largest and check and device.type == "cuda"
    sizes = Sizes.read(config, kernels)  # a draft that does not fit is refused before the target's weights are read

    proven = prove_kernels(sizes, kernels) if check else Proven(kernels)
    networks = _load_networks(sizes, proven.kernels, taps)
    pool = _allocate_pool(networks, proven.kernels, largest)
    if check:
        proven = prove_replay(networks, pool, proven)
    kernels = proven.kernels
    fallbacks = proven.fallbacks + kernels.group.fallbacks

    with explained(sizes, device, "beside the KV pool", f"{_pool_flag(config)}, "):
        assembly = networks.assemble(pool, kernels)
        if device.type == "cuda" or record:
            warm_up(assembly.step, assembly.seats, config)
            if shapes := buckets(config, sizes.lead):
                record = record or CudaRecorder()
                if not check:
                    assembly.runner.graphs.capture(shapes, record)
                elif not prove_graphs(assembly.runner, networks, pool, proven, shapes, record):
                    assembly = networks.assemble(pool, kernels)
                    fallbacks += ("graphs",)
        if largest:
            run_largest_steps(assembly.runner, sizes)
    assembly.runner.graphs.replays = 0  # the check's own do not count
    if device.type == "cuda":
        torch.cuda.synchronize()  # before a transport's threads and streams touch the pool

    return Loaded(
        runner=assembly.runner,
        step=assembly.step,
        seats=assembly.seats,
        pool=pool,
        layout=sizes.layout,
        target=networks.target,
        draft=networks.draft,
        dtype=dtype_name(sizes.dtype),
        context_length=sizes.context_length,
        machine=f"{describe(device)}, {kernels.name} kernels, pdspec {__version__}, torch {torch.__version__}",
        sizes=sizes,
        kernels=kernels,
        fallbacks=fallbacks,
    )


def _load_networks(sizes: Sizes, kernels: Kernels, taps: tuple[int, ...]) -> Networks:
    target = Decoder(sizes.target, open_weights(sizes.config.model, sizes.dtype), kernels, sizes.slots)
    draft = sizes.draft.load(target, kernels, sizes.slots) if sizes.draft else None
    release_freed_memory()
    if draft and draft.head:
        taps = draft.head.taps
    return Networks(sizes, target, draft, taps)


def _allocate_pool(networks: Networks, kernels: Kernels, largest: bool) -> Tensor:
    sizes = networks.sizes
    device = kernels.device
    working = 0
    if largest:
        with explained(sizes, device, "before any was given to KV"):
            working = working_bytes(networks, kernels)
        log.info("The largest steps need about %.2f GB beside the weights and the KV pool", working / 1e9)
    pages = count_pages(sizes.config.memory, sizes.page_bytes, sizes.page_size, device, working)
    pages = kernels.group.least(pages, device)
    pool = allocate(pages, sizes.page_bytes, device)
    log.info(
        "Loaded %s in %s on %s kernels; the KV pool holds %d tokens (%.2f GB)",
        *(sizes.config.model.path, dtype_name(sizes.dtype), kernels.name, pages * sizes.page_size, pool.numel() / 1e9),
    )
    return pool


def _pool_flag(config: EngineConfig) -> str:
    return "--max-total-tokens" if config.memory.max_tokens else "--mem-fraction-static"


@torch.inference_mode()
def warm_up(step: Step, seats: Seats, config: EngineConfig) -> None:
    """Steps of padding that use every kernel, so that no request waits for the compiler."""
    width, draft = config.speculation.max_nodes, config.speculation.draft
    batch = Batch(*upload([[seats.sink], [1], [0], [0], [0], [0]], seats.device))
    depth = draft.tree.steps if draft else 0
    for options in (False, True):  # with options, the sampler reads float32 logits
        step(batch, Shape(Phase.PROMPT, 1, 2 * width, width, width, 2 * width, bool(depth), depth, options))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.machine()
