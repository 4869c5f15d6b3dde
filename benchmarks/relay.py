"""One balancer process in front of stand-in workers: tokens a second over 256 streams, and its processor time for each.

The stand-ins are real gRPC services whose engine is a timer. Each step gives every stream one token, and each token
reaches its client as an event of its own, which is the most work that a balancer can be given.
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

STREAMS, TOKENS, OFFERED = 256, 1200, 14_000  # the last, in tokens a second


class StandIn:
    def __init__(self) -> None:
        fingerprint = Fingerprint(PROTOCOL_VERSION, "", "", "", "", 16, "", "", "", "")
        self.info = WorkerInfo(
            "decode", "decode", fingerprint, m.Endpoint("", "", "0", b""), "", "", "", 49152, 10**6, 10**9
        )
        self._left: dict[str, int] = {}

    def submit(self, command: m.Command) -> None:
        if isinstance(command, m.Generate):
            self._left[command.id] = command.request.sampling.max_new_tokens

    async def run(self) -> None:
        due = time.monotonic()
        while True:
            await asyncio.sleep((due := due + STREAMS / OFFERED) - time.monotonic())
            self._left = {id: left - 1 for id, left in self._left.items() if left}
            self.on_events([m.Tokens(id, (1000 + left,), 0, 0, not left) for id, left in self._left.items()])


async def stand_in(sock) -> None:
    engine, source = StandIn(), ModelSource(DEFAULT_MODEL)
    server, port, _ = await WorkerService(engine, load_text_assets(source, source, None), Security()).start(
        "127.0.0.1", 0
    )

    async def info(request: web.BaseRequest) -> web.Response:
        return web.json_response({"grpc_port": port})

    await asyncio.get_running_loop().create_server(web.Server(info), sock=sock)
    await asyncio.gather(engine.run(), server.wait_for_termination())


async def read_streams(server: servers.Server) -> None:
    body = json.dumps(
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": TOKENS, "stream": True, "stop": ["STOP"]}
    )
    events, marks = 0, []

    async def stream() -> None:
        nonlocal events
        reader, writer = await asyncio.open_connection("127.0.0.1", int(server.url.rpartition(":")[2]))
        writer.write(
            (
                f"POST /v1/chat/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}"
            ).encode()
        )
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
            f"{name} in the streams: {count / seconds:.0f} events a second, {1e6 * used / count:.0f} us of "
            "processor each"
        )
    print(f"{events} events for {STREAMS * TOKENS} tokens")


def main() -> None:
    with bind("127.0.0.1", 0) as sock:
        multiprocessing.get_context("fork").Process(target=lambda: uvloop.run(stand_in(sock)), daemon=True).start()
        with servers.start([*servers.PDSPEC, "lb", "--decode", url_of(sock)], "/v1/models") as server:
            uvloop.run(read_streams(server))


if __name__ == "__main__":
    main()
