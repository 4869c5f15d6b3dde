"""Measures this checkout and another in turns, and says whether this one is slower."""

import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

TOLERANCE = 0.05


class Checkout:
    """A clone of pdspec, the Python that it is installed in, and its figures so far."""

    def __init__(self, folder: Path, python: Path) -> None:
        if not python.exists():
            raise SystemExit(f"{python} does not exist; run `make setup` in {folder}")
        self.folder = folder.resolve()
        # Without -P, either Python would import the package in the working directory.
        self.python = [str(python), "-P"]
        imported = _output(*self.python, "-c", "import pdspec; print(pdspec.__file__)")
        if Path(imported).resolve().parent.parent != self.folder:
            raise SystemExit(f"{python} imports {imported}, and not the package in {folder}")
        self.name = _output("git", "-C", str(folder), "describe", "--always", "--dirty")
        self.figures: defaultdict[str, list[float]] = defaultdict(list)

    @classmethod
    def this(cls) -> "Checkout":
        return cls(Path(__file__).parent.parent, Path(sys.executable))

    @classmethod
    def at(cls, folder: Path) -> "Checkout":
        return cls(folder, folder.absolute() / ".venv/bin/python")


class Comparison(NamedTuple):
    """One figure, in the other checkout and in this one."""

    before: float  # the median of the other checkout's runs
    after: float
    spread: float  # the range of the other checkout's runs, over their median

    @classmethod
    def of(cls, before: Sequence[float], after: Sequence[float]) -> "Comparison":
        median = statistics.median(before)
        spread = (max(before) - min(before)) / median
        return cls(median, statistics.median(after), spread)

    @property
    def ratio(self) -> float:
        return self.after / self.before

    def no_slower(self, higher_is_better: bool) -> bool:
        margin = max(TOLERANCE, self.spread)
        if higher_is_better:
            return self.ratio >= 1 - margin
        return self.ratio <= 1 + margin


def take_turns(
    ours: Checkout,
    theirs: Checkout,
    measure: Callable[[Checkout], Mapping[str, float]],
    runs: int,
) -> None:
    """The order is reversed after each round, so that a drift in the machine's speed favours neither."""
    order = [theirs, ours]
    for _ in range(runs):
        for checkout in order:
            figures = measure(checkout)
            for name, value in figures.items():
                checkout.figures[name].append(value)
            cells = [f"{name} {value:.2f}" for name, value in figures.items()]
            print(checkout.name, *cells, sep="; ", file=sys.stderr, flush=True)
        order.reverse()


def report(title: str, ours: Checkout, theirs: Checkout, higher_is_better: bool) -> bool:
    """Prints a table, and returns whether ours is no slower in every figure."""
    print(f"| {title} | {theirs.name} | Its spread | {ours.name} | Ratio | No slower |")
    print("|" + " --- |" * 6)
    verdicts = []
    for name, runs in theirs.figures.items():
        comparison = Comparison.of(runs, ours.figures[name])
        no_slower = comparison.no_slower(higher_is_better)
        verdicts.append(no_slower)
        cells = [
            name,
            f"{comparison.before:.2f}",
            f"{comparison.spread:.1%}",
            f"{comparison.after:.2f}",
            f"{comparison.ratio:.3f}",
            "yes" if no_slower else "no",
        ]
        print("|", " | ".join(cells), "|")
    return all(verdicts)


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()
