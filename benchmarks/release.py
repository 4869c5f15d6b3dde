"""This checkout against another commit's: `pdspec up` with default flags, in turns.

Each run has a fresh cluster, which this checkout's `pdspec bench` drives over HTTP. The exit
status is 1 if this checkout is slower on any workload, by more than 5% and by more than the
other's own spread.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import compare, servers
from benchmarks.compare import Checkout
from pdspec.core.config import ModelSource
from pdspec.launch.flags import DEFAULT_MODEL
from pdspec.loader import hub


class Workload(NamedTuple):
    figure: str  # of `pdspec bench`, in tokens a second
    flags: str


WARM_UP = "--num-prompts 1 --prompt-words 64 --max-tokens 8"
WORKLOADS = {
    "Decode": Workload(
        "decode_tok_s_per_request",
        "--num-prompts 4 --prompt-words 16 --max-tokens 80",
    ),
    "Prompts": Workload(
        "prompt_tok_s_per_request",
        "--num-prompts 4 --prompt-words 512 --max-tokens 2",
    ),
    "8 at once": Workload(
        "output_tok_s",
        "--num-prompts 8 --concurrency 8 --prompt-words 32 --max-tokens 64",
    ),
}


def measure(checkout: Checkout, model: Path, cache: Path) -> dict[str, float]:
    command = [*checkout.python, "-m", "pdspec", "up", "--model", str(model)]
    environment = {"XDG_CACHE_HOME": str(cache)}
    figures = {}
    # /ready can succeed before the prefill worker has joined.
    with servers.start(command, says="pdspec is serving", environment=environment) as server:
        print(f"{checkout.name} started in {server.start_seconds:.0f} s", file=sys.stderr)
        server.bench(*WARM_UP.split())
        # Each workload has its own seed, so that no prompt is cached.
        for seed, (name, workload) in enumerate(WORKLOADS.items(), 1):
            run = server.bench(*workload.flags.split(), "--ignore-eos", f"--seed={seed}")
            figures[name] = run[workload.figure]
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--against", type=Path, required=True, metavar="PATH", help="a checkout with its own .venv")
    add("--model", default=DEFAULT_MODEL, help="(default: %(default)s)")
    add("--runs", type=int, default=3, help="of each checkout (default: %(default)s)")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    ours = Checkout.this()
    theirs = Checkout.at(args.against)
    source = ModelSource(args.model)
    hub.fetch(source, hub.CONFIG_FILES + hub.TEXT_FILES)
    model = hub.fetch_weights(source)
    with tempfile.TemporaryDirectory() as folder:
        # One commit's step costs would not describe the other's steps.
        caches = {ours: Path(folder, "ours"), theirs: Path(folder, "theirs")}
        compare.take_turns(ours, theirs, lambda each: measure(each, model, caches[each]), args.runs)
    no_slower = compare.report("Tokens a second", ours, theirs, higher_is_better=True)
    return 0 if no_slower else 1


if __name__ == "__main__":
    sys.exit(main())
