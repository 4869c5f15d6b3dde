"""Qwen2.5-VL-3B with made-up weights: its tower runs on a stream of its own, while steps go on."""

import itertools
import statistics
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from checks import engines
from checks.host import require
from checks.model import write_tokenizer
from checks.published import QWEN25_VL, write_config
from checks.responses import random_request
from checks.run import Run
from pdspec.core import messages as m
from pdspec.core.images import Image, ImageFile
from pdspec.core.request import Request, Sampling
from pdspec.engine.engine import Engine
from pdspec.vision.tower import Tower

_TOY: dict[str, Any] = QWEN25_VL | {
    "vocab_size": 1024,
    "image_token_id": 1000,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vision_config": {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 256},
}
_STREAMS = 8
_CONTEXT = 16384


def check(run: Run) -> None:
    require("transformers", "PIL")
    from tests.support.pictures import noise, saved

    raw = _TOY if run.rehearsal else QWEN25_VL
    sizes = [(112, 84)] if run.rehearsal else [(800, 600), (1920, 1080)]
    flags = f"{engines.PLAIN} --load-format dummy --context-length {_CONTEXT} --max-total-tokens {8 * _CONTEXT}"
    flags += f" --cuda-graph-bs 1 {_STREAMS} {2 * _STREAMS}"
    flags += """ --mm-process-config '{"image": {"max_pixels": 2100000}}'"""
    config = engines.serve_config(run, _write_model(run, raw), flags)
    loaded = engines.load(run, config)
    tower = loaded.sizes.tower
    assert tower
    with engines.start(run, config, loaded) as engine:
        client = _Client(engine, tower)
        for width, height in sizes:
            name = f"{width} by {height}"
            files = [ImageFile(saved(noise(width, height, seed), "JPEG")) for seed in range(5)]
            client.ask(files[0], question=0)
            new = [client.ask(file, question=0) for file in files[1:4]]
            run.figure(f"{name}, first token for a new picture", 1e3 * statistics.median(new), "ms")
            encoded = engine.stats.encoded_images
            again = [client.ask(file, question=1) for file in files[1:4]]
            run.figure(f"{name}, first token for a second question", 1e3 * statistics.median(again), "ms")
            run.expect(engine.stats.encoded_images == encoded, f"{name}: a second question must not run the tower")
            _check_beside_steps(run, name, client, tower, files[4])


def _check_beside_steps(run: Run, name: str, client: "_Client", tower: Tower, file: ImageFile) -> None:
    pixels = tower.preprocess(file)
    began = time.perf_counter()
    alone = tower.encode(pixels, threading.Event())
    run.figure(f"{name}, the tower alone", 1e3 * (time.perf_counter() - began), "ms")

    features = []
    encoding = threading.Thread(target=lambda: features.append(tower.encode(pixels, threading.Event())))
    streams = client.start_streams()
    quiet = client.gaps(streams, threading.Timer(0.2, lambda: None))
    began = time.perf_counter()
    busy = client.gaps(streams, encoding)
    run.figure(f"{name}, the tower beside {_STREAMS} streams", 1e3 * (time.perf_counter() - began), "ms")
    client.abort(streams)
    run.figure(f"{name}, a stream's median gap with no image", 1e3 * statistics.median(quiet), "ms")
    run.figure(f"{name}, its median gap beside the tower", 1e3 * statistics.median(busy), "ms")
    run.figure(f"{name}, its longest gap beside the tower", 1e3 * max(busy), "ms")
    same = bool(alone.isfinite().all()) and torch.equal(features[0], alone)
    run.expect(same, f"{name}: the features must be finite, and the same beside steps as alone")


def _write_model(run: Run, raw: dict[str, Any]) -> Path:
    folder = run.scratch / "dummy-vision"
    write_config(folder, raw | {"eos_token_id": raw["vocab_size"] - 1})
    write_tokenizer(folder, raw["vocab_size"])
    return folder


class _Client:
    """Takes the engine's turns, and notes when each request's tokens come."""

    def __init__(self, engine: Engine, tower: Tower) -> None:
        self._engine = engine
        self._tower = tower
        self._ids = map(str, itertools.count())
        self._requests: dict[str, Request] = {}
        self._times: defaultdict[str, list[float]] = defaultdict(list)
        engine.on_events = self._note

    def ask(self, file: ImageFile, question: int) -> float:
        """The seconds to the first token. Those of a new picture include decoding its file."""
        pixels = self._tower.preprocess(file)
        count = pixels.text.count(self._tower.placeholder)
        tokens = (1, *[self._tower.placeholder_id] * count, *[2 + question] * 20)
        image = Image(file.key(""), 1, 1 + count, pixels.columns, file)
        began = time.perf_counter()
        id = self._submit(Request(tokens, len(tokens), Sampling(1), images=(image,)))
        worked = True
        while not self._times[id]:
            worked = self._engine.turn(wait=not worked)
        return self._times[id][0] - began

    def start_streams(self) -> list[str]:
        sampling = Sampling(_CONTEXT // 2)
        ids = [self._submit(random_request(500, 64, seed, sampling)) for seed in range(_STREAMS)]
        while not all(self._times[id] for id in ids):
            self._engine.turn()
        return ids

    def gaps(self, ids: list[str], thread: threading.Thread) -> list[float]:
        """Between the tokens of one stream, from the start of `thread` to its end."""
        times = self._times[ids[0]]
        del times[:-1]
        thread.start()
        while thread.is_alive() or len(times) < 2:
            self._engine.turn()
        return [later - earlier for earlier, later in itertools.pairwise(times)]

    def abort(self, ids: list[str]) -> None:
        for id in ids:
            self._engine.submit(m.Abort(id))
        while self._engine.turn():
            pass

    def _submit(self, request: Request) -> str:
        id = next(self._ids)
        self._requests[id] = request
        self._engine.submit(m.Generate(id, request))
        return id

    def _note(self, events: list[m.Event]) -> None:
        for event in events:
            if isinstance(event, m.ImageWanted):
                self._engine.submit(event.answer(self._requests[event.id]))
            elif isinstance(event, m.Tokens):
                self._times[event.id].append(time.perf_counter())
            else:
                raise RuntimeError(f"a request did not run: {event}")
