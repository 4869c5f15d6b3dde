"""`pdspec serve`: one worker."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import threading
from argparse import Namespace
from typing import TYPE_CHECKING

import jinja2
import uvloop

from pdspec.api.app import create_app
from pdspec.api.frontend import Frontend
from pdspec.balancer.lifecycle import Dispatcher
from pdspec.balancer.registry import Member, Registry
from pdspec.core import progress
from pdspec.core.config import EngineConfig, Security
from pdspec.core.errors import ConfigError, RequestError
from pdspec.core.worker import COLOCATED, PREFILL, TextAssets
from pdspec.distributed.nodes import Nodes
from pdspec.launch import node
from pdspec.launch.fit import check_worker_fits
from pdspec.launch.hosts import admit_nodes, is_loopback, model_files
from pdspec.launch.http import bind, serve_http, url_of
from pdspec.launch.network import apply_network_settings
from pdspec.launch.settings import balancer_config, dist_timeout, engine_config, note_idle_flags, security_config
from pdspec.loader import hub
from pdspec.loader.tokenizer import load_text_assets
from pdspec.text.parser_flags import with_parsers
from pdspec.text.tokenizer import Tokenizer
from pdspec.transfer.select import choose_backend

if TYPE_CHECKING:
    from pdspec.engine.engine import Engine

log = logging.getLogger(__name__)


def run(args: Namespace, argv: list[str]) -> None:
    config = engine_config(args, args.disaggregation_mode)
    note_idle_flags(args, config)
    security = security_config(args)
    sock = None
    if args.supervised_socket is not None:
        sock = socket.socket(fileno=args.supervised_socket)
        threading.Thread(target=exit_with_supervisor, daemon=True).start()
    if config.device.node_rank:
        node.run(config, args, security, sock)
        return
    sock = sock or bind(args.host, args.port)
    nodes = admit_nodes(config, args, security) if config.device.nnodes > 1 else None
    try:
        engine, text = load_engine(config, args, nodes)
        # Otherwise each full collection would walk all that torch imported, in the middle of a stream.
        gc.freeze()
        uvloop.run(_serve(engine, text, sock, args, security, nodes))
    except BaseException as error:
        if nodes:
            nodes.stop(error)
        raise
    finally:
        gc.unfreeze()


@progress.stage("Starting the worker")
def load_engine(config: EngineConfig, args: Namespace, nodes: Nodes | None = None) -> tuple["Engine", TextAssets]:
    text = with_parsers(preflight(config), args.tool_call_parser, args.reasoning_parser)
    check_worker_fits(config)
    node_host = _await_nodes(nodes, config, args) if nodes else "127.0.0.1"
    config = apply_network_settings(config, args.log_format, node_host)

    # The engine is slow to import, so all that can fail without it comes first.
    from pdspec.engine.build import build_engine

    return build_engine(config, text, nodes=nodes), text


def _await_nodes(nodes: Nodes, config: EngineConfig, args: Namespace) -> str:
    """Gives the address at which they reach this host."""
    with progress.stage("Waiting for the other nodes"):
        node_host = nodes.wait(dist_timeout(args))
    if config.role != COLOCATED and is_loopback(args.host) and not is_loopback(node_host):
        log.warning("With --host %s, KV cannot move between node 0 and other hosts; give it %s", args.host, node_host)
    nodes.require_same_files(model_files(config))
    return node_host


@progress.stage("Importing PyTorch, and reading the config and the tokenizer")
def preflight(config: EngineConfig) -> TextAssets:
    """Refuses what cannot be served before any weights are downloaded."""
    choose_backend(config.transfer)
    raw = hub.read_config(config.model)

    from pdspec.models.registry import parse_config  # it imports torch, which is slow

    parse_config(raw)
    return load_text(config)


def load_text(config: EngineConfig) -> TextAssets:
    """Refuses a --chat-template that does not compile, since it would fail every chat request."""
    from pdspec.vision.registry import find_tower  # it imports torch, which is slow

    tower = find_tower(config, hub.read_config(config.model))
    placeholder = tower.placeholder if tower else ""
    text = load_text_assets(config.model, config.tokenizer or config.model, config.chat_template, placeholder)
    if not tower and not config.chat_template:
        return text
    tokenizer = Tokenizer(text)
    if tower:
        own_id = tokenizer.added_tokens.get(placeholder)
        tower.require_equal(f"the tokenizer's id for {placeholder}", own_id, "image_token_id", tower.placeholder_id)
    if config.chat_template:
        try:
            tokenizer.render([{"role": "user", "content": "Hello"}])
        except RequestError as error:  # a sound template may refuse this one conversation
            if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
                raise ConfigError(f"--chat-template {config.chat_template}, line {cause.lineno}: {cause}") from error
    return text


async def _serve(
    engine: "Engine", text: TextAssets, sock: socket.socket, args: Namespace, security: Security, nodes: Nodes | None
) -> None:
    from pdspec.worker.service import WorkerService
    from pdspec.worker.supervisor import running

    role = engine.info.role
    fixed_port = args.disaggregation_bootstrap_port if role == PREFILL else None
    service = WorkerService(engine, text, security)
    url = url_of(sock, security)
    server, grpc_port, own_port = await service.start(sock.getsockname()[0], fixed_port or 0)
    # Its HTTP routes send the engine the same messages as a balancer's do.
    registry = Registry([Member(url, role, own_port, own_session=service.run_session)], security)
    frontend = Frontend(Dispatcher(registry, balancer_config(args)), args.random_seed)

    async def drain() -> None:
        """What is not done in time is moved to another worker by its balancer."""
        own = asyncio.create_task(frontend.drain(args.drain_timeout))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(service.drain(), args.drain_timeout)
        await own

    try:
        async with running(engine, args.watchdog_timeout):
            app = create_app(frontend, security, grpc_port, generates=role == COLOCATED)
            log.info("Serving %s at %s", engine.info.model_name, url)
            stopping = asyncio.Event()
            if nodes:
                sock.listen()  # before a node on this machine can take the port for its probes
                nodes.set_serving()
                asyncio.wrap_future(nodes.leaving).add_done_callback(lambda _: stopping.set())
            await serve_http(app, sock, security, frontend.dispatcher.config, drain, registry.run(), stopping=stopping)
            await server.stop(None)  # first, so that its streams move at once
    finally:
        await server.stop(None)


def exit_with_supervisor() -> None:
    """Standard input is a pipe from `pdspec up` or a `pdspec.Engine`, so it closes however that process ends."""
    while os.read(0, 1):
        pass
    os._exit(1)
