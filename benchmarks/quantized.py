"""Quantised pdspec beside ik_llama.cpp and llama.cpp: they take turns, with a fresh server for each run."""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.kernels import build_limits
from benchmarks.serving import SMOL, Contender, measure, print_medians
from pdspec.kernels.reference import ReferenceKernels
from pdspec.launch.flags import serve_parser
from pdspec.launch.settings import engine_config
from pdspec.runner.sizes import Sizes

SHARES = ["of_best_bandwidth", "of_median_bandwidth"]
COLUMNS = ["decode_tok_s_per_request", "prompt_tok_s_per_request", "output_tok_s", *SHARES, "start_s"]
GGUF_NAMES = {"int4": "Q4_0", "int8": "Q8_0"}
IK_NGRAM = "--spec-type ngram-simple:n_max=4,ngram_size_n=2,ngram_size_m=4"
IK_DRAFT = "--spec-type draft:n_max=3"
LLAMA_NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"


def contenders(size: str, ggufs: Path) -> dict[str, Contender]:
    ours = f"--threads 2 --model {SMOL.format(size)}"
    plain = "--speculative-algorithm NONE"
    alone = {
        "bf16": f"serve {ours} {plain}",
        "self-draft": f"serve {ours} --speculative-draft-model-quantization int4",
        "int4-up": f"up {ours} --quantization int4",
    }
    eight = {
        "eight-int4": f"serve {ours} --quantization int4",
        "eight-int4-split": f"up {ours} --quantization int4",
    }
    for name, gguf in GGUF_NAMES.items():
        theirs = f"-t 2 --jinja -m {ggufs}/{size}-{gguf}.gguf"
        alone[name] = f"serve {ours} {plain} --quantization {name}"
        alone[f"{name}-split"] = f"up {ours} {plain} --quantization {name}"
        alone[f"ik-{gguf}"] = f"{theirs} -c 4096 -np 1 -rtr"
        alone[f"ik-{gguf}-ngram"] = f"{theirs} -c 4096 -np 1 -rtr {IK_NGRAM}"
        alone[f"ik-{gguf}-draft"] = f"{theirs} -c 4096 -np 1 -rtr -md {ggufs}/135M-{gguf}.gguf {IK_DRAFT}"
        alone[f"llama-{gguf}"] = f"{theirs} -c 4096 -np 1"
        alone[f"llama-{gguf}-ngram"] = f"{theirs} -c 4096 -np 1 {LLAMA_NGRAM}"
        eight[f"eight-ik-{gguf}"] = f"{theirs} -c 16384 -np 8 -rtr"
        eight[f"eight-llama-{gguf}"] = f"{theirs} -c 16384 -np 8"

    requests, max_tokens = (6, 96) if size == "1.7B" else (12, 128)
    found = {name: Contender(command, requests, 1, max_tokens) for name, command in alone.items()}
    return found | {name: Contender(command, max(requests, 8), 8, max_tokens) for name, command in eight.items()}


def bytes_per_token(command: str) -> int:
    """The weights that one token reads: all but the experts that it does not wake. The model's head is tied."""
    config = engine_config(serve_parser().parse_args(command.split()[1:]), "null")
    sizes = Sizes.read(config, ReferenceKernels("meta"))
    if not (moe := sizes.target.moe):
        return sizes.weight_bytes
    (experts,) = sizes.experts()
    expert_bytes = experts.gate_up.bytes_in(sizes.dtype) + experts.down.bytes_in(sizes.dtype)
    idle = (moe.routing.experts - moe.routing.top_k) * (sizes.target.layers - len(moe.dense_layers))
    return sizes.weight_bytes - idle * expert_bytes


def race_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--prompts", required=True, help="Spec-Bench's question.jsonl, or its like")
    parser.add_argument("--ik-server", help="ik_llama.cpp's llama-server, built for this machine")
    parser.add_argument("--llama-server", help="llama.cpp's")
    parser.add_argument("--ggufs", type=Path, default=Path(), help="a folder with files such as 360M-Q4_0.gguf")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--client", help="a script to use in place of `pdspec bench`; it prints one line of JSON")
    return parser


def race(known: dict[str, Contender], args: argparse.Namespace) -> None:
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        limits = build_limits(Path(folder))
        for _ in range(args.runs):
            for name in args.names:
                peer = None
                if "ik-" in name or "llama-" in name:
                    peer = args.ik_server if "ik-" in name else args.llama_server
                    if not peer:
                        raise SystemExit(f"{name} needs the path of its server")
                figures = measure(known[name], peer, args)
                figures |= dict.fromkeys(SHARES, float("nan"))
                if name in ("bf16", *GGUF_NAMES):  # these have no speculation
                    best, _, median = map(float, subprocess.check_output([limits, "2"]).split())
                    read = figures["decode_tok_s_per_request"] * bytes_per_token(known[name].command)
                    figures |= dict(zip(SHARES, (read / best, read / median), strict=True))
                results[name].append([figures[column] for column in COLUMNS])
                print(name, *(f"{figures[column]:.2f}" for column in COLUMNS), file=sys.stderr, flush=True)

    print_medians(results, COLUMNS)


def main() -> None:
    parser = race_parser(__doc__)
    parser.add_argument("size", choices=["135M", "360M", "1.7B"], help="of SmolLM2")
    parser.add_argument("names", nargs="+", choices=list(contenders("", Path())))
    args = parser.parse_args()
    race(contenders(args.size, args.ggufs), args)


if __name__ == "__main__":
    main()
