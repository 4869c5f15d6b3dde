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
from pdspec.api.ops.roster import Roster
from pdspec.balancer import discovery
from pdspec.balancer.auto_balance import AutoBalancer
from pdspec.balancer.lifecycle import Dispatcher
from pdspec.balancer.registry import Member, Registry, check_url
from pdspec.balancer.role_policy import Pace
from pdspec.core.config import Security
from pdspec.core.errors import ConfigError
from pdspec.core.worker import DECODE, PREFILL
from pdspec.launch.http import bind, serve_http, url_of
from pdspec.launch.settings import balancer_config, note_sglang_flags, security_config
from pdspec.launch.sglang_flags import OTHER_ADDRESSES

log = logging.getLogger(__name__)


def run(args: Namespace, argv: list[str]) -> None:
    note_sglang_flags(args)
    members = members_of(args)
    security = security_config(args)
    require_workers(members, security.token)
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
    roster = Roster(registry, owns_workers)
    companions += (roster.watch(),)
    app = create_app(frontend, security, owns_workers=owns_workers, roster=roster)
    drain = functools.partial(frontend.drain, args.drain_timeout)
    if args.auto_balance:
        companions += (AutoBalancer(registry, frontend.dispatcher.metrics, Pace()).run(),)
    gc.freeze()
    uvloop.run(serve_http(app, sock, security, frontend.dispatcher.config, drain, registry.run(), *companions))


def members_of(args: Namespace) -> list[Member]:
    given = [("--prefill", args.prefill, PREFILL), ("--decode", args.decode, DECODE)]
    given.append(("--worker-urls", args.worker_urls, ""))
    flag_of: dict[str, str] = {}
    members = []
    for flag, values, role in given:
        for url in worker_urls(values, flag):
            if url in flag_of:
                raise ConfigError(f"{url} is given as both {flag_of[url]} and {flag}")
            flag_of[url] = flag
            members.append(Member(url, role))
    return members


def require_workers(members: list[Member], token: str | None) -> None:
    if not token and all(member.role == PREFILL for member in members):
        raise ConfigError("give --decode, or else a --cluster-token with which to add workers later")


def worker_urls(values: list[str], flag: str) -> list[str]:
    """SGLang's router puts a bootstrap port, or `none`, after a prefill URL. Workers say their own ports here."""
    urls: list[str] = []
    for value in values:
        is_bootstrap_port = value.isdigit() or value.lower() == "none"
        if urls and flag == "--prefill" and is_bootstrap_port:
            continue
        if not value.lower().startswith(("http://", "https://")):
            raise ConfigError(f"{flag} {value}: {OTHER_ADDRESSES.reason}")
        if not check_url(value):
            raise ConfigError(f"{flag} takes URLs such as http://127.0.0.1:30000, not {value!r}")
        urls.append(value.rstrip("/"))
    return list(dict.fromkeys(urls))
