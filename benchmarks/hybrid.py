"""Qwen3.5-0.8B's shapes with made-up bf16 weights, on two threads: decoding, long contexts and trees.

The cases take turns with a measurement of the machine's bandwidth. A step's time is the median of its
round, and each figure is the median of the rounds.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from benchmarks.kernels import build_limits
from checks import published
from pdspec.core.config import EngineConfig
from pdspec.core.request import Request, Sampling
from pdspec.core.step import NewRequest, PageGrant, Phase, SchedulerEntry, SchedulerOutput, StateGrant
from pdspec.engine import offline
from pdspec.engine.build import build_engine, load
from pdspec.engine.engine import Engine
from pdspec.launch.flags import serve_parser
from pdspec.launch.settings import engine_config
from pdspec.runner.check.steps import made_up_tree
from pdspec.runner.load import Loaded
from tests.support.client import random_prompt
from tests.support.offline import NO_TEXT

_THREADS = 2
_SHORT = 1024
_LONG = 16384
_NODES = 8
_STEPS = 32  # so that one of them writes a snapshot
_POOL_TOKENS = 60000


def _config(folder: Path) -> EngineConfig:
    source = published.write_config(folder, published.QWEN35_SMALL)
    flags = (
        f"--model {source.path} --load-format dummy --device cpu --threads {_THREADS} --context-length {2 * _LONG} "
        f"--max-total-tokens {_POOL_TOKENS} --speculative-algorithm NGRAM --no-speculative-adaptive "
        f"--speculative-num-draft-tokens {_NODES}"
    )
    return engine_config(serve_parser().parse_args(flags.split()), "null")


def _generate(engine: Engine, context: int, num_tokens: int, seed: int = 0) -> list[float]:
    """When the request began, and when each step ended. Nothing is drafted."""
    prompt = tuple(random_prompt(context, seed + context))
    request = Request(prompt, context, Sampling(num_tokens, max_draft_tokens=0))
    began = time.perf_counter()
    return [began, *(time.perf_counter() for _ in offline.generate(engine, [("", request)]))]


def _decode_seconds(engine: Engine, context: int) -> float:
    _, *times = _generate(engine, context, 1 + _STEPS)
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def _step_seconds(loaded: Loaded, nodes: int) -> float:
    """Without the engine, for a tree that branches at every node. It uses the pool's last pages, which are free."""
    sizes = loaded.sizes
    last_pages = iter(range(len(loaded.pool) - 1, 0, -1))
    state = [next(last_pages) for _ in range(sizes.tables.state_pages)]
    pages = [next(last_pages) for _ in range((_SHORT + 2 * _STEPS) // sizes.page_size)]
    new_request = NewRequest(0, random_prompt(_SHORT + 1), _SHORT, Sampling(_STEPS))
    states = [StateGrant(0, state, is_new=True)]
    loaded.runner.add_requests(SchedulerOutput.of([new_request], [PageGrant(0, 0, pages)], states=states))
    entry = SchedulerEntry(0, 1, nodes - 1, tree=made_up_tree(nodes - 1, sizes.target.vocab_size))
    times = [time.perf_counter()]
    for _ in range(_STEPS // 2):
        loaded.runner.launch(SchedulerOutput.of(entries=[entry], phase=Phase.DECODE)).wait()
        times.append(time.perf_counter())
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def _step_bytes(loaded: Loaded, context: int) -> int:
    """A plain step reads the weights and the KV, and both reads and writes the state."""
    sizes = loaded.sizes
    assert sizes.state
    return sizes.weight_bytes + context // sizes.page_size * sizes.page_bytes + 2 * sizes.state.state_bytes


def _peer_speeds(program: str, gguf: str) -> tuple[float, float]:
    """Tokens a second: of a prompt, and of decoding after it."""

    def run(*flags: object) -> float:
        command = [program, "-m", gguf, "-t", _THREADS, "-fa", 1, "-r", 1, "-o", "json", *flags]
        (result,) = json.loads(subprocess.check_output(list(map(str, command)), stderr=subprocess.DEVNULL))
        return float(result["avg_ts"])

    return run("-p", _SHORT, "-n", 0), run("-p", 0, "-n", _STEPS, "-d", _SHORT)


def _round(engine: Engine, loaded: Loaded, limits: Path, number: int) -> dict[str, float]:
    began, first_token = _generate(engine, _SHORT, 1, seed=1 + number)
    bandwidth = float(subprocess.check_output([limits, str(_THREADS)]).split()[0])
    short = _decode_seconds(engine, _SHORT)
    long = _decode_seconds(engine, _LONG)
    return {
        "The bandwidth limit, GB/s": bandwidth / 1e9,
        "A prompt of 1k, tokens a second": _SHORT / (first_token - began),
        "Decode at 1k, tokens a second": 1 / short,
        "Its share of the bandwidth limit": _step_bytes(loaded, _SHORT) / short / bandwidth,
        "A token at 16k, against one at 1k": long / short,
        f"A tree of {_NODES}, against a plain step": _step_seconds(loaded, _NODES) / _step_seconds(loaded, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-bench", help="llama.cpp's program")
    parser.add_argument("--ggufs", nargs="+", help="models of the same shapes for it; the fastest counts")
    args = parser.parse_args()
    if bool(args.llama_bench) != bool(args.ggufs):
        parser.error("give --llama-bench and --ggufs together")

    figures = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        limits = build_limits(Path(folder))
        config = _config(Path(folder, "model"))
        loaded = load(config)
        engine = build_engine(config, NO_TEXT, loaded)
        for context in (_SHORT, _LONG):  # each round then resumes from a snapshot
            _generate(engine, context, 1)
        for number in range(args.rounds):
            own = _round(engine, loaded, limits, number)
            if args.ggufs:
                speeds = [_peer_speeds(args.llama_bench, gguf) for gguf in args.ggufs]
                prompt, decode = map(max, zip(*speeds, strict=True))
                own["The prompt, against llama.cpp"] = own["A prompt of 1k, tokens a second"] / prompt
                own["Decode, against llama.cpp"] = own["Decode at 1k, tokens a second"] / decode
            for name, value in own.items():
                figures[name].append(value)

    print(f"{loaded.machine}; a step at 1k moves {_step_bytes(loaded, _SHORT) / 1e9:.2f} GB")
    print("| Figure | Median | Range |")
    print("| --- | --- | --- |")
    for name, values in figures.items():
        print(f"| {name} | {statistics.median(values):.3g} | {min(values):.3g} to {max(values):.3g} |")


if __name__ == "__main__":
    main()
