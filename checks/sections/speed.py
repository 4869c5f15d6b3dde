"""Decode steps at all of Llama-3.1-8B's layers, in the engine's own loop.

A rehearsal's figures mean nothing.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor

from checks import engines, timing
from checks.engines import PLAIN, eagle3
from checks.model import Model, device_of, full_size
from checks.responses import random_request
from checks.run import Run
from pdspec.core.model_config import ModelConfig
from pdspec.core.request import Request, Sampling
from pdspec.device.batch import ForwardBatch
from pdspec.engine.engine import Engine
from pdspec.kernels.interface import Forward
from pdspec.runner.graphs import CudaRecorder
from pdspec.runner.load import Loaded
from tests.support import tape

TARGET_SHARE = 0.75  # of measured bandwidth, at batch 1
_OUTPUT_TOKENS = 256  # more than any timing takes
_SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": {"temperature": 0.6, "top_p": 0.9},  # Llama 3's defaults
}
_MODES = ("merged graph", "separate graphs", "eager")


def check_decode(run: Run) -> None:
    model = full_size(run)
    bandwidth = timing.bandwidth(device_of(run))
    run.figure("measured bandwidth", bandwidth / 1e9, "GB/s")

    long = model.sizes.long_prompt
    short = long // 32
    uneven = [short * 2**power // 8 for power in range(7)]
    batch_sizes = (1, 4) if run.rehearsal else (1, 8, 32, 128)
    cases = [[short] * size for size in batch_sizes]
    cases += [[long], [long, *[short] * 31], uneven * 4]
    flags = f"{PLAIN} --load-format dummy --context-length {long + _OUTPUT_TOKENS}"
    flags += " --cuda-graph-bs 1 8 32 128"
    if run.rehearsal:
        flags += f" --max-total-tokens {16 * long}"

    steps = 3 if run.rehearsal else 40
    with engines.start(run, engines.serve_config(run, model.target, flags)) as engine:
        for contexts in cases:
            name = _describe(contexts)
            if not _fits(run, engine, contexts):
                continue
            times = {}
            for kind, options in _SAMPLINGS.items():
                with timing.decoding(engine, _requests(model, contexts, **options)) as batch:
                    times[kind] = batch.step_seconds(steps)
                run.figure(f"{name}, {kind}", 1e3 * times[kind], "ms a step")
            share = _bytes_read(model.config, sum(contexts)) / times["greedy"] / bandwidth
            run.figure(f"{name}, greedy, share of bandwidth", 100 * share, "%")
            if contexts == [short] and run.rehearsal:
                run.expect(share > 0, "batch 1 was timed; a rehearsal has no target")
            elif contexts == [short]:
                claim = f"batch 1 has {share:.1%} of bandwidth, for {TARGET_SHARE:.0%}"
                run.expect(share >= TARGET_SHARE, claim)


def check_graphs(run: Run) -> None:
    model = full_size(run)
    plain = _time_modes(run, model, "plain", PLAIN)
    drafted = _time_modes(run, model, "EAGLE-3", eagle3(model.head))
    run.figure("a merged EAGLE-3 step at batch 1", drafted / plain, "plain steps")


def _time_modes(run: Run, model: Model, name: str, drafter: str) -> float:
    """Returns the merged graph's time at batch 1."""
    sizes = (1,) if run.rehearsal else (1, 8, 32, 128)
    context = model.sizes.long_prompt // 64
    flags = f"{drafter} --load-format dummy --cuda-graph-bs {' '.join(map(str, sizes))}"
    flags += f" --context-length {context + _OUTPUT_TOKENS}"
    if run.rehearsal:
        flags += " --max-total-tokens 1024 --max-running-requests 2"
    config = engines.serve_config(run, model.target, flags)
    kernels = engines.graph_kernels(run, config)
    passes = _PassGraphs(run)
    steps = 2 if run.rehearsal else 20
    merged = []
    with mock.patch.object(kernels, "record", passes.wrap):
        loaded = engines.load(run, config, kernels)
    with engines.start(run, config, loaded) as engine:
        for size in sizes:
            if not _fits(run, engine, [context] * size):
                continue
            replays = {}
            with timing.decoding(engine, _requests(model, [context] * size)) as batch:
                for mode in _MODES:
                    merged_before = loaded.runner.graphs.replays
                    passes_before = passes.replays
                    with _launching(mode, loaded, passes):
                        seconds = batch.step_seconds(steps)
                    replayed_merged = loaded.runner.graphs.replays > merged_before
                    replayed_passes = passes.replays > passes_before
                    replays[mode] = (replayed_merged, replayed_passes)
                    run.figure(f"{name}, batch {size}, {mode}", 1e3 * seconds, "ms a step")
                    if mode == _MODES[0]:
                        merged.append(seconds)
            as_named = list(replays.values()) == [(True, False), (False, True), (False, False)]
            claim = f"{name}, batch {size}: each mode must replay its own graphs, and no others"
            run.expect(as_named, claim)
    return merged[0]


