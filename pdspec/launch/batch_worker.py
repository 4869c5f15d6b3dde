"""The worker of a `pdspec.Engine`. Its arguments are a socket's descriptor, and then flags of `pdspec serve`."""

import asyncio
import gc
import socket
import sys
import threading
from typing import TYPE_CHECKING

from pdspec.core import messages as m
from pdspec.core.config import Security
from pdspec.core.errors import PdspecError
from pdspec.core.worker import COLOCATED, TextAssets
from pdspec.launch import cli, serve
from pdspec.launch.flags import serve_parser
from pdspec.launch.settings import engine_config, note_idle_flags
from pdspec.rpc import convert, worker_pb2
from pdspec.rpc.frames import frame, read_frames

if TYPE_CHECKING:
    from pdspec.engine.engine import Engine


def main(descriptor: str, *argv: str) -> None:
    sock = socket.socket(fileno=int(descriptor))
    threading.Thread(target=serve.exit_with_supervisor, daemon=True).start()
    args = serve_parser().parse_args(argv)
    cli.prepare_process("engine", args)
    try:
        config = engine_config(args, COLOCATED)
        note_idle_flags(args, config)
        engine, text = serve.load_engine(config, args)
    except PdspecError as error:
        sock.sendall(frame(convert.to_message(m.Failed("", str(error)))))
        return
    for record in (m.Failed("", ""), engine.info, text):  # see ChildClient.await_loaded
        sock.sendall(frame(convert.to_message(record)))
    gc.freeze()
    asyncio.run(_serve(engine, text, sock, args.watchdog_timeout))


async def _serve(engine: "Engine", text: TextAssets, sock: socket.socket, watchdog_seconds: float) -> None:
    from pdspec.worker.service import WorkerService
    from pdspec.worker.supervisor import running

    reader, writer = await asyncio.open_connection(sock=sock)
    service = WorkerService(engine, text, Security())
    async with running(engine, watchdog_seconds):
        async for events in service.run_session(read_frames(reader, worker_pb2.Commands)):
            if not writer.is_closing():
                writer.write(frame(events))


if __name__ == "__main__":
    main(*sys.argv[1:])
