"""One balancer in front of a stand-in worker: events a second in each dialect, and processor time for each.

The stand-in is a real gRPC service whose engine is a timer. Each step gives each of 256 streams one
token, and each token reaches its client as an event of its own: a balancer's worst case.
The exit status is 1 if a dialect falls below 0.9 of chat's rate, or chat is slower than in the other checkout.
"""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import uvloop
from aiohttp import web

from benchmarks import servers
from benchmarks.compare import Checkout, Comparison
from pdspec.core import messages as m
from pdspec.core.config import ModelSource, Security
from pdspec.core.worker import PROTOCOL_VERSION, Fingerprint, WorkerInfo
from pdspec.launch.flags import DEFAULT_MODEL
from pdspec.launch.http import bind, url_of
from pdspec.loader.tokenizer import load_text_assets
from pdspec.worker.service import WorkerService

STREAMS = 256
TOKENS = 1200  # in each stream
OFFERED = 14_000  # tokens a second
LEAST_SHARE = 0.9  # of chat's rate

_MESSAGES = [{"role": "user", "content": "Hi"}]
DIALECTS = {
    "chat": ("/v1/chat/completions", {"messages": _MESSAGES, "max_tokens": TOKENS, "stop": ["STOP"]}),
    "Responses": ("/v1/responses", {"input": _MESSAGES, "max_output_tokens": TOKENS, "stop": ["STOP"]}),
    "Messages": ("/v1/messages", {"messages": _MESSAGES, "max_tokens": TOKENS, "stop_sequences": ["STOP"]}),
}


class Figures(NamedTuple):
    early_rate: float  # events a second, early in the streams
    early_microseconds: float  # of the balancer's processor, for each event
    late_rate: float
    late_microseconds: float


class StandIn:
    def __init__(self, offered: int) -> None:
        self._step_seconds = STREAMS / offered
        fingerprint = Fingerprint(PROTOCOL_VERSION, "", "", "", "", 16, "", "", "", "")
        self.info = WorkerInfo(
            role="decode",
            launch_role="decode",
            fingerprint=fingerprint,
            endpoint=m.Endpoint("", "", "0", b""),
            model_name="",
            model_path="",
            tokenizer_path="",
            vocab_size=49152,
            context_length=10**6,
            pool_tokens=10**9,
        )
        self._left: dict[str, int] = {}

    def submit(self, command: m.Command) -> None:
        if isinstance(command, m.Generate):
            self._left[command.id] = command.request.sampling.max_new_tokens

    async def run(self) -> None:
        due = time.monotonic()
        while True:
            due += self._step_seconds
            await asyncio.sleep(due - time.monotonic())
            self._left = {id: left - 1 for id, left in self._left.items() if left}
            streams = self._left.items()
            self.on_events([m.Tokens(id, (1000 + left,), 0, 0, not left) for id, left in streams])


async def stand_in(sock, offered: int) -> None:
    engine = StandIn(offered)
    source = ModelSource(DEFAULT_MODEL)
    service = WorkerService(engine, load_text_assets(source, source, None), Security())
    server, port, _ = await service.start("127.0.0.1", 0)

    async def info(request: web.BaseRequest) -> web.Response:
        return web.json_response({"grpc_port": port})

    await asyncio.get_running_loop().create_server(web.Server(info), sock=sock)
    await asyncio.gather(engine.run(), server.wait_for_termination())


async def read_streams(server: servers.Server, dialect: str) -> Figures:
    path, fields = DIALECTS[dialect]
    body = json.dumps(fields | {"stream": True})
    head = f"POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}"
    port = int(server.url.rpartition(":")[2])
    events = 0
    marks = []

    async def stream() -> None:
        nonlocal events
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{head}\r\n\r\n{body}".encode())
        while data := await reader.read(1 << 16):
            events += data.count(b"data: {")

    tasks = [asyncio.create_task(stream()) for _ in range(STREAMS)]
    for share in (0.05, 0.3, 0.65, 0.9):
        while events < share * STREAMS * TOKENS and not all(task.done() for task in tasks):
            await asyncio.sleep(0.01)
        marks.append((events, time.monotonic(), sum(server.process.cpu_times()[:2])))
    await asyncio.gather(*tasks)
    if events < 0.9 * STREAMS * TOKENS:
        raise SystemExit(f"{dialect}: only {events} events for {STREAMS * TOKENS} tokens, so the balancer fell behind")
    figures = []
    for before, after in (marks[:2], marks[2:]):
        count, seconds, used = (b - a for a, b in zip(before, after, strict=True))
        figures += [count / seconds, 1e6 * used / count]
    return Figures(*figures)


def measure(worker_url: str, checkout: Checkout, dialect: str) -> Figures:
    command = [*checkout.python, "-m", "pdspec", "lb", "--decode", worker_url]
    with servers.start(command, "/v1/models") as server:
        return uvloop.run(read_streams(server, dialect))


def report(runs: dict[str, list[Figures]], other: str | None) -> bool:
    """Prints the medians, and returns whether the targets are met."""
    print("| Dialect | Early: events a second | Processor for each, us | Late: events a second | Processor, us |")
    print("|" + " --- |" * 5)
    medians = {name: Figures(*map(statistics.median, zip(*own, strict=True))) for name, own in runs.items()}
    for name, figures in medians.items():
        print("|", " | ".join([name, *(f"{value:,.0f}" for value in figures)]), "|")
    verdicts = []
    for rate in ("early_rate", "late_rate"):
        least = LEAST_SHARE * getattr(medians["chat"], rate)
        verdicts += [getattr(medians[name], rate) >= least for name in DIALECTS]
        if other:
            before, after = ([getattr(run, rate) for run in runs[name]] for name in (other, "chat"))
            verdicts.append(Comparison.of(before, after).no_slower(higher_is_better=True))
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--against", type=Path, metavar="PATH", help="a checkout with its own .venv, whose chat is measured too")
    add("--runs", type=int, default=3, help="of each dialect (default: %(default)s)")
    add("--offered", type=int, default=OFFERED, help="tokens a second (default: %(default)s)")
    args = parser.parse_args()
    if min(args.runs, args.offered) < 1:
        parser.error("--runs and --offered must be at least 1")

    order = [(dialect, Checkout.this(), dialect) for dialect in DIALECTS]
    other = None
    if args.against:
        theirs = Checkout.at(args.against)
        other = f"chat in {theirs.name}"
        order.insert(0, (other, theirs, "chat"))
    runs = defaultdict(list)
    with bind("127.0.0.1", 0) as sock:
        context = multiprocessing.get_context("fork")
        context.Process(target=lambda: uvloop.run(stand_in(sock, args.offered)), daemon=True).start()
        for _ in range(args.runs):
            for name, checkout, dialect in order:
                runs[name].append(measure(url_of(sock), checkout, dialect))
                print(name, *(f"{value:.0f}" for value in runs[name][-1]), file=sys.stderr, flush=True)
            order.reverse()  # so that a drift in the machine's speed favours none
    return 0 if report(runs, other) else 1


if __name__ == "__main__":
    sys.exit(main())
