"""The host loop on a simulated GPU (simulator.py): throughput, device use, and host time a step.

Variants take turns, and each figure is the median of the rounds.
"""

import argparse
import gc
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer

from benchmarks import compare
from benchmarks.compare import Checkout
from benchmarks.simulated_drafts import EAGLE3
from benchmarks.simulator import CHUNK_SIZE, TOKENIZER, Device, unpredictable, write_model
from pdspec.core import config as c
from pdspec.core import messages as m
from pdspec.core.request import Request, Sampling
from pdspec.loader import hub
from pdspec.loader.tokenizer import load_text_assets

_BATCHES = (1, 8, 32, 128, 256)
_PROMPT = 1024
_LONGEST = 12288
_WARM_SECONDS = 0.8
_TIMED_SECONDS = 1.2
_RECORD = {
    "name": {"type": "string"},
    "count": {"type": "integer"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
_SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": _RECORD, "required": list(_RECORD)},
}


class Result(NamedTuple):
    tokens_per_second: float
    busy: float
    host_ms: float  # for each step


class Worker:
    def __init__(self, folder: Path, drafter: str) -> None:
        target, head = (c.ModelSource(str(path), dummy=True) for path in write_model(folder))
        speculation = {
            "NONE": c.SpeculationConfig(),
            "NGRAM": c.SpeculationConfig(ngram=c.NgramConfig()),
            "EAGLE3": c.SpeculationConfig(c.DraftConfig("EAGLE3", head, EAGLE3.tree)),
        }[drafter]
        config = c.EngineConfig(
            target,
            context_length=_LONGEST,
            speculation=speculation,
            scheduler=c.SchedulerConfig(max_running=256, chunk_size=CHUNK_SIZE),
            memory=c.MemoryConfig(max_tokens=1 << 20),
            cache_dir=str(folder),
        )
        text = load_text_assets(target, c.ModelSource(str(folder / "tokenizer")), None)
        self._tokenizer = Tokenizer.from_str(text.tokenizer_json)
        self._engine = _DEVICE.start(config, text)
        self._events: list[m.Event] = []
        self._engine.on_events = self._events.extend
        self._runs = 0

    def run(self, batch: int, copying: bool = False, constrained: int = 0) -> Result:
        """Times `batch` streams once all decode. The first `constrained` write JSON to a schema."""
        self._runs += 1
        ids = [f"{self._runs}-{index}" for index in range(batch)]
        seeds = range(1000 * self._runs, 1000 * self._runs + batch)
        # An array, since the collector would walk lists of this size during a measurement.
        _DEVICE.scripts = np.array(
            [self._script(seed, copying, index < constrained) for index, seed in enumerate(seeds)]
        )
        for index, id in enumerate(ids):
            grammar = LLMatcher.grammar_from_json_schema(_SCHEMA) if index < constrained else ""
            sampling = Sampling(_LONGEST - _PROMPT, seed=index, grammar=grammar)
            prompt = tuple(_DEVICE.scripts[index, :_PROMPT].tolist())
            self._engine.submit(m.Generate(id, Request(prompt, _PROMPT, sampling)))
        _DEVICE.instant = True
        waiting = set(ids)
        while waiting:
            self._engine.turn()
            waiting -= {event.id for event in self._take_events()}
        _DEVICE.instant = False

        self._measure(_WARM_SECONDS)
        result = self._measure(_TIMED_SECONDS)
        for id in ids:
            self._engine.submit(m.Abort(id))
        self._engine.submit(m.Flush(""))
        while self._engine.turn():
            pass
        self._events.clear()
        return result

    def _script(self, seed: int, copying: bool, constrained: bool) -> list[int]:
        noise = unpredictable(seed, _LONGEST)
        if copying:
            return noise[:_PROMPT] * (_LONGEST // _PROMPT)
        if not constrained:
            return noise
        words = self._tokenizer.decode(noise).split()
        words = [word for word in words if word.isascii() and word.isalpha()]
        records = []
        for at in range(0, 1200, 6):
            name = " ".join(words[at : at + 4])
            records.append({"name": name, "count": noise[at], "tags": words[at + 4 : at + 6]})
        output = self._tokenizer.encode(json.dumps(records)).ids
        return (noise[:_PROMPT] + output + noise)[:_LONGEST]

    def _take_events(self) -> list[m.Tokens]:
        events = list(self._events)
        for event in events:
            if not isinstance(event, m.Tokens) or event.finished:
                raise SystemExit(f"a stream ended early: {event}")
        self._events.clear()
        return events

    def _measure(self, seconds: float) -> Result:
        """From the end of one step on the device to the end of another, so none counts twice."""
        first_end = _DEVICE.free_at
        busy = _DEVICE.busy_seconds
        steps = _DEVICE.steps
        not_host = _DEVICE.not_host_seconds
        reads = []  # when each step's tokens came, and how many there were
        self._engine.on_events = lambda events: reads.append((time.perf_counter(), events))
        began = time.perf_counter()
        while time.perf_counter() < began + seconds:
            self._engine.turn()
        host = time.perf_counter() - began - (_DEVICE.not_host_seconds - not_host)
        self._engine.on_events = self._events.extend

        for _, events in reads[1:]:
            self._events += events
        tokens = sum(len(event.tokens) for event in self._take_events())
        return Result(
            tokens_per_second=tokens / (reads[-1][0] - reads[0][0]),
            busy=(_DEVICE.busy_seconds - busy) / (_DEVICE.free_at - first_end),
            host_ms=1000 * host / (_DEVICE.steps - steps),
        )


_DEVICE = Device()


def with_tokenizer(folder: Path) -> Path:
    """A `Worker`'s folder. This checkout fetches the tokenizer, so another gets the same files."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer").symlink_to(hub.fetch(c.ModelSource(TOKENIZER), hub.TEXT_FILES))
    return folder


def throughput(folder: Path, rounds: int, batches: list[int]) -> None:
    workers = {drafter: Worker(folder, drafter) for drafter in ("NONE", "NGRAM", "EAGLE3")}
    gc.freeze()  # as a server does
    print("| Text | Requests | Drafter | Tokens/s | x NONE | Device busy | Host ms a step |", flush=True)
    print("| --- " * 7 + "|")
    cases = [("unpredictable", batch, ("NONE", "NGRAM", "EAGLE3")) for batch in batches]
    cases += [("a tenth constrained", batch, ("NONE", "NGRAM")) for batch in batches]
    cases += [("copying", batch, ("NONE", "NGRAM")) for batch in batches if batch in (1, 8, 256)]
    for text, batch, drafters in cases:
        constrained = math.ceil(batch / 10) if "constrained" in text else 0
        results = defaultdict(list)
        for _ in range(rounds):
            for drafter in drafters:
                result = workers[drafter].run(batch, text == "copying", constrained)
                results[drafter].append(result)
        for drafter, own in results.items():
            rate, busy, host = (statistics.median(column) for column in zip(*own, strict=True))
            pairs = zip(own, results["NONE"], strict=True)
            ratios = [ours.tokens_per_second / plain.tokens_per_second for ours, plain in pairs]
            figures = f"{rate:.0f} | {statistics.median(ratios):.3f} | {busy:.1%} | {host:.2f}"
            print(f"| {text} | {batch} | {drafter} | {figures} |", flush=True)


def host_times(folder: Path) -> dict[str, float]:
    times = {}
    for drafter in ("NONE", "NGRAM"):
        worker = Worker(folder, drafter)
        gc.freeze()
        times[drafter] = worker.run(256).host_ms
    times["NGRAM, copying"] = worker.run(256, copying=True).host_ms
    return times


def compare_host_times(folder: Path, other: Path, rounds: int) -> bool:
    """Whether this checkout's host time is no longer than the other's.

    The simulator replaces internals, so each checkout runs its own copy of this benchmark.
    """
    ours = Checkout.this()
    theirs = Checkout.at(other)
    if not (other / "benchmarks/simulated.py").exists():
        raise SystemExit(f"{other} has no benchmarks/simulated.py to measure its host time with")
    folders = {
        ours: with_tokenizer(folder / "ours"),
        theirs: with_tokenizer(folder / "theirs"),
    }

    def measure(checkout: Checkout) -> dict[str, float]:
        command = [*checkout.python, "-m", "benchmarks.simulated"]
        command += ["--host-times", str(folders[checkout])]
        environment = os.environ | {"PYTHONPATH": str(checkout.folder)}
        return json.loads(subprocess.check_output(command, env=environment))

    compare.take_turns(ours, theirs, measure, rounds)
    return compare.report("Host ms a step, 256 requests", ours, theirs, higher_is_better=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--against",
        type=Path,
        metavar="PATH",
        help="compare host time with a checkout that has its own .venv; exit with 1 if slower",
    )
    parser.add_argument("--rounds", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--concurrency", type=int, nargs="+", choices=_BATCHES, default=_BATCHES)
    # Other commits call this one with this flag, so it and its JSON must stay as they are.
    parser.add_argument("--host-times", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    gc.set_threshold(20_000)  # as the commands do
    if args.host_times:
        print(json.dumps(host_times(args.host_times)))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        if args.against:
            no_slower = compare_host_times(Path(folder), args.against, args.rounds)
            return 0 if no_slower else 1
        throughput(with_tokenizer(Path(folder)), args.rounds, args.concurrency)
    return 0


if __name__ == "__main__":
    sys.exit(main())
