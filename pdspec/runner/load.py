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
from pdspec.core.errors import ConfigError
from pdspec.core.identity import identify
from pdspec.core.layout import PageLayout
from pdspec.core.step import Phase
from pdspec.device.copies import upload
from pdspec.device.memory import free_bytes, release_freed_memory
from pdspec.device.request_states import RequestStates
from pdspec.kernels.interface import Kernels
from pdspec.kernels.quantized import Form
from pdspec.layers.base import Network
from pdspec.layers.causal_lm import CausalLM
from pdspec.loader.checkpoint import Weights, open_weights
from pdspec.loader.modules import load_network
from pdspec.runner.assembly import Networks
from pdspec.runner.check.fallback import Proven, prove_kernels
from pdspec.runner.check.largest import explained, run_largest_steps, working_bytes
from pdspec.runner.check.steps import prove_graphs, prove_replay
from pdspec.runner.graphs import CudaRecorder, Recorder, buckets
from pdspec.runner.runner import Runner
from pdspec.runner.sizes import Sizes, dtype_name
from pdspec.runner.step import ScheduledBatch, Shape, Step
from pdspec.runner.tower import encoding_bytes, load_tower, open_tower
from pdspec.spec.drafter import Draft

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    step: Step
    states: RequestStates
    pool: Tensor  # uint8 [pages + 1, page_bytes]
    layout: PageLayout
    target: CausalLM
    draft: Draft | None
    digest: str  # of the target's weights, and of any tower
    draft_digest: str
    dtype: str
    context_length: int
    machine: str  # what the speed of a step depends on, beside the networks
    sizes: Sizes
    kernels: Kernels  # after a fall-back, not those that were given
    fallbacks: tuple[str, ...] = ()  # the names of what failed the launch check, and runs another way

    @property
    def draft_identity(self) -> str:
        if not self.draft:
            return ""
        quantization = filter(None, [self.sizes.draft_quantization])  # so that a plain draft keeps its identity
        return identify(*self.draft.identity, self.draft_digest, *quantization)


def load_runner(
    config: EngineConfig,
    kernels: Kernels,
    aux_layers: tuple[int, ...] = (),
    record: Recorder | None = None,
    check: bool = True,
    largest: bool = True,
) -> Loaded:
    """`aux_layers` asks the target for auxiliary hidden states that no drafter needs. The caller
    keeps those by slot, so windows then free no pages.

    `record` captures graphs in CUDA's place.
    `check` runs the launch check. `largest` is its last part, the largest steps, which is for a GPU only.
    """
    device = kernels.device
    check = check and device.type != "meta"  # which has no values to compare
    largest = largest and check and device.type == "cuda"
    # A draft that does not fit is refused here, before the target's weights are read.
    sizes = Sizes.read(config, kernels, keep_pages=bool(aux_layers))
    config = sizes.config
    _require_room(sizes, device)
    weights = open_weights(config.model, sizes.dtype)
    sizes = sizes.checked(weights)
    tower = None if sizes.rank.number else sizes.tower
    tower_weights = open_tower(tower, config, sizes.dtype) if tower else None

    proven = prove_kernels(sizes, kernels) if check else Proven(kernels)
    digest, draft_digest = _load_weights(sizes, weights, proven.kernels)
    if tower and tower_weights:
        digest = identify(digest, load_tower(tower, tower_weights, proven.kernels, config.threads), tower.identity)
        log.info("Loaded the vision tower, so requests may have images")
    networks = Networks(sizes, sizes.needs.aux_layers or aux_layers)
    pool = _allocate_pool(networks, proven.kernels, largest)
    if check:
        proven = prove_replay(networks, pool, proven)
    kernels = proven.kernels
    fallbacks = proven.fallbacks + kernels.group.fallbacks

    with explained(sizes, device, "beside the KV pool", f"{_pool_flag(config)}, "):
        assembly = networks.assemble(pool, kernels)
        if device.type == "cuda" or record:
            warm_up(assembly.step, assembly.states, config)
            shapes = buckets(config, sizes.draft_slots_ahead)
            if not config.device.prompt_graphs:
                shapes = [shape for shape in shapes if shape.phase is not Phase.PROMPT]
            if shapes:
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
        states=assembly.states,
        pool=pool,
        layout=sizes.layout,
        target=sizes.model,
        draft=sizes.draft,
        digest=digest,
        draft_digest=draft_digest,
        dtype=sizes.precision,
        context_length=sizes.context_length,
        machine=f"{describe(device)}, {kernels.name} kernels, pdspec {__version__}, torch {torch.__version__}",
        sizes=sizes,
        kernels=kernels,
        fallbacks=fallbacks,
    )


