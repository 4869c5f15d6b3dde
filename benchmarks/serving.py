"""pdspec beside llama.cpp on one machine: they take turns, with a fresh server for each run."""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks import servers

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
COLUMNS = [
    "decode_tok_s_per_request",
    "prompt_tok_s_per_request",
    "output_tok_s",
    "gap_p99_ms",
    "resident_gb",
    "start_s",
]


class Contender(NamedTuple):
    command: str  # after `pdspec` or `llama-server`
    requests: int = 12
    concurrency: int = 1
    max_tokens: int = 128


def contenders(ggufs: Path) -> dict[str, Contender]:
    ours = "--threads 2 --model " + SMOL
    theirs = f"-t 2 -m {ggufs}/{{}}.gguf"
    small = "--max-total-tokens 2048"
    plain = "--speculative-algorithm NONE"
    draft = "--speculative-algorithm STANDALONE,NGRAM"
    draft += f" --speculative-draft-model {SMOL.format('135M')}"
    peer_draft = f"-md {ggufs}/135M.gguf --spec-type draft-simple --spec-draft-n-max 3"
    peer_ngram = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
    return {
        "colocated-plain": Contender(f"serve {ours.format('360M')} {small} {plain}"),
        "split-plain": Contender(f"up {ours.format('360M')} {small} {plain}"),
        "split": Contender(f"up {ours.format('360M')} {small}"),
        "llama": Contender(f"{theirs.format('360M')} -c 2048 -np 1"),
        "llama-ngram": Contender(f"{theirs.format('360M')} -c 2048 -np 1 {peer_ngram}"),
        "eight-colocated": Contender(f"serve {ours.format('360M')}", concurrency=8),
        "eight-split": Contender(f"up {ours.format('360M')}", concurrency=8),
        "eight-llama": Contender(f"{theirs.format('360M')} -c 16384 -np 8", concurrency=8),
        "eight-llama-64": Contender(f"{theirs.format('360M')} -c 16384 -np 8 -b 64 -ub 64", concurrency=8),
        "large-split": Contender(f"up {ours.format('1.7B')} {small} {draft}", 6, 1, 96),
        "large-llama": Contender(f"{theirs.format('1.7B')} -c 2048 -np 1 {peer_draft}", 6, 1, 96),
    }


def measure(contender: Contender, peer: str | None, args: argparse.Namespace) -> dict[str, float]:
    """`peer` is the path of a llama-server, or None for pdspec."""
    if peer:
        program = [peer]
        probe = "/health"
    else:
        program = servers.PDSPEC
        probe = "/ready"
    requests = str(contender.requests)
    load = f"--concurrency {contender.concurrency} --max-tokens {contender.max_tokens}".split()
    with servers.start([*program, *contender.command.split()], probe) as server:
        if args.client:
            command = [sys.executable, args.client, server.url]
            command += ["--prompts", args.prompts, "--requests", requests, *load]
            figures = json.loads(subprocess.check_output(command))
        else:
            figures = server.bench("--data", args.prompts, "--num-prompts", requests, *load)
        figures["resident_gb"] = server.largest_resident_bytes() / 1e9
        figures["start_s"] = server.start_seconds
        return figures


def print_medians(results: Mapping[str, list[list[float]]], columns: list[str]) -> None:
    print("| Server |", " | ".join(columns), "|\n|" + " --- |" * (1 + len(columns)))
    for name, runs in results.items():
        medians = [statistics.median(column) for column in zip(*runs, strict=True)]
        print(f"| {name} |", " | ".join(f"{median:.4g}" for median in medians), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(contenders(Path())))
    parser.add_argument("--prompts", required=True, help="Spec-Bench's question.jsonl, or its like")
    parser.add_argument(
        "--llama-server",
        default="llama-server",
        help="a build of it for this machine",
    )
    parser.add_argument(
        "--ggufs",
        type=Path,
        default=Path(),
        help="a folder with 135M.gguf, 360M.gguf and 1.7B.gguf, in 16 bits",
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--client",
        help="a script to use in place of `pdspec bench`; it prints one line of JSON",
    )
    args = parser.parse_args()

    results = defaultdict(list)
    for _ in range(args.runs):
        for name in args.names:
            peer = args.llama_server if "llama" in name else None
            figures = measure(contenders(args.ggufs)[name], peer, args)
            results[name].append([figures[column] for column in COLUMNS])
            print(name, *(f"{figures[column]:.2f}" for column in COLUMNS), file=sys.stderr, flush=True)
    print_medians(results, COLUMNS)


if __name__ == "__main__":
    main()
