"""A simulated H100 that runs Llama-3.1-8B.

The engine is real up to its kernels, in whose place this only waits.
As a program, it is `pdspec serve` on that device.
"""

import dataclasses
import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.simulated_drafts import EAGLE3, best_tree
from pdspec.core.config import DeviceConfig, EngineConfig
from pdspec.core.step import Phase
from pdspec.core.worker import TextAssets
from pdspec.device.copies import Download
from pdspec.engine import build
from pdspec.engine.engine import Engine
from pdspec.kernels.reference import ReferenceKernels
from pdspec.launch import cli, settings
from pdspec.runner.load import load_runner
from pdspec.runner.step import PROB_UNIT, ScheduledBatch, Shape, Step
from pdspec.sampling.options import LOGPROB_COLUMNS

Ints = NDArray[np.int64]

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK_SIZE = 2048
_VOCAB = 49152
_WORDS = range(1000, 3000)  # the tokens of text that cannot be predicted

# Estimates, in milliseconds.
_REQUESTS = (1, 32, 128, 256)
_STEP = (6.8, 8.7, 14.0, 22.5)  # for so many requests, with 1,024 tokens of context each
_TOKEN = 0.025  # for each draft, prompt or padding token past a step's 128th
_CONTEXT = 0.045  # for each further 1,024 tokens
_SAMPLING = 0.5  # the part of a step that comes after a grammar's masks are needed

_WRONG_TOKEN = 5  # plus a draft token's rank. No text has these


def write_model(folder: Path) -> tuple[Path, Path]:
    """The configs of a target and an EAGLE-3 head. Their weights are unused, so they are tiny."""
    sizes = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "torch_dtype": "bfloat16",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "vocab_size": _VOCAB,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
    }
    own = {
        "target": {"num_hidden_layers": 8},
        "head": {"num_hidden_layers": 1, "draft_vocab_size": 1024},
    }
    for name, layers in own.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(sizes | layers))
    return folder / "target", folder / "head"


def target_milliseconds(num_requests: int, num_tokens: int, context: int) -> float:
    """The target's pass over `num_tokens`, for requests that have `context` tokens between them."""
    further_context = max(context / 1024 - num_requests, 0)
    further_tokens = max(num_tokens - max(num_requests, 128), 0)
    return _batch_milliseconds(num_requests) + _TOKEN * further_tokens + _CONTEXT * further_context


@functools.cache
def _batch_milliseconds(num_requests: int) -> float:
    return float(np.interp(num_requests, _REQUESTS, _STEP))


def unpredictable(seed: int, length: int) -> list[int]:
    return [int(token) for token in np.random.default_rng(seed).choice(_WORDS, length)]


