"""The worker of a `pdspec.Engine`. Its arguments are a socket's descriptor, and then flags of `pdspec serve`."""

import asyncio
import dataclasses
import gc
import socket
import sys
import threading
from argparse import Namespace
from typing import TYPE_CHECKING

from pdspec.core import messages as m
from pdspec.core.config import Security
from pdspec.core.errors import PdspecError
from pdspec.core.worker import COLOCATED, TextAssets
from pdspec.launch import cli, serve
from pdspec.launch.fit import check_worker_fits
from pdspec.launch.flags import serve_parser
from pdspec.launch.settings import engine_config, note_idle_flags
from pdspec.rpc import convert, worker_pb2
from pdspec.rpc.frames import frame, read_frames
from pdspec.text.tools.registry import FORMATS as TOOL_FORMATS

if TYPE_CHECKING:
    from pdspec.engine.engine import Engine


def main(descriptor: str, *argv: str) -> None:
    sock = socket.socket(fileno=int(descriptor))
    threading.Thread(target=serve._exit_with_supervisor, daemon=True).start()
    args = serve_parser().parse_args(argv)
    cli._prepare_process("engine", args)
    try:
        engine, text = _load(args)
    except PdspecError as error:
        sock.sendall(frame(convert.to_message(m.Failed("", str(error)))))
        return
    for record in (m.Failed("", ""), engine.info, text):  # see ChildClient.await_loaded
        sock.sendall(frame(convert.to_message(record)))
    gc.freeze()
    asyncio.run(_serve(engine, text, sock, args.watchdog_timeout))


def _load(args: Namespace) -> tuple["Engine", TextAssets]:
    config = engine_config(args, COLOCATED)
    note_idle_flags(args, config)
    text = serve.preflight(config)
    if args.tool_call_parser not in (None, "auto"):
        text = dataclasses.replace(text, tool_format=TOOL_FORMATS[args.tool_call_parser].name)
    check_worker_fits(config)

    from pdspec.engine.build import build_engine

    return build_engine(serve._apply_network_settings(config, args.log_format), text), text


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
