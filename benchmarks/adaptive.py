"""The budget against no speculation and fixed trees, in decode tokens a second.

The engines live in one process and take turns, a step at a time, so that the machine's noise hits
all alike. Two of them do not speculate, and the ratio of those two shows how much noise is left.
"""

import argparse
import dataclasses
import statistics
import time

from pdspec.bench.prompts import synthetic
from pdspec.core import messages as m
from pdspec.core.request import Request, Sampling
from pdspec.engine.build import build_engine
from pdspec.engine.engine import Engine
from pdspec.launch.flags import serve_parser
from pdspec.launch.serve import preflight
from pdspec.launch.settings import engine_config
from pdspec.text.tokenizer import Tokenizer

_FIXED = "--no-speculative-adaptive --speculative-num-draft-tokens"


def settings(fixed_sizes: list[int]) -> dict[str, str]:
    return {
        "none": "--speculative-algorithm NONE",
        "none again": "--speculative-algorithm NONE",
        **{f"fixed {size}": f"{_FIXED} {size}" for size in fixed_sizes},
        "adaptive": "",
    }


@dataclasses.dataclass
class Race:
    """Counts only the steps in which every request decodes."""

    engine: Engine
    requests: list[Request]
    seconds: float = 0.0
    tokens: int = 0
    over: bool = False

    def start(self) -> None:
        self._events: list[m.Event] = []
        self.engine.on_events = self._events.extend
        self.engine.submit(m.Flush(""))
        for index, request in enumerate(self.requests):
            self.engine.submit(m.Generate(str(index), request))
        started = set()
        while len(started) < len(self.requests):
            self.engine.turn()
            started = {event.id for event in self._events if isinstance(event, m.Tokens)}

    def step(self, tokens_each: int) -> None:
        self._events.clear()
        began = time.perf_counter()
        self.engine.turn()
        self.seconds += time.perf_counter() - began
        self.tokens += sum(len(event.tokens) for event in self._events)
        if self.tokens >= tokens_each * len(self.requests):
            self.over = True
            for index in range(len(self.requests)):
                self.engine.submit(m.Abort(str(index)))


def make_requests(tokenizer: Tokenizer, kind: str, count: int, seed: int) -> list[Request]:
    """A list that is already being repeated, or a story at an unpredictable temperature."""
    requests = []
    for index, prompt in enumerate(synthetic(kind, count, 12, seed)):
        words = prompt.text.partition(":")[2] + "."
        if kind == "copy":
            text = words * 3
            temperature = 0.0
        else:
            text = f"A story about{words}"
            temperature = 1.2
        tokens = tokenizer.encode(text, True)
        sampling = Sampling(2000, temperature, seed=index)
        requests.append(Request(tuple(tokens), len(tokens), sampling))
    return requests


def run_races(engines: dict[str, Engine], requests: list[Request]) -> dict[str, float]:
    races = {name: Race(engine, requests) for name, engine in engines.items()}
    for race in races.values():
        race.start()
    tokens_each = max(64, 256 // len(requests))
    while running := [race for race in races.values() if not race.over]:
        hindmost = min(running, key=lambda race: race.tokens)
        hindmost.step(tokens_each)
    return {name: race.tokens / race.seconds for name, race in races.items()}


def summarise(runs: list[dict[str, float]]) -> list[str]:
    """Each ratio is taken within a run, and shown as the median of the runs with their range."""
    names = list(runs[0])
    fixed = [name for name in names if "fixed" in name]
    best = max(fixed, key=lambda name: sum(run[name] for run in runs), default="none")
    cells = [f"{statistics.median(run[name] for run in runs):.0f}" for name in names]
    for over, under in (("adaptive", "none"), ("adaptive", best), ("none again", "none")):
        ratios = [run[over] / run[under] for run in runs]
        cells.append(f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--fixed", type=int, nargs="*", default=[2, 4, 8], help="tree sizes; none saves memory")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    args, flags = parser.parse_known_args()
    common = [f"--model={args.model}", "--max-total-tokens=32768", "--chunked-prefill-size=-1"]
    configs = {}
    for name, own in settings(args.fixed).items():
        parsed = serve_parser().parse_args([*common, *flags, *own.split()])
        configs[name] = engine_config(parsed, "null")
    text = preflight(configs["none"])
    tokenizer = Tokenizer(text)
    engines = {name: build_engine(config, text) for name, config in configs.items()}

    columns = ["Prompts", "At once", *engines, "Against none", "Against the best fixed", "Noise"]
    print("|", " | ".join(columns), "|\n|" + " --- |" * len(columns))
    for kind in ("copy", "random"):
        for count in args.concurrency:
            seeds = [args.seed + count + 100 * run for run in range(args.runs)]
            batches = [make_requests(tokenizer, kind, count, seed) for seed in seeds]
            runs = [run_races(engines, requests) for requests in batches]
            print(f"| {kind} | {count} |", " | ".join(summarise(runs)), "|", flush=True)


if __name__ == "__main__":
    main()