def _require_room(sizes: Sizes, device: torch.device) -> None:
    """Every rank calls this before any of them reads a weight."""
    if device.type == "meta":
        return
    needed = sizes.weight_bytes
    remedy = "raise --tp-size, or stop what else is using the GPU"
    if device.type == "cpu":
        needed *= sizes.rank.size // sizes.config.device.nnodes  # the ranks share the host's memory
        remedy = "give --dtype bfloat16" if sizes.dtype == torch.float32 else "use a smaller model or a larger host"
    if not sizes.quantization:
        remedy += "; --quantization int8 or int4 makes them smaller"
    free = free_bytes(device)
    if needed > free:
        raise ConfigError(
            f"the model does not fit: its weights need {needed / 1e9:.1f} GB in {sizes.precision}, "
            f"and {device} has {free / 1e9:.1f} GB free; {remedy}"
        )


def _load_weights(sizes: Sizes, target_weights: Weights, kernels: Kernels) -> tuple[str, str]:
    """Returns the digests of the target's weights and the draft's."""

    def load(network: Network, weights: Weights) -> str:
        return load_network(network, weights, kernels, sizes.placements[network], sizes.slots)

    digest = load(sizes.model, target_weights)
    _log_forms("target", sizes.model, sizes, kernels)
    draft_digest = ""
    if sizes.draft and sizes.draft_weights:
        draft_digest = load(sizes.draft.network, sizes.draft_weights)
        _log_forms("draft", sizes.draft.network, sizes, kernels)
        log.info("The draft is %s; of the target's hidden states it reads %s", sizes.draft.dialect, sizes.draft.reads)
    release_freed_memory()
    return digest, draft_digest


def _log_forms(name: str, network: Network, sizes: Sizes, kernels: Kernels) -> None:
    for form in sizes.forms(network):
        log.info("The %s has weights of %s; %s", name, form, _describe_activations(form, sizes.dtype, kernels))


def _describe_activations(form: Form, dtype: torch.dtype, kernels: Kernels) -> str:
    used = kernels.activation_format(form, dtype) or dtype_name(kernels.activation_dtype(dtype))
    asked = form.activations or dtype_name(dtype)
    if used == asked:
        return f"their activations are {used}"
    bits = {"fp4": 4, "int4": 4, "fp8": 8, "int8": 8, "float32": 32}
    difference = bits.get(used, 16) - bits.get(asked, 16)
    if difference == 0:
        return f"their activations are {used}, in place of the format's {asked}"
    if difference > 0:
        return f"their activations are {used}, which is wider than the format's {asked}"
    return f"their activations are {used}, which is narrower than the format's {asked} (--dtype float32 rounds none)"


def _allocate_pool(networks: Networks, kernels: Kernels, largest: bool) -> Tensor:
    sizes = networks.sizes
    device = kernels.device
    working = 0
    if largest:
        with explained(sizes, device, "before any was given to KV"):
            working = working_bytes(networks, kernels)
        if sizes.tower and not sizes.rank.number:
            working += encoding_bytes(sizes.tower, device)
        log.info("The largest steps need about %.2f GB beside the weights and the KV pool", working / 1e9)
    tables = sizes.tables
    pages = count_pages(
        sizes.config.memory, sizes.page_bytes, sizes.page_size, device, working, tables.count, tables.reserve
    )
    pages = kernels.group.least(pages, device)
    pool = allocate(pages, sizes.page_bytes, device)
    num_tokens = tables.slots(pages)
    log.info(
        "Loaded %s in %s on %s kernels; the KV pool holds %d tokens (%.2f GB)",
        *(sizes.config.model.path, sizes.precision, kernels.name, num_tokens, pool.numel() / 1e9),
    )
    if tables.frees_pages:
        log.info("Windows free their pages. The layers of each page table are: %s", tables)
    if tables.state_pages:
        log.info(
            "A running request's recurrent state takes the room of %d tokens, and a snapshot that of %d",
            *(tables.state_pages * sizes.page_size, tables.snapshot_pages * sizes.page_size),
        )
    return pool


def _pool_flag(config: EngineConfig) -> str:
    return "--max-total-tokens" if config.memory.max_tokens else "--mem-fraction-static"


@torch.inference_mode()
def warm_up(step: Step, states: RequestStates, config: EngineConfig) -> None:
    """Steps of padding that use every kernel, so that no request waits for the compiler."""
    width = config.speculation.max_nodes
    draft = config.speculation.draft
    batch = ScheduledBatch(*upload([[states.padding_index], [1], [0], [0], [0], [0]], states.device))
    depth = draft.tree.steps if draft else 0
    shape = Shape(
        Phase.PROMPT,
        requests=1,
        num_tokens=2 * width,
        nodes=width,
        width=width,
        num_extend_tokens=2 * width,
        drafting=1 if draft else 0,
        depth=depth,
    )
    for options in (False, True):  # with options, the sampler reads float32 logits
        step(batch, shape._replace(options=options))
    if draft:  # an idle draft writes its KV in another way
        step(batch, shape._replace(phase=Phase.DECODE, drafting=0, depth=0))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return platform.machine()
