"""The budget against no speculation and fixed trees, in decode tokens a second.

The engines live in one process and take turns, a step at a time, so that the machine's noise hits
all alike. Two of them do not speculate, and the ratio of those two shows how much noise is left.

By default the budget has the n-gram drafter. With `--drafts` it has each of those draft models, alone
and fused with n-grams, on the questions of `--data` and on text that they do not know.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable
from itertools import islice, product
from pathlib import Path

from benchmarks.drafts import read_draft
from pdspec.bench.prompts import synthetic
from pdspec.core import messages as m
from pdspec.core.request import Request, Sampling
from pdspec.engine.build import build_engine
from pdspec.engine.engine import Engine
from pdspec.launch.flags import serve_parser
from pdspec.launch.serve import preflight
from pdspec.launch.settings import engine_config
from pdspec.text.tokenizer import Tokenizer
from pdspec.training.prompts import read_prompts

_FIXED = "--no-speculative-adaptive --speculative-num-draft-tokens"
_PLAIN = ("none", "none again")
_MAX_NEW_TOKENS = 2000


def settings(args: argparse.Namespace, flags: list[str]) -> dict[str, list[str]]:
    """Each engine's own flags."""
    engines = {name: ["--speculative-algorithm", "NONE"] for name in _PLAIN}
    if not args.drafts:
        engines |= {f"fixed {size}": [*_FIXED.split(), str(size)] for size in args.fixed}
        return engines | {"adaptive": []}
    for folder in args.drafts:
        draft = read_draft(folder, args.model, flags)
        if "alone" in args.variants:
            engines[draft.name] = draft.flags()
        if "fused" in args.variants:
            engines[f"{draft.name},NGRAM"] = draft.flags(fused=True)
    return engines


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
        sampling = Sampling(_MAX_NEW_TOKENS, temperature, seed=index)
        requests.append(Request(tuple(tokens), len(tokens), sampling))
    return requests


def read_questions(path: Path, tokenizer: Tokenizer, count: int) -> list[Request]:
    """Greedy. Each is used once, so that n-grams have never seen its response."""
    found = list(islice(read_prompts(path, tokenizer), count))
    if len(found) < count:
        raise SystemExit(f"{path} has {len(found)} prompts, and these runs take {count}")
    return [Request(tuple(tokens), len(tokens), Sampling(_MAX_NEW_TOKENS)) for tokens in found]


def run_races(engines: dict[str, Engine], requests: list[Request], tokens: int) -> dict[str, float]:
    races = {name: Race(engine, requests) for name, engine in engines.items()}
    for race in races.values():
        race.start()
    tokens_each = max(tokens, 4 * tokens // len(requests))
    while running := [race for race in races.values() if not race.over]:
        hindmost = min(running, key=lambda race: race.tokens)
        hindmost.step(tokens_each)
    return {name: race.tokens / race.seconds for name, race in races.items()}


def ratio(runs: list[dict[str, float]], over: str, under: str) -> str:
    """It is taken within each run, and shown as the median of the runs with their range."""
    ratios = [run[over] / run[under] for run in runs]
    return f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"


def summarise(runs: list[dict[str, float]]) -> dict[str, str]:
    names = list(runs[0])
    fixed = [name for name in names if "fixed" in name]
    best = max(fixed, key=lambda name: sum(run[name] for run in runs), default="none")
    cells = {name: f"{statistics.median(run[name] for run in runs):.0f}" for name in names}
    cells["Against none"] = ratio(runs, "adaptive", "none")
    cells["Against the best fixed"] = ratio(runs, "adaptive", best)
    cells["Noise"] = ratio(runs, "none again", "none")
    return cells


def summarise_drafts(runs: list[dict[str, float]]) -> dict[str, str]:
    cells = {"none, tokens/s": f"{statistics.median(run['none'] for run in runs):.0f}"}
    cells |= {name: ratio(runs, name, "none") for name in runs[0] if name not in _PLAIN}
    cells["Noise"] = ratio(runs, "none again", "none")
    return cells


def parse_args() -> tuple[argparse.Namespace, list[str]]:
    """The flags that are left go to every engine."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    parser.add_argument("--fixed", type=int, nargs="*", default=[2, 4, 8], help="tree sizes; none saves memory")
    parser.add_argument("--drafts", type=Path, nargs="+", metavar="FOLDER", help="in place of n-grams and --fixed")
    parser.add_argument("--variants", nargs="+", choices=["alone", "fused"], default=["alone", "fused"])
    parser.add_argument("--data", type=Path, help="held-out questions, which take the place of `copy`")
    parser.add_argument("--prompts", nargs="+", choices=["copy", "questions", "random"], help="(default: two of them)")
    parser.add_argument("--tokens", type=int, default=64, help="for each request; more for under four requests")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    args, flags = parser.parse_known_args()
    args.prompts = args.prompts or ["questions" if args.data else "copy", "random"]
    if "questions" in args.prompts and not args.data:
        parser.error("--prompts questions needs --data")
    if min(args.runs, args.tokens, *args.concurrency) < 1 or 4 * args.tokens > _MAX_NEW_TOKENS:
        parser.error(f"--runs and --concurrency must be at least 1, and --tokens from 1 to {_MAX_NEW_TOKENS // 4}")
    return args, flags


def batch_maker(args: argparse.Namespace, tokenizer: Tokenizer) -> Callable[[str, int, int], list[Request]]:
    count = args.runs * sum(args.concurrency)
    questions = iter(read_questions(args.data, tokenizer, count) if "questions" in args.prompts else ())

    def make_batch(kind: str, requests: int, run: int) -> list[Request]:
        if kind == "questions":
            return list(islice(questions, requests))
        return make_requests(tokenizer, kind, requests, args.seed + requests + 100 * run)

    return make_batch


def main() -> None:
    args, flags = parse_args()
    common = [f"--model={args.model}", "--max-total-tokens=32768", "--chunked-prefill-size=-1"]
    configs = {}
    for name, own in settings(args, flags).items():
        parsed = serve_parser().parse_args([*common, *flags, *own])
        configs[name] = engine_config(parsed, "null")
    text = preflight(configs["none"])
    make_batch = batch_maker(args, Tokenizer(text))
    engines = {name: build_engine(config, text) for name, config in configs.items()}

    for row, (kind, count) in enumerate(product(args.prompts, args.concurrency)):
        runs = [run_races(engines, make_batch(kind, count, run), args.tokens) for run in range(args.runs)]
        cells = {"Prompts": kind, "At once": str(count)}
        cells |= summarise_drafts(runs) if args.drafts else summarise(runs)
        if not row:
            print("|", " | ".join(cells), "|\n|" + " --- |" * len(cells))
        print("|", " | ".join(cells.values()), "|", flush=True)


if __name__ == "__main__":
    main()
