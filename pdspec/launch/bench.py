"""`pdspec bench`."""

import asyncio
import importlib.util
import json
import re
import sys
import time
from argparse import Namespace
from itertools import cycle, islice
from pathlib import Path

import aiohttp
from tqdm import tqdm

from pdspec.bench import prompts, report
from pdspec.bench.client import key_headers
from pdspec.bench.load import Endpoint, Result
from pdspec.core.errors import ConfigError, PdspecError
from pdspec.launch.settings import api_key


def run(args: Namespace, argv: list[str]) -> None:
    _check_flags(args)
    runs = asyncio.run(_measure(args))
    print(report.table(runs))
    if args.output:
        settings = {name: value for name, value in vars(args).items() if name != "api_key"}
        content = json.dumps({"settings": settings, "runs": runs}, indent=2)
        Path(args.output).write_text(content + "\n")
    if args.plot:
        from pdspec.bench import plot  # matplotlib is an extra

        plot.draw(runs).savefig(args.plot)
    if failed := sum(figures["failed"] for figures in runs):
        raise PdspecError(f"{failed} requests failed")


def _check_flags(args: Namespace) -> None:
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs an extra: pip install 'pdspec[plots]'")
    if args.plot and Path(args.plot).suffix not in (".png", ".svg", ".pdf"):
        raise ConfigError("--plot writes a .png, .svg or .pdf file")
    for file in filter(None, (args.output, args.plot)):
        if not Path(file).parent.is_dir() or Path(file).is_dir():
            raise ConfigError(f"cannot write {file}: it is a folder, or its folder does not exist")
    if args.data and args.random_range_ratio != 1:
        raise ConfigError("--random-range-ratio is for synthetic prompts, and cannot go with --data")
    if not args.rate and (most := max(args.concurrency)) > args.num_prompts:
        _warn(f"--num-prompts is {args.num_prompts}, so --concurrency {most} is never reached")


async def _measure(args: Namespace) -> list[report.Figures]:
    loads = args.rate or args.concurrency
    all_prompts = _prompts(args, args.num_prompts * len(loads))
    options = {"model": args.model, "max_tokens": args.max_tokens, "temperature": args.temperature}
    if args.ignore_eos:
        options["ignore_eos"] = True

    runs = []
    async with _session(args) as http:
        endpoints = [(name, Endpoint(http, url, options)) for name, url in map(_name_and_url, args.url)]
        for _, endpoint in endpoints:  # all of them first, or a fault in the last would lose the others' figures
            await endpoint.check()
        for name, endpoint in endpoints:
            await endpoint.prepare()
            # Each load has prompts of its own, so that none is helped by the last one's caches.
            unused = cycle(all_prompts)
            for load in loads:
                own = list(islice(unused, args.num_prompts))
                label = f"{load:g}/s" if args.rate else f"{load} at once"
                results, seconds = await _send(args, endpoint, own, load, f"{name}, {label}")
                figures = report.summarise(results, seconds, args.ttft_limit, args.tpot_limit)
                runs.append({"endpoint": name, "load": label} | figures)
                for error in {result.error for result in results if result.error}:
                    _warn(f"{name}: {error}")
    return runs


def _prompts(args: Namespace, count: int) -> list[prompts.Prompt]:
    if not args.data:
        return prompts.synthetic(
            args.synthetic, count, args.prompt_words, args.seed, args.random_range_ratio, args.max_tokens
        )
    found = prompts.read(Path(args.data), count)
    if len(found) < count:
        _warn(f"{args.data} has {len(found)} prompts, so some repeat, and a server may have cached them")
    return found


def _session(args: Namespace) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=key_headers(api_key(args)),
        timeout=aiohttp.ClientTimeout(total=None, sock_read=900),
    )


def _name_and_url(given: str) -> tuple[str, str]:
    """From NAME=URL, or a bare URL, which is then its own name."""
    if not re.match(r"[^:/=]+=", given):
        return given, given
    name, url = given.split("=", 1)
    return name, url


async def _send(
    args: Namespace, endpoint: Endpoint, requests: list[prompts.Prompt], load: float, title: str
) -> tuple[list[Result], float]:
    """Returns the results, and the seconds that they took."""
    with tqdm(total=len(requests), desc=title, unit="request", leave=False, mininterval=1) as progress:
        began = time.perf_counter()
        if args.rate:
            results = await endpoint.at_rate(requests, load, args.seed, progress.update)
        else:
            results = await endpoint.at_concurrency(requests, int(load), progress.update)
        return results, time.perf_counter() - began


def _warn(message: str) -> None:
    print(message, file=sys.stderr)
