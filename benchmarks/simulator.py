"""A simulated H100 that runs Llama-3.1-8B. The engine is real up to its kernels, in whose place this only waits.

It needs nothing that commit c524d3b lacks, so that it also runs there.
As a program, it is `pdspec serve` on that device.
"""

import dataclasses
import inspect
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdspec.core.config import DeviceConfig, EngineConfig
from pdspec.core.step import Phase
from pdspec.core.worker import TextAssets
from pdspec.device.copies import Download
from pdspec.engine import build
from pdspec.engine.engine import Engine
from pdspec.kernels.reference import ReferenceKernels
from pdspec.launch import cli, settings
from pdspec.runner.load import Loaded, load_runner
from pdspec.runner.step import CHANCE_UNIT, Batch, Shape, Step
from pdspec.sampling.options import SCORE_COLUMNS

Ints = NDArray[np.int64]

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK_ROWS = 2048
_VOCAB = 49152
_WORDS = range(1000, 3000)  # the tokens of text that cannot be guessed

# Estimates, in milliseconds.
_REQUESTS = (1, 32, 128, 256)
_STEP = (6.8, 8.7, 14.0, 22.5)  # for so many requests, with 1,024 tokens of context each
_ROW = 0.025  # for each drafted or prompt token, or padding row, past a step's 128th
_CONTEXT = 0.045  # for each further 1,024 tokens
_DRAFT_PASS = 0.5

# A draft model's tree here is a chain, with one more guess beside each link. These are right so often, given the last.
_FIRST_GUESS = 0.7
_SECOND_GUESS = 0.1


def write_model(folder: Path) -> tuple[Path, Path]:
    """The configs of a target and of an EAGLE-3 head. Their weights are never used, so they are tiny."""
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
    own = {"target": {"num_hidden_layers": 8}, "head": {"num_hidden_layers": 1, "draft_vocab_size": 1024}}
    for name, layers in own.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(sizes | layers))
    return folder / "target", folder / "head"


def unguessable(seed: int, length: int) -> list[int]:
    return [int(token) for token in np.random.default_rng(seed).choice(_WORDS, length)]


