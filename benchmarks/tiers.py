"""Cache tiers on a real model: chats that come back after the pool has forgotten them, and the cost of writing.

The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import servers
from pdspec.core.request import Request, Sampling
from pdspec.engine import offline
from pdspec.engine.build import build_engine, load
from pdspec.engine.engine import Engine
from pdspec.launch.flags import DEFAULT_MODEL, serve_parser
from pdspec.launch.serve import preflight
from pdspec.launch.settings import engine_config
from tests.support.client import Client, generate_body
from tests.support.tiers import bytes_in, wait_until_written, with_tiers

LEAST_CACHED = 0.9
MOST_FIRST_TOKEN = 0.2  # of the time without the folder
MOST_WRITE_COST = 0.03

_CHATS_IN_POOL = 4
_USER_TOKENS = 48  # that each later turn adds
_RESPONSE_TOKENS = 16
_ROOM = 4 * (_USER_TOKENS + _RESPONSE_TOKENS)  # for a chat to grow by


class Turn(NamedTuple):
    prompt: list[int]
    response: list[int]
    cached_share: float
    first_token_seconds: float


def words(count: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(1000, 20000), k=count)


def take_turn(url: str, prompt: list[int]) -> Turn:
    began = time.perf_counter()
    events = Client(url).stream("/generate", generate_body(prompt, _RESPONSE_TOKENS))
    first = next(events)
    seconds = time.perf_counter() - began
    *_, last = first, *events
    return Turn(prompt, last["output_ids"], last["meta_info"]["cached_tokens"] / len(prompt), seconds)


@contextlib.contextmanager
def killed_afterwards(command: str) -> Iterator[str]:
    says = "pdspec is serving" if command.startswith("up") else ""
    with servers.start([*servers.PDSPEC, *command.split()], says=says) as server:
        try:
            yield server.url
        finally:
            for process in server.processes():
                process.kill()


def chats(args: argparse.Namespace, folder: Path) -> bool:
    pool = _CHATS_IN_POOL * (args.tokens + _ROOM)
    plain = f"--model {args.model} --max-total-tokens {pool}"
    tiered = f"{plain} --hicache-storage-dir {folder}"
    rounds: dict[str, list[Turn]] = {}

    def take_turns(name: str, url: str) -> None:
        prompts = [words(args.tokens, chat) for chat in range(args.chats)]
        if rounds:
            *_, last = rounds.values()
            prompts = [turn.prompt + turn.response + words(_USER_TOKENS, name) for turn in last]
        rounds[name] = [take_turn(url, prompt) for prompt in prompts]
        seconds = statistics.median(turn.first_token_seconds for turn in rounds[name])
        print(f"{name}: the median first token takes {seconds:.2f} s", file=sys.stderr, flush=True)

    with killed_afterwards(f"up {tiered}") as url:
        take_turns("First turns", url)
        take_turns("Second turns", url)
    with killed_afterwards(f"up {tiered}") as url:
        take_turns("After every worker is killed and restarted", url)
    with killed_afterwards(f"serve {tiered}") as url:
        take_turns("On another worker, colocated", url)
    del rounds["First turns"]

    # Without the folder, the pool has forgotten a chat by its next turn. So some chats stand for all.
    samples = random.Random(0).sample(range(args.chats), args.compared * len(rounds))
    compared = [turns[samples.pop()] for turns in rounds.values() for _ in range(args.compared)]
    with killed_afterwards(f"up {plain}") as url:
        without = [take_turn(url, turn.prompt) for turn in compared]
    same = sum(ours.response == theirs.response for ours, theirs in zip(compared, without, strict=True))
    baseline = min(turn.first_token_seconds for turn in without)

    print(
        f"Without the folder the quickest first token takes {baseline:.2f} s. {same} of {len(without)} responses agree."
    )
    print(f"The folder holds {bytes_in(folder) / 1e9:.1f} GB.")
    print("| Turn | Least cached | First token, median | Slowest | Slowest, of the time without |\n|" + " --- |" * 5)
    met = same == len(without)
    for name, turns in rounds.items():
        cached = min(turn.cached_share for turn in turns)
        seconds = [turn.first_token_seconds for turn in turns]
        share = max(seconds) / baseline
        print(f"| {name} | {cached:.1%} | {statistics.median(seconds):.2f} s | {max(seconds):.2f} s | {share:.3f} |")
        met &= cached >= LEAST_CACHED and share <= MOST_FIRST_TOKEN
    return met


def writing(args: argparse.Namespace, folder: Path) -> bool:
    """Two engines take turns on one copy of the weights. A run ends when its last page has been written."""
    flags = f"--model {args.model} --max-total-tokens 8192 --speculative-algorithm NONE"
    config = engine_config(serve_parser().parse_args(flags.split()), "null")
    text = preflight(config)
    loaded = load(config)
    plain = build_engine(config, text, loaded)
    tiered = build_engine(with_tiers(config, folder), text, loaded)

    def seconds(engine: Engine, seed: int) -> float:
        prompts = [tuple(words(8, (seed, stream))) for stream in range(args.streams)]
        requests = [(f"{seed}-{each}", Request(each, len(each), Sampling(args.output))) for each in prompts]
        engine._pool.flush()  # the other engine has written over its pages
        began = time.perf_counter()
        for _ in offline.generate(engine, requests):
            pass
        if engine is tiered:
            wait_until_written(engine)
        return time.perf_counter() - began

    seconds(plain, -1)
    ratios = []
    for seed in range(args.rounds):
        order = (plain, tiered) if seed % 2 else (tiered, plain)
        times = {engine: seconds(engine, seed) for engine in order}
        ratios.append(times[tiered] / times[plain])
    cost = statistics.median(ratios) - 1
    spread = f"{min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"
    written = tiered.stats.tiers[0].written_bytes / args.rounds
    speed = args.streams * args.output / times[plain]
    print(f"{args.streams} streams decode {speed:.0f} tokens a second, and write {written / 1e6:.0f} MB in a run.")
    print(f"Writing costs {cost:+.1%}, the median of {args.rounds} pairs ({spread}).")
    return cost < MOST_WRITE_COST


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("measurement", choices=["chats", "writing"])
    add("--model", default=DEFAULT_MODEL, help="(default: %(default)s)")
    add("--folder", type=Path, help="on the disk to measure (default: the temporary one)")
    add("--chats", type=int, default=20)
    add("--tokens", type=int, default=4096, help="in a chat's first prompt")
    add("--compared", type=int, default=2, help="chats of each later turn that run without the folder too")
    add("--streams", type=int, default=8)
    add("--output", type=int, default=160, help="tokens of each stream")
    add("--rounds", type=int, default=8)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        met = {"chats": chats, "writing": writing}[args.measurement](args, Path(folder))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