class Device:
    """A request's text is the one of `scripts` that its seed picks, or else noise.

    Under a grammar, a token that is not allowed gives way to any that is.
    """

    def __init__(self) -> None:
        self.scripts = np.zeros((0, 1), np.int64)
        self.draft = EAGLE3
        self.instant = False  # whether steps take no time, to set a measurement up quickly
        self.free_at = 0.0  # when all that was launched will be done
        self.busy_seconds = 0.0  # of all that was launched
        self.steps = 0
        self.not_host_seconds = 0.0  # that the engine's thread spent waiting, or in here
        self._random = np.random.default_rng(0)
        self._skips_waits = False
        self._skipped_seconds = 0.0

    def skip_waits(self) -> None:
        """Gives the process a clock of this thread's processor time plus its waits, which then take no real time.

        Other load on the machine hardly moves that clock. It does not suit grammars, which run on other threads.
        """
        self._skips_waits = True
        vars(time)["perf_counter"] = lambda: time.thread_time() + self._skipped_seconds

    def start(self, config: EngineConfig, text: TextAssets, nodes: object = None) -> Engine:
        """An engine with a GPU's defaults: graphs and overlap."""
        assert not nodes, "the simulated device has one rank"
        most = config.scheduler.max_running
        sizes = tuple(size for size in settings._GRAPH_SIZES if size <= most)
        device = DeviceConfig("cuda", graph_sizes=sizes, overlap=True)
        config = dataclasses.replace(config, device=device)
        self._install()
        self.instant = True
        loaded = load_runner(config, ReferenceKernels(), record=lambda call: call, check=False)
        self.instant = False
        return _BUILD_ENGINE(config, text, loaded)

    def _install(self) -> None:
        device = self

        def both_halves(step: Step, batch: ScheduledBatch, shape: Shape) -> Tensor:
            device._occupy(step, batch, shape)
            return device._finish(step, batch, shape)

        def forward(step: Step, batch: ScheduledBatch, shape: Shape, images: None = None) -> None:
            device._occupy(step, batch, shape, rest=False)

        def finish(step: Step, forwarded: None, batch: ScheduledBatch, shape: Shape) -> Tensor:
            return device._finish(step, batch, shape, alone=True)

        def download(self: Download, tensor: Tensor) -> None:
            vars(self).update(host=tensor.clone(), ready_at=device.free_at)

        def wait(self: Download) -> Tensor:
            began = time.perf_counter()
            left = max(vars(self)["ready_at"] - began, 0)
            if device._skips_waits:
                device._skipped_seconds += left
            elif left:
                time.sleep(left)
            device.not_host_seconds += time.perf_counter() - began
            host: Tensor = vars(self)["host"]
            return host

        patches: list[tuple[Any, str, Any]] = [
            (Step, "__call__", both_halves),
            (Step, "forward", forward),
            (Step, "finish", finish),
            (Download, "__init__", download),
            (Download, "wait", wait),
            (build, "check_gpus", lambda config: None),
        ]
        for owner, name, value in patches:
            setattr(owner, name, value)

    def _queue(self, milliseconds: float, launched_at: float) -> None:
        if not self.instant:
            self.free_at = max(self.free_at, launched_at) + milliseconds / 1000
            self.busy_seconds += milliseconds / 1000

    def _occupy(self, step: Step, batch: ScheduledBatch, shape: Shape, rest: bool = True) -> None:
        """The time of the target's pass, and with `rest` of all that follows it."""
        began = time.perf_counter()
        state = step._states
        req_indices = batch.req_indices.numpy()
        req_indices = req_indices[req_indices != state.padding_index]
        milliseconds = 0.0
        if shape.phase is not Phase.RESUME:
            context = int(state.lengths.numpy()[req_indices].sum())
            milliseconds = target_milliseconds(len(req_indices), shape.num_tokens, context)
        if rest:
            milliseconds += self.draft.milliseconds(shape)
        else:
            milliseconds -= _SAMPLING
        self._queue(milliseconds, began)
        self.steps += 1
        self._discount(began)

    def _discount(self, began: float) -> None:
        """The time since `began` went on simulating, and is not the host's."""
        seconds = time.perf_counter() - began
        if self._skips_waits:
            self._skipped_seconds -= seconds
        else:
            self.not_host_seconds += seconds

    def _finish(self, step: Step, batch: ScheduledBatch, shape: Shape, alone: bool = False) -> Tensor:
        """Does to the request states what Step.finish would, and gives the same columns."""
        began = time.perf_counter()
        if alone:
            self._queue(_SAMPLING + self.draft.milliseconds(shape), began)
        state = step._states
        lengths = state.lengths.numpy()
        lengths[state.padding_index] = 0
        req_indices = batch.req_indices.numpy()
        roots = lengths[req_indices] + batch.num_scheduled_tokens.numpy() - 1
        results = np.zeros((len(req_indices), 1 + shape.width), np.int64)
        if shape.phase is not Phase.RESUME:
            self._verify(step, batch, shape, roots, results)
            lengths[req_indices] = roots + 1 + results[:, 0]
        columns = [results]
        if shape.drafting:
            columns.append(self._draft(step, req_indices, shape))
        if shape.options:
            columns.append(np.zeros((len(req_indices), shape.width * LOGPROB_COLUMNS), np.int64))
        packed = torch.from_numpy(np.concatenate(columns, 1))
        self._discount(began)
        return packed

    def _text(self, step: Step, req_indices: Ints, positions: Ints) -> Ints:
        seeds = step._states.seeds.numpy()[req_indices]
        if len(self.scripts):
            return self.scripts[seeds % len(self.scripts), positions % self.scripts.shape[1]]
        return _hash(seeds, positions) % len(_WORDS) + _WORDS.start

    def _verify(
        self,
        step: Step,
        batch: ScheduledBatch,
        shape: Shape,
        roots: Ints,
        results: Ints,
    ) -> None:
        trees = step._states.trees.numpy()
        req_indices = batch.req_indices.numpy()
        num_draft_tokens = batch.num_draft_tokens.numpy()
        masked = batch.masked.numpy()
        going = np.arange(len(req_indices))  # the requests whose path has not ended
        nodes = np.zeros(len(req_indices), np.int64)
        numbers = np.arange(shape.width)
        for depth in range(shape.width):
            tokens = self._text(step, req_indices[going], roots[going] + 1 + depth)
            for index in masked[going].nonzero()[0]:
                req_index = req_indices[going[index]]
                tokens[index] = self._allowed(step, req_index, nodes[index], tokens[index])
            results[going, 0] = depth
            results[going, 1 + depth] = tokens
            drafted, parents = trees[:2, req_indices[going], : shape.width]
            right = (drafted == tokens[:, None]) & (parents == nodes[:, None])
            right &= (numbers > 0) & (numbers <= num_draft_tokens[going, None])
            accepted = right.any(1)
            going = going[accepted]
            nodes = right.argmax(1)[accepted]
            if not len(going):
                return

    def _allowed(self, step: Step, req_index: int, node: int, token: int) -> int:
        words = step.options._masks[req_index, node].numpy()
        if words[token // 32] >> (token % 32) & 1:
            return token
        allowed = np.unpackbits(words.view(np.uint8), bitorder="little").nonzero()[0]
        return int(self._random.choice(allowed))

    def _draft(self, step: Step, req_indices: Ints, shape: Shape) -> Ints:
        assert step._drafter
        state = step._states
        tree = step._drafter.shape
        size = tree.num_draft_tokens_at(shape.depth)
        nodes = best_tree(self.draft, shape.depth, tree.topk, size)
        levels, ranks, parents, accept_probs = map(np.array, zip(*nodes, strict=True))

        # These are [requests, depth]. Luck goes with a token's position, and so is the same in any tree.
        positions = state.lengths.numpy()[req_indices, None] + 1 + np.arange(shape.depth)
        text = self._text(step, req_indices[:, None], positions)
        luck = _hash(~state.seeds.numpy()[req_indices, None], positions) / 2**31
        bounds = np.cumsum([self.draft.choices(level) for level in range(shape.depth)], 1) * self.draft.right
        right_ranks = (luck[:, :, None] >= bounds).sum(2)

        packed = np.zeros((len(req_indices), 3, size), np.int64)
        packed[:, 0] = np.where(right_ranks[:, levels] == ranks, text[:, levels], _WRONG_TOKEN + ranks)
        packed[:, 1] = parents
        packed[:, 2] = accept_probs * PROB_UNIT
        state.trees.numpy()[:2, req_indices, 1 : 1 + size] = packed[:, :2].swapaxes(0, 1)
        return packed.reshape(len(req_indices), -1)


_BUILD_ENGINE = build.build_engine


def _hash(seeds: Ints, positions: Ints) -> Ints:
    """Uniform below 2**31."""
    mixed = ((seeds << 20) + positions).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed >> np.uint64(33)).astype(np.int64)


if __name__ == "__main__":
    torch.set_num_threads(1)
    vars(build)["build_engine"] = Device().start
    sys.exit(cli.main(["serve", *sys.argv[1:]]))