class Device:
    """A request's text is its row of `scripts`, by its seed, or else noise. Under a grammar it is any allowed token."""

    def __init__(self) -> None:
        self.scripts = np.zeros((0, 1), np.int64)
        self.instant = False  # whether steps take no time, to set a measurement up quickly
        self.free_at = 0.0  # when all that was launched will be done
        self.busy_seconds = 0.0  # of all that was launched
        self.steps = 0
        self.not_host_seconds = 0.0  # that the engine's thread spent waiting, or in here
        self._random = np.random.default_rng(0)
        self._accepts = inspect.signature(load_runner).parameters

    def start(self, config: EngineConfig, text: TextAssets) -> Engine:
        """An engine with a GPU's defaults: graphs, overlap, and drafts of one depth."""
        sizes = tuple(size for size in settings._GRAPH_SIZES if size <= config.scheduler.max_running)
        config = dataclasses.replace(config, device=DeviceConfig("cuda", graph_sizes=sizes, overlap=True))
        self._install()
        self.instant = True
        unchecked: dict[str, Any] = {"check": False} if "check" in self._accepts else {}
        loaded: Loaded = load_runner(config, ReferenceKernels(), record=lambda function: function, **unchecked)
        self.instant = False
        return _BUILD_ENGINE(config, text, loaded)

    def _install(self) -> None:
        device = self

        def whole(step: Step, batch: Batch, shape: Shape) -> Tensor:
            device._occupy(step, batch, shape)
            return device._finish(step, batch, shape)

        def download(self: Download, tensor: Tensor) -> None:
            vars(self).update(host=tensor.clone(), ready_at=device.free_at)

        def wait(self: Download) -> Tensor:
            began = time.perf_counter()
            if (left := vars(self)["ready_at"] - began) > 0:
                time.sleep(left)
            device.not_host_seconds += time.perf_counter() - began
            host: Tensor = vars(self)["host"]
            return host

        patches: list[tuple[Any, str, Any]] = [
            (Step, "__call__", whole),
            (Step, "forward", lambda step, batch, shape: device._occupy(step, batch, shape, rest=False)),
            (Step, "finish", lambda step, _, batch, shape: device._finish(step, batch, shape, alone=True)),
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

    def _occupy(self, step: Step, batch: Batch, shape: Shape, rest: bool = True) -> None:
        """The time of the target's pass, and with `rest` of all that follows it."""
        began = time.perf_counter()
        state = step._seats
        seats = batch.seats.numpy()
        seats = seats[seats != state.sink]
        milliseconds = 0.0
        if shape.phase is not Phase.RESUME:
            further = max(int(state.lengths.numpy()[seats].sum()) / 1024 - len(seats), 0)
            rows = max(shape.rows - max(len(seats), 128), 0)
            milliseconds = float(np.interp(len(seats), _REQUESTS, _STEP)) + _ROW * rows + _CONTEXT * further
        self._queue(milliseconds + _drafting(shape) if rest else milliseconds - _SAMPLING, began)
        self.steps += 1
        self.not_host_seconds += time.perf_counter() - began

    def _finish(self, step: Step, batch: Batch, shape: Shape, alone: bool = False) -> Tensor:
        """Does to the seats what Step.finish would, and gives the same columns."""
        began = time.perf_counter()
        if alone:
            self._queue(_SAMPLING + _drafting(shape), began)
        state = step._seats
        lengths = state.lengths.numpy()
        lengths[state.sink] = 0
        seats = batch.seats.numpy()
        roots = lengths[seats] + batch.known.numpy() - 1
        results = np.zeros((len(seats), 1 + shape.width), np.int64)
        if shape.phase is not Phase.RESUME:
            self._verify(step, batch, shape, roots, results)
            lengths[seats] = roots + 1 + results[:, 0]
        columns = [results]
        if shape.drafting:
            columns.append(self._draft(step, seats, shape))
        if shape.options:
            columns.append(np.zeros((len(seats), shape.width * SCORE_COLUMNS), np.int64))
        packed = torch.from_numpy(np.concatenate(columns, 1))
        self.not_host_seconds += time.perf_counter() - began
        return packed

    def _text(self, step: Step, seats: Ints, positions: Ints) -> Ints:
        seeds = step._seats.seeds.numpy()[seats]
        if len(self.scripts):
            return self.scripts[seeds % len(self.scripts), positions % self.scripts.shape[1]]
        mixed = ((seeds << 20) + positions).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
        return (mixed >> np.uint64(33)).astype(np.int64) % len(_WORDS) + _WORDS.start

    def _verify(self, step: Step, batch: Batch, shape: Shape, roots: Ints, results: Ints) -> None:
        trees = step._seats.trees.numpy()
        seats = batch.seats.numpy()
        guesses = batch.guesses.numpy()
        masked = batch.masked.numpy()
        going = np.arange(len(seats))  # the requests whose path has not ended
        nodes = np.zeros(len(seats), np.int64)
        numbers = np.arange(shape.width)
        for depth in range(shape.width):
            tokens = self._text(step, seats[going], roots[going] + 1 + depth)
            for index in masked[going].nonzero()[0]:
                tokens[index] = self._allowed(step, seats[going[index]], nodes[index], tokens[index])
            results[going, 0] = depth
            results[going, 1 + depth] = tokens
            guessed, parents = trees[:2, seats[going], : shape.width]
            right = (guessed == tokens[:, None]) & (parents == nodes[:, None])
            right &= (numbers > 0) & (numbers <= guesses[going, None])
            accepted = right.any(1)
            going = going[accepted]
            nodes = right.argmax(1)[accepted]
            if not len(going):
                return

    def _allowed(self, step: Step, seat: int, node: int, token: int) -> int:
        words = step.options._masks[seat, node].numpy()
        if words[token // 32] >> (token % 32) & 1:
            return token
        allowed = np.unpackbits(words.view(np.uint8), bitorder="little").nonzero()[0]
        return int(self._random.choice(allowed))

    def _draft(self, step: Step, seats: Ints, shape: Shape) -> Ints:
        assert step._drafter
        state = step._seats
        size = step._drafter.shape.guesses_at(shape.depth)
        levels = range(shape.depth)
        nodes = [(_FIRST_GUESS ** (level + 1), level, False) for level in levels]
        nodes += [(_FIRST_GUESS**level * _SECOND_GUESS, level, True) for level in levels]
        nodes = sorted(nodes, reverse=True)[:size]
        packed = np.zeros((len(seats), 3, size), np.int64)
        luck = self._random.random((shape.depth, len(seats)))
        for index, (chance, level, second) in enumerate(nodes):
            right = luck[level] > 1 - _SECOND_GUESS if second else luck[level] < _FIRST_GUESS
            tokens = self._text(step, seats, state.lengths.numpy()[seats] + 1 + level)
            packed[:, 0, index] = np.where(right, tokens, 5 + second)
            packed[:, 1, index] = level  # the chain's links are the likeliest, so node n is its link at level n - 1
            packed[:, 2, index] = chance * CHANCE_UNIT
        state.trees.numpy()[:2, seats, 1 : 1 + size] = packed[:, :2].swapaxes(0, 1)
        return packed.reshape(len(seats), -1)


_SAMPLING = 0.5  # of a step's milliseconds, those after a grammar's masks are needed
_BUILD_ENGINE = build.build_engine


def _drafting(shape: Shape) -> float:
    """An EAGLE head reads the new tokens in one pass, which also gives the first level."""
    return _DRAFT_PASS * max(shape.depth, bool(shape.draft_rows))


if __name__ == "__main__":
    torch.set_num_threads(1)
    vars(build)["build_engine"] = Device().start
    sys.exit(cli.main(["serve", *sys.argv[1:]]))
