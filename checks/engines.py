"""Starts real engines from the flags of `pdspec serve`."""

import contextlib
import dataclasses
import gc
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch

from checks.model import Model, read_text_assets
from checks.responses import Response, generate
from checks.run import Run
from pdspec.core.config import EngineConfig
from pdspec.core.request import Request
from pdspec.core.worker import COLOCATED
from pdspec.engine.build import build_engine
from pdspec.engine.device import open_kernels
from pdspec.engine.engine import Engine
from pdspec.kernels.interface import Kernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.launch.flags import serve_parser
from pdspec.launch.settings import engine_config
from pdspec.runner import graphs
from pdspec.runner.load import Loaded, load_runner
from tests.support import tape

PLAIN = "--speculative-algorithm NONE"
NGRAM = "--speculative-algorithm NGRAM --no-speculative-adaptive"
EAGER = "--disable-cuda-graph"
NO_OVERLAP = "--disable-overlap-schedule"
_TREE = "--speculative-num-steps 3 --speculative-eagle-topk 4 --speculative-num-draft-tokens 16"


def draft_flags(head: Path, algorithm: str = "EAGLE3") -> str:
    path = shlex.quote(str(head))
    return f"--speculative-algorithm {algorithm} --speculative-draft-model-path {path}"


def eagle3(head: Path, algorithm: str = "EAGLE3") -> str:
    """A fixed tree, so that acceptance does not follow the clock."""
    return f"{draft_flags(head, algorithm)} {_TREE} --no-speculative-adaptive"


def serve_config(run: Run, target: Path, flags: str, role: str = COLOCATED) -> EngineConfig:
    """A rehearsal keeps a GPU's defaults, such as overlap, and changes only the device."""
    words = ["--model", str(target), "--device", "cuda", *shlex.split(flags)]
    args = serve_parser().parse_args(words)
    config = dataclasses.replace(engine_config(args, role), cache_dir=str(run.scratch / "costs"))
    if not run.rehearsal:
        return config
    cpu = dataclasses.replace(config.device, kind="cpu")
    return dataclasses.replace(config, threads=1, device=cpu)


def small_config(run: Run, model: Model, flags: str, role: str = COLOCATED) -> EngineConfig:
    """With few graphs and a small pool, so that it starts quickly. `flags` override those."""
    context = model.sizes.prompt + 2 * model.sizes.output
    chunk_size = model.sizes.prompt * 2 // 3  # so that some prompts take two steps
    small = (
        f"--context-length {context} --max-total-tokens {32 * context} --max-running-requests 64 "
        f"--chunked-prefill-size {chunk_size} --cuda-graph-bs 1 4 16 32"
    )
    return serve_config(run, model.target, f"{small} {flags}", role)


class RoundingKernels(ReferenceKernels):
    """For rehearsing graphs: PyTorch operations, with activations in the weights' type."""

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype


def graph_kernels(run: Run, config: EngineConfig) -> Kernels:
    """Kernels that a graph can hold. A rehearsal's are slow, so use them only to check graphs."""
    return RoundingKernels() if run.rehearsal else open_kernels(config)


def load(
    run: Run,
    config: EngineConfig,
    kernels: Kernels | None = None,
    check: bool = False,
) -> Loaded:
    """For one device. In a rehearsal there are graphs only if `kernels` is given.

    The launch check is off unless asked for: it takes time, and would replace the very kernel
    that is at fault.
    """
    gc.collect()  # the last engine's memory
    torch.cuda.empty_cache()
    if run.rehearsal and kernels:
        with mock.patch.object(graphs, "_PROMPT_TOKENS", (64,)):  # each is slow to record
            return load_runner(config, kernels, record=tape.record, check=check)
    return load_runner(config, kernels or open_kernels(config), check=check)


@contextlib.contextmanager
def start(run: Run, config: EngineConfig, loaded: Loaded | None = None) -> Iterator[Engine]:
    if config.device.tp_size == 1:
        loaded = loaded or load(run, config)
    text = read_text_assets(Path(config.model.path))
    with contextlib.closing(build_engine(config, text, loaded)) as engine:
        if fallbacks := engine.stats.kernel_fallbacks:
            run.expect(False, f"the launch check fell back from {', '.join(fallbacks)}")
        yield engine
        while engine.turn():
            pass
        if held := engine.stats.held_pages:
            run.expect(False, f"an idle engine still holds {held} pages")


def serve(run: Run, model: Model, flags: str, requests: Sequence[Request]) -> list[Response]:
    """The responses of a new engine, whose memory is then free."""
    with start(run, small_config(run, model, flags)) as engine:
        return generate(engine, requests)
