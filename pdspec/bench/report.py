"""The figures of a run, as a table and as a plot."""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from pdspec.bench.load import Result
from pdspec.bench.prompts import last_number

Figures = dict[str, Any]


def summarise(results: Sequence[Result], seconds: float, first_limit_ms: float, each_limit_ms: float) -> Figures:
    """A figure that cannot be had is None. Goodput counts the requests that met both limits."""
    done = [result for result in results if not result.error]
    spoken = [result for result in done if result.arrivals]
    first = [1e3 * (r.arrivals[0] - r.sent) for r in spoken]
    each = [1e3 * (r.arrivals[-1] - r.arrivals[0]) / max(r.tokens - 1, 1) for r in spoken]
    gaps = [1e3 * (later - earlier) for r in spoken for earlier, later in pairwise(r.arrivals)]
    stepped, graded = [r for r in done if r.steps], [r for r in results if r.prompt.answer is not None]
    return {
        "requests": len(results),
        "failed": len(results) - len(done),
        "output_tok_s": sum(r.tokens for r in done) / seconds,
        "goodput_req_s": sum(a <= first_limit_ms and b <= each_limit_ms for a, b in zip(first, each, strict=True))
        / seconds,
        "decode_tok_s_per_request": _ratio(
            sum(r.tokens - 1 for r in spoken), sum(r.arrivals[-1] - r.arrivals[0] for r in spoken)
        ),
        "prompt_tok_s_per_request": _ratio(1e3 * sum(r.prompt_tokens for r in spoken), sum(first)),
        **{f"ttft_p{p}_ms": _percentile(first, p) for p in (50, 99)},
        **{f"tpot_p{p}_ms": _percentile(each, p) for p in (50, 99)},
        **{f"gap_p{p}_ms": _percentile(gaps, p) for p in (50, 90, 99)},
        "cached_share": _ratio(sum(r.cached_tokens for r in done), sum(r.prompt_tokens for r in done)),
        "tokens_a_step": _ratio(sum(r.tokens - 1 for r in stepped), sum(r.steps or 0 for r in stepped)),
        "accuracy": _ratio(sum(last_number(r.text) == r.prompt.answer for r in graded), len(graded)),
    }


def table(runs: Sequence[Figures]) -> str:
    """One column for each run."""
    names = [name for name in runs[0] if any(run[name] is not None for run in runs)]
    cells = [[name, *(_format(run[name]) for run in runs)] for name in names]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)


def plot(runs: Sequence[Figures], path: Path) -> None:
    """Latency against throughput, with a line for each endpoint and a point for each load."""
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    panels = {"tpot_p50_ms": "median time per token (ms)", "ttft_p50_ms": "median time to first token (ms)"}
    for axes, (name, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for endpoint in dict.fromkeys(run["endpoint"] for run in runs):
            own = [run for run in runs if run["endpoint"] == endpoint and run[name] is not None]
            axes.plot([run["output_tok_s"] for run in own], [run[name] for run in own], "o-", label=endpoint)
            for run in own:
                axes.annotate(run["load"], (run["output_tok_s"], run[name]), (4, 4), textcoords="offset points", size=8)
        axes.set(xlabel="output tokens a second", ylabel=label, xlim=(0, None), ylim=(0, None))
        axes.legend()
    figure.savefig(path)


def _ratio(over: float, under: float) -> float | None:
    return over / under if under else None


def _percentile(values: Sequence[float], percent: int) -> float | None:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1] if values else None


def _format(value: object) -> str:
    return "-" if value is None else f"{value:.{2 if value < 100 else 0}f}" if isinstance(value, float) else str(value)
