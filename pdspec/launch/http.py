"""Runs the HTTP application of a balancer or a worker until a signal comes, and then drains it."""

import asyncio
import contextlib
import functools
import logging
import signal
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from pdspec.core.config import BalancerConfig, Security
from pdspec.core.errors import ConfigError
from pdspec.launch.connections import Connection
from pdspec.rpc.streams import address

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 1  # after a drain, for the streams that it cut short to say so


def bind(host: str, port: int) -> socket.socket:
    """Binds without listening: a taken port fails before any model loads, and clients are refused until it serves."""
    ip_version = socket.AF_INET6 if ":" in host else socket.AF_INET
    sock = socket.socket(ip_version, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.bind((host, port))
    except OSError as error:
        sock.close()
        problem = f"cannot listen on {address(host, port)}: {error.strerror}"
        raise ConfigError(f"{problem}; choose another --port") from error
    return sock


def reachable_host(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def url_of(sock: socket.socket, security: Security | None = None) -> str:
    host, port = sock.getsockname()[:2]
    scheme = "https" if security and security.certificate else "http"
    return f"{scheme}://{address(reachable_host(host), port)}"


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # serve_http does


def http_server(app: ASGIApp, security: Security, limits: BalancerConfig) -> uvicorn.Server:
    connection: Any = functools.partial(Connection, request_seconds=limits.request_seconds)
    config = uvicorn.Config(
        app,
        http=connection,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=limits.keep_alive_seconds,  # type: ignore[arg-type]
        timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
        ssl_certfile=security.certificate,
        ssl_keyfile=security.private_key,
    )
    return _Server(config)


async def serve_http(
    app: ASGIApp,
    sock: socket.socket,
    security: Security,
    limits: BalancerConfig,
    drain: Callable[[], Awaitable[object]],
    *companions: Coroutine[Any, Any, None],
    stopping: asyncio.Event | None = None,
) -> None:
    """Serves, with `companions` running beside it. If one of them raises, so does this.

    The first signal starts `drain`, during which probes are still served. A second one cuts that short.
    That signal sets `stopping`, and setting it starts `drain` too.
    """
    server = http_server(app, security, limits)
    stopping = stopping or asyncio.Event()
    signalled = False

    def on_signal() -> None:
        nonlocal signalled
        if signalled:
            server.should_exit = True
        signalled = True
        stopping.set()

    async def drain_when_signalled() -> None:
        await stopping.wait()
        log.info("Draining; a second signal stops at once")
        await drain()
        server.should_exit = True

    def stop_on_error(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception() is not None:
            server.should_exit = True

    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # it is ignored under nohup
        signals.append(signal.SIGHUP)
    for number in signals:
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
