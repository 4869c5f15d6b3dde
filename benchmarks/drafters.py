"""Draft models against each other, on held-out questions through the split.

`acceptance` gives the tokens a step of fixed trees. `speed` gives one request's decode speed under
the budget. Its servers all stay up, and take turns a question at a time, so that the machine's
noise hits all alike. Other flags go to `pdspec up`.
"""

import argparse
import asyncio
import contextlib
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp

from benchmarks import servers
from benchmarks.drafts import DraftFolder, read_draft
from pdspec.bench import prompts, report
from pdspec.bench.load import Endpoint, Result

_NODES = 16
_FIXED = "--no-speculative-adaptive"
_NO_LIMIT = float("inf")

Results = dict[str, list[Result]]


class Trial:
    def __init__(self, args: argparse.Namespace, flags: list[str]) -> None:
        self._command = [*servers.PDSPEC, "up", "--model", args.model, "--max-total-tokens", "4096", *flags]
        self._questions = prompts.read(args.data, args.warm_up + args.questions)
        self._warm_up = args.warm_up
        self._options = {"max_tokens": args.max_tokens, "temperature": args.temperature}

    def acceptance_length(self, flags: list[str]) -> float:
        """On a new server, whose n-grams have seen only the earlier questions."""
        with servers.start([*self._command, _FIXED, *flags]) as server:
            (results,) = asyncio.run(self._ask({"": server.url}, lambda results: None)).values()
        return _figure(results, "tokens_a_step")

    def in_turns(self, flags: Mapping[str, list[str]], on_round: Callable[[Results], None]) -> Results:
        """Each server's results. They start one by one, as each times its steps."""
        with contextlib.ExitStack() as stack:
            urls = {}
            for name, own in flags.items():
                server = stack.enter_context(servers.start([*self._command, *own]))
                urls[name] = server.url
                print(f"{name} started in {server.start_seconds:.0f} s", flush=True)
            return asyncio.run(self._ask(urls, on_round))

    async def _ask(self, urls: Mapping[str, str], on_round: Callable[[Results], None]) -> Results:
        results: Results = {name: [] for name in urls}
        async with aiohttp.ClientSession() as http:
            endpoints = [(name, Endpoint(http, url, self._options)) for name, url in urls.items()]
            for _, endpoint in endpoints:
                await endpoint.prepare()
            for number, question in enumerate(self._questions):
                first = number % len(endpoints)
                for name, endpoint in endpoints[first:] + endpoints[:first]:
                    result = await endpoint.send(question)
                    if result.error:
                        raise SystemExit(f"{urls[name]} failed a request: {result.error}")
                    if number >= self._warm_up:
                        results[name].append(result)
                if number >= self._warm_up:
                    on_round(results)
        return results


def acceptance(trial: Trial, drafts: list[DraftFolder], jobs: int) -> None:
    """Fixed trees do not depend on timing, so `jobs` servers may run at once."""
    nodes = ["--speculative-num-draft-tokens", str(_NODES)]
    with ThreadPoolExecutor(jobs) as pool:
        ngram = pool.submit(trial.acceptance_length, ["--speculative-algorithm", "NGRAM", *nodes])
        rows = []
        for draft in drafts:
            steps = ["--speculative-num-steps", str(draft.depth)]
            chain = ["--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", str(1 + draft.depth)]
            tree = ["--speculative-eagle-topk", "4", *nodes]
            variants = draft.flags() + chain, draft.flags() + tree, draft.flags(fused=True) + tree
            rows.append([pool.submit(trial.acceptance_length, flags + steps) for flags in variants])

        tree_of = f"Tree of {_NODES}"
        _print_header("Draft", "Depth", "Chain", tree_of, "Tree / chain", "NGRAM", "Fused", "Fused / the better")
        for draft, row in zip(drafts, rows, strict=True):
            as_chain, as_tree, fused = (each.result() for each in row)
            better = max(as_tree, ngram.result())
            figures = as_chain, as_tree, as_tree / as_chain, ngram.result(), fused, fused / better
            _print_row(draft.name, str(draft.depth), *(f"{figure:.2f}" for figure in figures))


def speed(trial: Trial, drafts: list[DraftFolder]) -> None:
    flags = {name: ["--speculative-algorithm", name] for name in ("NONE", "NGRAM")}
    for draft in drafts:
        flags[draft.name] = draft.flags()
        flags[f"{draft.name},NGRAM"] = draft.flags(fused=True)

    def show_latest(results: Results) -> None:
        latest = (f"{name} {_decode_speed(own[-1:]):.0f}" for name, own in results.items())
        print(f"Question {len(results['NONE'])}, tokens/s:", "; ".join(latest), flush=True)

    results = trial.in_turns(flags, show_latest)
    plain = results["NONE"]
    _print_header("Drafter", "Decode tokens/s", "x NONE", "Median by question", "Tokens a step")
    for name, own in results.items():
        rate = _decode_speed(own)
        pairs = zip(own, plain, strict=True)
        ratios = [_decode_speed([ours]) / _decode_speed([theirs]) for ours, theirs in pairs]
        by_question = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        tokens_a_step = _figure(own, "tokens_a_step")
        _print_row(name, f"{rate:.0f}", f"{rate / _decode_speed(plain):.2f}", by_question, f"{tokens_a_step:.2f}")


def _figure(results: list[Result], name: str) -> float:
    """NaN for responses that are too short to have it."""
    figure: float | None = report.summarise(results, 1.0, _NO_LIMIT, _NO_LIMIT)[name]
    return figure or float("nan")


def _decode_speed(results: list[Result]) -> float:
    return _figure(results, "decode_tok_s_per_request")


def _print_header(*columns: str) -> None:
    _print_row(*columns)
    _print_row(*["---"] * len(columns))


def _print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--drafts", type=Path, nargs="+", required=True, metavar="FOLDER")
    parser.add_argument("--data", type=Path, required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=["acceptance", "speed"], default=["acceptance", "speed"])
    parser.add_argument("--questions", type=int, default=16, help="(default: %(default)s)")
    parser.add_argument("--warm-up", type=int, default=1, help="further questions, not counted (default: %(default)s)")
    parser.add_argument("--max-tokens", type=int, default=128, help="(default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--jobs", type=int, default=1, help="servers at once, for `acceptance` (default: %(default)s)")
    args, flags = parser.parse_known_args()
    if min(args.questions, args.jobs, args.max_tokens) < 1 or args.warm_up < 0:
        parser.error("--questions, --jobs and --max-tokens must be at least 1, and --warm-up at least 0")

    drafts = [read_draft(folder, args.model, flags) for folder in args.drafts]
    trial = Trial(args, flags)
    if "acceptance" in args.parts:
        acceptance(trial, drafts, args.jobs)
    if "speed" in args.parts:
        speed(trial, drafts)


if __name__ == "__main__":
    main()