class _PassGraphs:
    """As most servers run: each forward pass is a graph, and Python launches the rest."""

    def __init__(self, run: Run) -> None:
        self.enabled = False
        self.replays = 0
        self._rehearsal = run.rehearsal

    def wrap(self, forward: Forward) -> Forward:
        """In place of Kernels.record."""
        graphs: dict[tuple[int, int], tuple[list[Tensor], Callable[[], Any]]] = {}

        def call(batch: ForwardBatch, *tensors: Tensor) -> Any:
            if not self.enabled:
                return forward(batch, *tensors)
            given = [*batch.tensors, *tensors]
            key = (len(batch.tokens), batch.runs)
            if key not in graphs:
                inputs = [tensor.clone() for tensor in given]
                num_fields = len(batch.tensors)
                named = zip(ForwardBatch._fields, inputs[:num_fields], strict=False)
                fields: dict[str, Any] = dict(named)
                fixed = batch._replace(**fields)
                # Each has its own memory pool, since one's results must outlive another's replay.
                record: Any = tape.record if self._rehearsal else CudaRecorder()
                graphs[key] = (inputs, record(lambda: forward(fixed, *inputs[num_fields:])))
            inputs, replay = graphs[key]
            torch._foreach_copy_(inputs, given)
            self.replays += 1
            return replay()

        return cast(Forward, call)


@contextlib.contextmanager
def _launching(mode: str, loaded: Loaded, passes: _PassGraphs) -> Iterator[None]:
    if mode == "merged graph":
        yield
        return
    with (
        mock.patch.object(loaded.runner.graphs, "covering", lambda *shape: None),
        mock.patch.object(passes, "enabled", mode == "separate graphs"),
    ):
        yield


def _requests(model: Model, contexts: list[int], **options: Any) -> list[Request]:
    """No two share a page."""
    vocab_size = model.config.vocab_size
    return [
        random_request(vocab_size, length, seed, Sampling(_OUTPUT_TOKENS, seed=seed, **options))
        for seed, length in enumerate(contexts)
    ]


def _fits(run: Run, engine: Engine, contexts: list[int]) -> bool:
    needed = sum(contexts) + len(contexts) * 2 * _OUTPUT_TOKENS
    pool_tokens = engine.info.pool_tokens
    if needed > pool_tokens:
        run.skip_part(f"{_describe(contexts)}: the pool holds {pool_tokens} tokens of {needed}")
    return needed <= pool_tokens


def _describe(contexts: list[int]) -> str:
    if min(contexts) == max(contexts):
        return f"batch {len(contexts)}, contexts of {contexts[0]}"
    return f"batch {len(contexts)}, contexts of {min(contexts)} to {max(contexts)}"


def _bytes_read(config: ModelConfig, context_tokens: int) -> int:
    """By one step: every weight but the embedding, and the KV, in 16 bits."""
    q_size = config.heads * config.head_dim
    kv_size = config.kv_heads * config.head_dim
    attention = config.hidden_size * (2 * q_size + 2 * kv_size)
    mlp = config.hidden_size * 3 * config.intermediate_size
    lm_head = config.hidden_size * config.vocab_size
    weights = config.layers * (attention + mlp) + lm_head
    kv = context_tokens * config.layers * 2 * kv_size
    return 2 * (weights + kv)
