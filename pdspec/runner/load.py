"""Loads the networks, sizes the pool, and puts a runner together."""

import contextlib
import logging
import platform
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from pdspec import __version__
from pdspec.core.config import MASK_BITS, EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.core.layout import PageLayout, Part
from pdspec.core.plan import Phase
from pdspec.drafting.load import Draft, DraftCheckpoint
from pdspec.kernels.copies import upload
from pdspec.kernels.interface import Kernels, KvCache
from pdspec.kernels.memory import release_freed_memory
from pdspec.kernels.seats import Seats
from pdspec.models import hub
from pdspec.models.config import ModelConfig, parse_config, resolve_dtype
from pdspec.models.decoder import Decoder
from pdspec.models.weights import open_weights
from pdspec.runner.graphs import CudaRecorder, Recorder, buckets
from pdspec.runner.pool import allocate, count_pages, views
from pdspec.runner.runner import Runner
from pdspec.runner.step import Batch, Shape, Step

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
    fallbacks: tuple[str, ...] = ()  # the names of what failed the launch check, and runs another way


def load_runner(
    config: EngineConfig, kernels: Kernels, taps: tuple[int, ...] = (), record: Recorder | None = None
) -> Loaded:
    """`taps` asks the target for features that no drafter needs. `record` captures graphs in CUDA's place."""
    speculation, page_size = config.speculation, config.scheduler.page_size
    raw = hub.read_config(config.model)
    target_config, dtype_name = parse_config(raw), resolve_dtype(raw, config.dtype)
    context_length = _context_length(target_config, config.context_length)
    # Past the last position reach: a last step's accepted path, one more step in flight, and that one's drafting.
    slots = context_length + 3 * MASK_BITS + 2 + page_size
    dtype: torch.dtype = getattr(torch, dtype_name)

    # A draft that does not fit is refused before the target's weights are read.
    checkpoint = DraftCheckpoint(speculation.draft, target_config, dtype) if speculation.draft else None
    target = Decoder(target_config, open_weights(config.model, dtype), kernels, slots)
    draft = checkpoint.load(target, kernels, slots) if checkpoint else None

    release_freed_memory()

    layout, rank = _page_layout(target_config, draft, page_size, dtype, kernels), kernels.group.rank
    page_bytes, device = layout.page_bytes(rank), kernels.device
    pages = kernels.group.least(count_pages(config.memory, page_bytes, page_size, device), device)
    pool = allocate(pages, page_bytes, device)
    log.info(
        "Loaded %s in %s on %s kernels; the KV pool holds %d tokens (%.2f GB)",
        *(config.model.path, dtype_name, kernels.name, (len(pool) - 1) * page_size, pool.numel() / 1e9),
    )

    seats = Seats(config.scheduler.max_running, slots, page_size, speculation.max_nodes, kernels.device)
    target_kv, *draft_parts = views(pool, layout, rank)
    drafter = draft.drafter(draft_parts, seats) if draft else None
    taps = draft.head.taps if draft and draft.head else taps
    step = Step(target, KvCache(target_kv, seats.page_table), taps, drafter, seats, kernels)
    runner, lead = Runner(step, seats, drafter, kernels.group), drafter.lead if drafter else 0
    if device.type == "cuda" or record:
        began, shapes = time.monotonic(), buckets(config, lead)
        warm_up(step, seats, config)
        runner.graphs.capture(shapes, record or CudaRecorder())
        log.info("Compiled the kernels and captured %d graphs in %.0f s", len(shapes), time.monotonic() - began)
    if device.type == "cuda":
        torch.cuda.synchronize()  # before a transport's threads and streams touch the pool
    machine = f"{describe(device)}, {kernels.name} kernels, pdspec {__version__}, torch {torch.__version__}"
    return Loaded(runner, step, seats, pool, layout, target, draft, dtype_name, context_length, machine)


@torch.inference_mode()
def warm_up(step: Step, seats: Seats, config: EngineConfig) -> None:
    """One step of padding that uses every kernel, so that no request waits for the compiler."""
    width, draft = config.speculation.max_nodes, config.speculation.draft
    batch = Batch(*upload([[seats.sink], [1], [0], [0], [0], [0]], seats.device))
    depth = draft.tree.steps if draft else 0
    step(batch, Shape(Phase.PROMPT, 1, 2 * width, width, width, 2 * width, bool(depth), depth, options=True))


def _page_layout(
    target: ModelConfig, draft: Draft | None, page_size: int, dtype: torch.dtype, kernels: Kernels
) -> PageLayout:
    def kv(name: str, network: ModelConfig) -> Part:
        return Part(name, _name(dtype), network.kv_heads, (network.layers, 2, page_size, network.head_dim))

    parts = [kv("target", target)]
    if draft:
        parts.append(kv("draft", draft.config))
    if draft and draft.head:
        parts.append(Part("frontier", _name(kernels.activation_dtype(dtype)), 1, (draft.config.width,)))
    return PageLayout(tuple(parts))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.machine()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _context_length(model: ModelConfig, requested: int | None) -> int:
    if requested and requested > model.max_positions:
        raise ConfigError(f"--context-length is {requested}, but the model has {model.max_positions} positions")
    return requested or model.max_positions
