"""One balancer in front of a stand-in worker: tokens a second, and processor time for each.

The stand-in is a real gRPC service whose engine is a timer. Each step gives each of 256 streams one
token, and each token reaches its client as an event of its own: a balancer's worst case.
"""

import asyncio
import json
import multiprocessing
import time

import uvloop
from aiohttp import web

from benchmarks import servers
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


class StandIn:
    def __init__(self) -> None:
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
            due += STREAMS / OFFERED
            await asyncio.sleep(due - time.monotonic())
            self._left = {id: left - 1 for id, left in self._left.items() if left}
            streams = self._left.items()
            self.on_events([m.Tokens(id, (1000 + left,), 0, 0, not left) for id, left in streams])


async def stand_in(sock) -> None:
    engine = StandIn()
    source = ModelSource(DEFAULT_MODEL)
    service = WorkerService(engine, load_text_assets(source, source, None), Security())
    server, port, _ = await service.start("127.0.0.1", 0)

    async def info(request: web.BaseRequest) -> web.Response:
        return web.json_response({"grpc_port": port})

    await asyncio.get_running_loop().create_server(web.Server(info), sock=sock)
    await asyncio.gather(engine.run(), server.wait_for_termination())


async def read_streams(server: servers.Server) -> None:
    messages = [{"role": "user", "content": "Hi"}]
    body = json.dumps({"messages": messages, "max_tokens": TOKENS, "stream": True, "stop": ["STOP"]})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}"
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
    for name, (before, after) in (("early", marks[:2]), ("late", marks[2:])):
        count, seconds, used = (b - a for a, b in zip(before, after, strict=True))
        print(
            f"{name} in the streams: {count / seconds:.0f} events a second, "
            f"{1e6 * used / count:.0f} us of processor each"
        )
    print(f"{events} events for {STREAMS * TOKENS} tokens")


def main() -> None:
    with bind("127.0.0.1", 0) as sock:
        context = multiprocessing.get_context("fork")
        context.Process(target=lambda: uvloop.run(stand_in(sock)), daemon=True).start()
        with servers.start([*servers.PDSPEC, "lb", "--decode", url_of(sock)], "/v1/models") as server:
            uvloop.run(read_streams(server))


if __name__ == "__main__":
    main()
