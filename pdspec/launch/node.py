"""`pdspec serve` with a --node-rank over 0. It runs its share of a worker's ranks, and serves only probes."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import logging
import socket
from argparse import Namespace

import uvloop
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from pdspec.core import progress
from pdspec.core.config import EngineConfig, Security
from pdspec.core.errors import ConfigError, PdspecError
from pdspec.distributed.channel import Failed, Files, Leave
from pdspec.distributed.relay import Relay
from pdspec.launch.fit import check_worker_fits
from pdspec.launch.hosts import model_files, shared_settings
from pdspec.launch.http import bind, serve_http, url_of
from pdspec.launch.network import apply_network_settings
from pdspec.launch.settings import balancer_config, dist_timeout, meeting_address
from pdspec.loader import hub
from pdspec.transfer.select import interface_of

log = logging.getLogger(__name__)

_PROBES = ("/health", "/ready")


def run(config: EngineConfig, args: Namespace, security: Security, sock: socket.socket | None) -> None:
    """`sock` is for the probes, if a supervisor has bound one."""
    hub.read_config(config.model)
    check_worker_fits(config)
    with contextlib.closing(_join(config, args, security)) as relay:
        own_host = relay.link.own_host
        config = apply_network_settings(_with_kv_host(config, own_host), args.log_format, own_host)
        relay.start(config)
        try:
            relay.send(Files(tuple(model_files(config).items())))
        except ConfigError as error:
            relay.send(Failed(config.device.local_ranks[0], str(error)))
            raise
        with progress.stage("Waiting for the worker's ranks to load"):
            concurrent.futures.wait([relay.serving, relay.ended], return_when=concurrent.futures.FIRST_COMPLETED)
        if relay.ended.done():
            relay.ended.result()
            return
        sock = sock or _listen(args.host, args.port, own_host)
        log.info("The worker is serving; this node's probes are at %s", url_of(sock, security))
        uvloop.run(_serve(relay, sock, args, security))


@progress.stage("Joining node 0")
def _join(config: EngineConfig, args: Namespace, security: Security) -> Relay:
    device = config.device
    address = meeting_address(args)
    settings = shared_settings(config, args)
    log.info("This is node %d of %d; it joins node 0 at %s", device.node_rank, device.nnodes, args.dist_init_addr)
    try:
        return Relay.join(address, device.node_rank, security.token or "", settings, dist_timeout(args))
    except PdspecError as error:
        raise type(error)(f"cannot join node 0 at --dist-init-addr {args.dist_init_addr}: {error}") from error


def _with_kv_host(config: EngineConfig, own_host: str) -> EngineConfig:
    """Peers know only node 0's address, so these ranks name their own: --host, unless it is loopback or not theirs."""
    host = config.transfer.host
    if interface_of(host) in (None, "lo"):
        host = own_host
    return dataclasses.replace(config, transfer=dataclasses.replace(config.transfer, host=host, names_host=True))


def _listen(host: str, port: int, own_host: str) -> socket.socket:
    """Nodes share a launch line, so --host may be node 0's, and --port too where they share a machine."""
    if host not in ("0.0.0.0", "::") and not interface_of(host):
        host = own_host
    try:
        sock = bind(host, port)
    except ConfigError as error:
        log.warning("The probes take a free port, as this node %s", error)
        sock = bind(host, 0)
    return sock


async def _serve(relay: Relay, sock: socket.socket, args: Namespace, security: Security) -> None:
    ended = asyncio.wrap_future(relay.ended)
    stopping = asyncio.Event()

    async def follow() -> None:
        await asyncio.shield(ended)
        stopping.set()

    async def drain() -> None:
        """No worker can run without this node, so all of it drains."""
        if not ended.done():
            relay.send(Leave())
        await asyncio.shield(ended)

    app = _probes(args.node_rank, stopping)
    await serve_http(app, sock, security, balancer_config(args), drain, follow(), stopping=stopping)


def _probes(node_rank: int, stopping: asyncio.Event) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in _PROBES:
            response = PlainTextResponse(f"This is node {node_rank} of a worker. Send requests to node 0.\n", 404)
        elif scope["path"] == "/ready" and stopping.is_set():
            response = PlainTextResponse("draining\n", 503)
        else:
            response = PlainTextResponse("ok\n")
        await response(scope, receive, send)

    return app
