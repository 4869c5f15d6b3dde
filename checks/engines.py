"""Starts real engines from the flags of `pdspec serve`."""

import contextlib
import dataclasses
import gc
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch

from checks.model import Model
from checks.responses import Answer, generate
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
from pdspec.loader.tokenizer import load_text_assets
from pdspec.runner import graphs
from pdspec.runner.load import Loaded, load_runner
from tests.support import tape

PLAIN = "--speculative-algorithm NONE"
NGRAM = "--speculative-algorithm NGRAM --no-speculative-adaptive"
EAGER = "--disable-cuda-graph"
NO_OVERLAP = "--disable-overlap-schedule"


def draft_flags(head: Path, algorithm: str = "EAGLE3") -> str:
    return f"--speculative-algorithm {algorithm} --speculative-draft-model-path {shlex.quote(str(head))}"


def eagle3(head: Path, algorithm: str = "EAGLE3") -> str:
    """A fixed tree, so that acceptance does not follow the clock."""
    tree = "--speculative-num-steps 3 --speculative-eagle-topk 4 --speculative-num-draft-tokens 16"
    return f"{draft_flags(head, algorithm)} {tree} --no-speculative-adaptive"


def serve_config(run: Run, target: Path, flags: str, role: str = COLOCATED) -> EngineConfig:
    """A rehearsal keeps a GPU's defaults, such as overlap, and changes only the device."""
    args = serve_parser().parse_args(["--model", str(target), "--device", "cuda", *shlex.split(flags)])
    config = dataclasses.replace(engine_config(args, role), cache_dir=str(run.scratch / "costs"))
    if not run.rehearsal:
        return config
    return dataclasses.replace(config, threads=1, device=dataclasses.replace(config.device, kind="cpu"))


def small_config(run: Run, model: Model, flags: str, role: str = COLOCATED) -> EngineConfig:
    """With few graphs and a small pool, so that it starts quickly. Of two equal flags, the later one counts."""
    context = model.sizes.prompt + 2 * model.sizes.answer
    sizes = f"--context-length {context} --max-total-tokens {32 * context} --max-running-requests 64"
    chunk = f"--chunked-prefill-size {model.sizes.prompt * 2 // 3}"  # so that some prompts take two steps
    return serve_config(run, model.target, f"{sizes} {chunk} --cuda-graph-bs 1 4 16 32 {flags}", role)


class RoundingKernels(ReferenceKernels):
    """For a rehearsal of graphs: PyTorch operations alone, with activations in the weights' type, as on a GPU."""

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype


def graph_kernels(run: Run, config: EngineConfig) -> Kernels:
    """Kernels that a graph can hold. In a rehearsal they are slow, so only the sections about graphs ask for them."""
    return RoundingKernels() if run.rehearsal else open_kernels(config)


def load(run: Run, config: EngineConfig, kernels: Kernels | None = None, check: bool = False) -> Loaded:
    """For one device. In a rehearsal there are graphs only if `kernels` is given.

    The launch check is off unless asked for: it takes time, and would replace the very kernel that is at fault.
    """
    gc.collect()  # the last engine's memory
    torch.cuda.empty_cache()
    if run.rehearsal and kernels:
        with mock.patch.object(graphs, "_PROMPT_ROWS", (64,)):  # each is slow to record
            return load_runner(config, kernels, record=tape.record, check=check)
    return load_runner(config, kernels or open_kernels(config), check=check)


@contextlib.contextmanager
def start(run: Run, config: EngineConfig, loaded: Loaded | None = None) -> Iterator[Engine]:
    if config.device.tp_size == 1:
        loaded = loaded or load(run, config)
    text = load_text_assets(config.model, config.model, None)
    with contextlib.closing(build_engine(config, text, loaded)) as engine:
        if fallbacks := engine.stats.kernel_fallbacks:
            run.expect(False, f"the launch check fell back from {', '.join(fallbacks)}")
        yield engine
        while engine.turn():
            pass
        if held := engine.stats.held_pages:
            run.expect(False, f"an idle engine still holds {held} pages")


def serve(run: Run, model: Model, flags: str, requests: Sequence[Request]) -> list[Answer]:
    """The answers of a new engine, whose memory is then free."""
    with start(run, small_config(run, model, flags)) as engine:
        return generate(engine, requests)
