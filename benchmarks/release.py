"""This checkout against another commit's: `pdspec up` with default flags, a fresh cluster for each run, in turns.

Both are driven by this checkout's `pdspec bench`. The exit status is 1 if this checkout is slower at any work, by
more than 5% and by more than the other's own spread.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks import servers
from pdspec.core.config import ModelSource
from pdspec.launch.flags import DEFAULT_MODEL
from pdspec.loader import hub

TOLERANCE = 0.05


class Work(NamedTuple):
    figure: str  # of `pdspec bench`, in tokens a second
    flags: str


WARM_UP = "--num-prompts 1 --prompt-words 64 --max-tokens 8"
WORKS = {
    "Decode": Work("decode_tok_s_per_request", "--num-prompts 4 --prompt-words 16 --max-tokens 80"),
    "Prompts": Work("prompt_tok_s_per_request", "--num-prompts 4 --prompt-words 512 --max-tokens 2"),
    "8 at once": Work("output_tok_s", "--num-prompts 8 --concurrency 8 --prompt-words 32 --max-tokens 64"),
}


class Checkout:
    def __init__(self, folder: Path, python: Path, cache: Path) -> None:
        """Each has its own `cache` of step costs, since another commit's would not describe its steps."""
        self._python = [str(python), "-P"]  # without -P, both would import the package in the working directory
        self._environment = {"XDG_CACHE_HOME": str(cache)}
        self.figures: defaultdict[str, list[float]] = defaultdict(list)
        if not python.exists():
            raise SystemExit(f"{python} does not exist; run `make setup` in {folder}")
        imported = _output(*self._python, "-c", "import pdspec; print(pdspec.__file__)")
        if Path(imported).resolve().parent.parent != folder.resolve():
            raise SystemExit(f"{python} imports {imported}, and not the package in {folder}")
        self.name = _output("git", "-C", str(folder), "describe", "--always", "--dirty")

    def measure(self, model: Path) -> None:
        command = [*self._python, "-m", "pdspec", "up", "--model", str(model)]
        # /ready can answer before the prefill worker has joined.
        with servers.start(command, says="pdspec is serving", environment=self._environment) as server:
            server.bench(*WARM_UP.split())
            for seed, (name, work) in enumerate(WORKS.items(), 1):  # a seed each, so that no prompt is cached
                figures = server.bench(*work.flags.split(), "--ignore-eos", f"--seed={seed}")
                self.figures[name].append(figures[work.figure])
        latest = (f"{name} {runs[-1]:.1f}" for name, runs in self.figures.items())
        print(self.name, *latest, f"start {server.start_seconds:.0f} s", sep=", ", file=sys.stderr, flush=True)


def report(ours: Checkout, theirs: Checkout) -> bool:
    """Whether ours is no slower at any work."""
    print(f"| Tokens a second | {theirs.name} | Its spread | {ours.name} | Ratio | No slower |")
    print("|" + " --- |" * 6)
    verdicts = []
    for name, runs in theirs.figures.items():
        before = statistics.median(runs)
        after = statistics.median(ours.figures[name])
        spread = (max(runs) - min(runs)) / before
        ratio = after / before
        verdicts.append(ratio >= 1 - max(TOLERANCE, spread))
        verdict = "yes" if verdicts[-1] else "no"
        print(f"| {name} | {before:.1f} | {spread:.1%} | {after:.1f} | {ratio:.3f} | {verdict} |")
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, required=True, metavar="PATH", help="a checkout with its own .venv")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="(default: %(default)s)")
    parser.add_argument("--runs", type=int, default=3, help="of each checkout (default: %(default)s)")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    with tempfile.TemporaryDirectory() as caches:
        ours = Checkout(Path(__file__).parent.parent, Path(sys.executable), Path(caches, "ours"))
        theirs = Checkout(args.against, args.against.absolute() / ".venv/bin/python", Path(caches, "theirs"))
        source = ModelSource(args.model)
        hub.fetch(source, hub.CONFIG_FILES + hub.TEXT_FILES)
        model = hub.fetch_weights(source)
        turns = [theirs, ours]
        for _ in range(args.runs):
            for checkout in turns:
                checkout.measure(model)
            turns.reverse()  # so that a drift in the machine's speed favours neither
    return 0 if report(ours, theirs) else 1


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


if __name__ == "__main__":
    sys.exit(main())
