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
from pdspec.bench.load import Endpoint
from pdspec.core.errors import ConfigError, PdspecError
from pdspec.launch.settings import api_key


def run(args: Namespace, argv: list[str]) -> None:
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
        print(f"--num-prompts is {args.num_prompts}, so --concurrency {most} is never reached", file=sys.stderr)
    runs = asyncio.run(_measure(args))
    print(report.table(runs))
    if args.output:
        settings = {name: value for name, value in vars(args).items() if name != "api_key"}
        Path(args.output).write_text(json.dumps({"settings": settings, "runs": runs}, indent=2) + "\n")
    if args.plot:
        report.plot(runs, Path(args.plot))
    if failed := sum(figures["failed"] for figures in runs):
        raise PdspecError(f"{failed} requests failed")


async def _measure(args: Namespace) -> list[report.Figures]:
    loads = args.rate or args.concurrency
    count = args.num_prompts * len(loads)
    source = (
        prompts.read(Path(args.data))
        if args.data
        else prompts.synthetic(
            args.synthetic, count, args.prompt_words, args.seed, args.random_range_ratio, args.max_tokens
        )
    )
    if count > len(source):
        print(
            f"{args.data} has {len(source)} prompts, so some repeat, and a server may have cached them", file=sys.stderr
        )
    options = {"model": args.model, "max_tokens": args.max_tokens, "temperature": args.temperature}
    headers = {"Authorization": f"Bearer {key}"} if (key := api_key(args)) else {}
    connector, timeout, runs = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None, sock_read=900), []
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as http:
        for given in args.url:
            name, url = given.split("=", 1) if re.match(r"[^:/=]+=", given) else (given, given)
            endpoint, unused = (
                Endpoint(http, url, options | ({"ignore_eos": True} if args.ignore_eos else {})),
                cycle(source),
            )
            await endpoint.prepare()
            for load in loads:  # each has prompts of its own, so that none is helped by the last one's caches
                own, label = list(islice(unused, args.num_prompts)), f"{load:g}/s" if args.rate else f"{load} at once"
                with tqdm(
                    total=len(own), desc=f"{name}, {label}", unit="request", leave=False, mininterval=1
                ) as progress:
                    began = time.perf_counter()
                    sending = (
                        endpoint.at_rate(own, load, args.seed, progress.update)
                        if args.rate
                        else endpoint.at_concurrency(own, load, progress.update)
                    )
                    results = await sending
                figures = report.summarise(results, time.perf_counter() - began, args.ttft_limit, args.tpot_limit)
                runs.append({"endpoint": name, "load": label} | figures)
                for error in {result.error for result in results if result.error}:
                    print(f"{name}: {error}", file=sys.stderr)
    return runs
