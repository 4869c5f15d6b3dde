"""The figures of a run, and their table."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from pdspec.bench.load import Result
from pdspec.bench.prompts import last_number

Figures = dict[str, Any]


def summarise(results: Sequence[Result], seconds: float, ttft_limit_ms: float, tpot_limit_ms: float) -> Figures:
    """A figure that cannot be had is None. Goodput counts the requests that met both limits."""
    done = [result for result in results if not result.error]
    with_text = [result for result in done if result.chunk_times]

    ttfts_ms = []  # time to first token
    tpots_ms = []  # time per output token, after the first
    gaps_ms = []  # between chunks
    decode_seconds = 0.0
    good = 0
    for result in with_text:
        times = result.chunk_times
        decoding = times[-1] - times[0]
        ttft_ms = 1e3 * (times[0] - result.sent)
        tpot_ms = 1e3 * decoding / max(result.tokens - 1, 1)
        ttfts_ms.append(ttft_ms)
        tpots_ms.append(tpot_ms)
        gaps_ms += [1e3 * (later - earlier) for earlier, later in pairwise(times)]
        decode_seconds += decoding
        if ttft_ms <= ttft_limit_ms and tpot_ms <= tpot_limit_ms:
            good += 1

    decode_tokens = sum(result.tokens - 1 for result in with_text)
    timed_prompt_tokens = sum(result.prompt_tokens for result in with_text)
    prompt_tokens = sum(result.prompt_tokens for result in done)
    cached_tokens = sum(result.cached_tokens for result in done)
    return {
        "requests": len(results),
        "failed": len(results) - len(done),
        "output_tok_s": sum(result.tokens for result in done) / seconds,
        "goodput_req_s": good / seconds,
        "decode_tok_s_per_request": _ratio(decode_tokens, decode_seconds),
        "prompt_tok_s_per_request": _ratio(1e3 * timed_prompt_tokens, sum(ttfts_ms)),
        **{f"ttft_p{p}_ms": _percentile(ttfts_ms, p) for p in (50, 99)},
        **{f"tpot_p{p}_ms": _percentile(tpots_ms, p) for p in (50, 99)},
        **{f"gap_p{p}_ms": _percentile(gaps_ms, p) for p in (50, 90, 99)},
        "cached_share": _ratio(cached_tokens, prompt_tokens),
        "tokens_a_step": _acceptance_length(done),
        "accuracy": _accuracy(results),
    }


def table(runs: Sequence[Figures]) -> str:
    """One column for each run."""
    names = [name for name in runs[0] if any(run[name] is not None for run in runs)]
    cells = [[name, *(_format(run[name]) for run in runs)] for name in names]
    name_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = []
    for name, *values in cells:
        lines.append("  ".join([name.ljust(name_width), *map(str.rjust, values, widths)]))
    return "\n".join(lines)


def _acceptance_length(results: Sequence[Result]) -> float | None:
    counted = [result for result in results if result.steps]
    tokens = sum(result.tokens - 1 for result in counted)
    steps = sum(result.steps or 0 for result in counted)
    return _ratio(tokens, steps)


def _accuracy(results: Sequence[Result]) -> float | None:
    graded = [result for result in results if result.prompt.answer is not None]
    correct = [result for result in graded if last_number(result.text) == result.prompt.answer]
    return _ratio(len(correct), len(graded))


def _ratio(over: float, under: float) -> float | None:
    return over / under if under else None


def _percentile(values: Sequence[float], percent: int) -> float | None:
    if not values:
        return None
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def _format(value: object) -> str:
    if value is None:
        return "-"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.2f}" if value < 100 else f"{value:.0f}"
