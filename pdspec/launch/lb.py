"""`pdspec lb`: the balancer."""

import functools
import gc
import logging
import socket
from argparse import Namespace
from collections.abc import Coroutine
from typing import Any

import uvloop

from pdspec.api.app import create_app
from pdspec.api.frontend import Frontend
from pdspec.balancer import discovery
from pdspec.balancer.lifecycle import Dispatcher
from pdspec.balancer.registry import Member, Registry, check_url
from pdspec.core.config import Security
from pdspec.core.errors import ConfigError
from pdspec.core.worker import DECODE, PREFILL
from pdspec.launch.http import bind, serve_http, url_of
from pdspec.launch.settings import balancer_config, security_config

log = logging.getLogger(__name__)


def run(args: Namespace, argv: list[str]) -> None:
    prefill = worker_urls(args.prefill, "--prefill")
    decode = worker_urls(args.decode, "--decode")
    if both := set(prefill) & set(decode):
        raise ConfigError(f"{both.pop()} is given as both --prefill and --decode")
    security = security_config(args)
    if not decode and not security.token:
        raise ConfigError("give --decode, or else a --cluster-token with which to add workers later")
    members = [Member(url, PREFILL) for url in prefill] + [Member(url, DECODE) for url in decode]
    named = [member for member in members if discovery.is_name(member.url)]
    fixed = [member for member in members if member not in named]
    registry = Registry(fixed, security, args.prefill_fallback)
    sock = bind(args.host, args.port)
    log.info("Balancing at %s", url_of(sock, security))
    followers = [discovery.follow(member, registry) for member in named]
    balance(args, registry, security, sock, *followers, owns_workers=False)


def balance(
    args: Namespace,
    registry: Registry,
    security: Security,
    sock: socket.socket,
    *companions: Coroutine[Any, Any, None],
    owns_workers: bool,
) -> None:
    frontend = Frontend(Dispatcher(registry, balancer_config(args)), args.random_seed)
    app = create_app(frontend, security, owns_workers=owns_workers)
    drain = functools.partial(frontend.drain, args.drain_timeout)
    gc.freeze()
    uvloop.run(serve_http(app, sock, security, frontend.dispatcher.config, drain, registry.run(), *companions))


def worker_urls(values: list[str], flag: str) -> list[str]:
    """SGLang's router puts a bootstrap port, or `none`, after a prefill URL. Workers say their own ports here."""
    urls: list[str] = []
    for value in values:
        is_bootstrap_port = value.isdigit() or value.lower() == "none"
        if urls and flag == "--prefill" and is_bootstrap_port:
            continue
        if not check_url(value):
            raise ConfigError(f"{flag} takes URLs such as http://127.0.0.1:30000, not {value!r}")
        urls.append(value.rstrip("/"))
    return list(dict.fromkeys(urls))
