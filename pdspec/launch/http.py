"""Runs the HTTP application of a balancer or a worker until a signal comes, and then drains it."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from pdspec.core.config import Security
from pdspec.core.errors import ConfigError
from pdspec.rpc.streams import address

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 1  # after a drain, for the streams that it cut short to say so


def bind(host: str, port: int) -> socket.socket:
    """Binds without listening: a taken port fails before any model loads, and clients are refused until it serves."""
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.bind((host, port))
    except OSError as error:
        sock.close()
        raise ConfigError(f"cannot listen on {address(host, port)}: {error.strerror}; choose another --port") from error
    return sock


def reachable_host(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def url_of(sock: socket.socket, security: Security | None = None) -> str:
    host, port = sock.getsockname()[:2]
    return f"http{'s' * bool(security and security.certificate)}://{address(reachable_host(host), port)}"


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # serve_http does


async def serve_http(
    app: ASGIApp,
    sock: socket.socket,
    security: Security,
    drain: Callable[[], Awaitable[object]],
    *companions: Coroutine[Any, Any, None],
) -> None:
    """Serves, with `companions` running beside it. If one of them raises, so does this.

    The first signal starts `drain`, during which probes are still answered. A second one cuts that short.
    """
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
        ssl_certfile=security.certificate,
        ssl_keyfile=security.private_key,
    )
    server, signalled = _Server(config), asyncio.Event()

    def on_signal() -> None:
        server.should_exit |= signalled.is_set()
        signalled.set()

    async def drain_when_signalled() -> None:
        await signalled.wait()
        log.info("Draining; a second signal stops at once")
        await drain()
        server.should_exit = True

    def stop_on_error(task: asyncio.Task[None]) -> None:
        server.should_exit |= not task.cancelled() and task.exception() is not None

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
    tasks = [asyncio.create_task(companion) for companion in (*companions, drain_when_signalled())]
    for task in tasks:
        task.add_done_callback(stop_on_error)
    try:
        await server.serve([sock])
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result
