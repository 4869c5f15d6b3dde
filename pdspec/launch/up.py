"""`pdspec up`: a whole cluster. This process is the balancer, and it starts the workers and restarts those that die."""

import argparse
import asyncio
import dataclasses
import functools
import json
import logging
import secrets
import time
from collections.abc import Callable
from typing import Protocol

from pdspec.balancer.registry import Member, Registry
from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError, PdspecError
from pdspec.core.worker import COLOCATED, DECODE, PREFILL
from pdspec.launch.children import Child
from pdspec.launch.fit import keeps_split
from pdspec.launch.flags import BALANCER_ONLY
from pdspec.launch.http import bind, url_of
from pdspec.launch.lb import balance
from pdspec.launch.machine import visible_gpus
from pdspec.launch.serve import preflight
from pdspec.launch.settings import engine_config, security_config
from pdspec.loader import hub

log = logging.getLogger(__name__)

_STOP_SECONDS = 8
_PREFILL_NICENESS = 7  # on cores that the roles share, prompts get about a sixth of the time while streams decode
_LONGEST_PAUSE = 30  # before a restart; it doubles while a worker keeps dying before it serves


class Worker(Protocol):
    url: str

    def status(self) -> int | None: ...

    def ask_to_stop(self) -> None: ...

    def stop(self, seconds: float) -> None: ...


class _Place:
    """One of the cluster's workers, through all its lives."""

    def __init__(self, role: str, start: Callable[[], Worker], shares_cores: bool) -> None:
        self.role, self.start = role, start
        self._gives_way = shares_cores and role == PREFILL
        self._joined: Worker | None = None
        self.worker: Worker | None = None
        self.has_served = False
        self.pause = self.start_at = 0.0

    def tend(self, registry: Registry) -> None:
        if not self.worker:
            self.worker = self.start() if time.monotonic() >= self.start_at else None
        elif (status := self.worker.status()) is not None:
            news = f"the {'colocated' if self.role == COLOCATED else self.role} worker exited with status {status}"
            if not self.has_served:
                raise PdspecError(f"{news}; its log is above")
            log.error("Restarting in %g s, as %s", self.pause, news)
            registry.remove(self.worker.url)
            self.worker.stop(0)
            self.worker, self.start_at = None, time.monotonic() + self.pause
            self.pause = min(2 * self.pause + 1, _LONGEST_PAUSE)
        elif url := self.worker.url:
            registry.add(Member(url, self.role))
            if self._joined is not self.worker and any(link.url == url for link in registry.links):
                self._joined, self.has_served, self.pause = self.worker, True, 0
                if self._gives_way and isinstance(self.worker, Child):  # only now, so that it starts at full speed
                    self.worker.lower_priority(_PREFILL_NICENESS)


def run(args: argparse.Namespace, argv: list[str]) -> None:
    security, roles = security_config(args), [PREFILL] * args.prefill + [DECODE] * args.decode
    sock = bind(args.host, args.port)
    # The workers take no client's key: they answer to this balancer alone. No secret goes on a command line.
    token = security.token or secrets.token_hex(16)
    environment = {"PDSPEC_API_KEY": token, "PDSPEC_CLUSTER_TOKEN": token}
    flags = [f"--model-path={args.model_path}", *_worker_flags(argv)]
    if args.ray_address:
        from pdspec.launch import on_ray

        has_gpus = on_ray.connect(args.ray_address)
        args.device = ("cuda" if has_gpus else "cpu") if args.device == "auto" else args.device
        needs, share = on_ray.share_cluster(engine_config(args, DECODE), args.threads, len(roles))
        start: Callable[[list[str]], Worker] = functools.partial(on_ray.RayWorker, environment=environment, needs=needs)
        shares = [share] * len(roles)
    else:
        config = engine_config(args, DECODE)
        preflight(config)
        sized = bool(args.max_total_tokens or args.mem_fraction_static)
        gpus = visible_gpus()
        if config.device.kind == "cuda" and not keeps_split(config, _deal_gpus(config, len(roles), gpus), not sized):
            roles = [COLOCATED]
        _download(config)
        start = functools.partial(Child, environment=environment)
        shares = share_machine(config, len(roles), gpus, sized)
    places = [
        _Place(
            role, functools.partial(start, [*flags, *share, f"--disaggregation-mode={role}"]), "--device=cpu" in share
        )
        for role, share in zip(roles, shares, strict=True)
    ]
    registry = Registry([], dataclasses.replace(security, cluster_token=token), args.prefill_fallback)
    announce = _announce(registry, places, url_of(sock, security), bool(security.api_key))
    try:
        balance(args, registry, security, sock, _supervise(places, registry), announce, owns_workers=True)
    finally:
        workers = [place.worker for place in places if place.worker]
        for worker in workers:
            worker.ask_to_stop()
        for worker in workers:
            worker.stop(_STOP_SECONDS)


def share_machine(config: EngineConfig, workers: int, gpus: int, sized: bool) -> list[list[str]]:
    """Each worker's own flags: its GPUs, dealt in turn, and unless the user has `sized` the pools, its memory."""
    device, fraction = config.device, config.memory.fraction
    if device.kind == "cpu":
        return [["--device=cpu"] + [f"--mem-fraction-static={2 * fraction / workers}"] * (not sized)] * workers
    dealt = _deal_gpus(config, workers, gpus)
    return [
        [f"--base-gpu-id={gpu}"] + [f"--mem-fraction-static={fraction / dealt.count(gpu)}"] * (not sized)
        for gpu in dealt
    ]


def _deal_gpus(config: EngineConfig, workers: int, gpus: int) -> list[int]:
    """Each worker's first GPU."""
    device = config.device
    if (places := (gpus - device.first_gpu) // device.tp_size) < 1:
        raise ConfigError(f"--base-gpu-id {device.first_gpu} with --tp-size {device.tp_size}: {gpus} GPUs are visible")
    return [device.first_gpu + worker % places * device.tp_size for worker in range(workers)]


def _download(config: EngineConfig) -> None:
    """Once, here, with a progress bar, rather than in each worker."""
    draft = config.speculation.draft
    for source in (config.model, *([draft.source] if draft else [])):
        if not source.dummy:
            hub.fetch_weights(source)


def _worker_flags(argv: list[str]) -> list[str]:
    own = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in BALANCER_ONLY:
        own.add_argument(flag, nargs="?")
    return own.parse_known_args(argv)[1]


async def _supervise(places: list[_Place], registry: Registry) -> None:
    while True:
        for place in places:
            place.tend(registry)
        await asyncio.sleep(0.1)


async def _announce(registry: Registry, places: list[_Place], url: str, keyed: bool) -> None:
    while not (all(place.has_served for place in places) and registry.pairs.settled and registry.links):
        await asyncio.sleep(0.05)
    name = registry.links[0].info.model_name
    body = json.dumps({"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 100})
    key = ' -H "Authorization: Bearer $API_KEY"' if keyed else ""
    print(
        f"\npdspec is serving {name} at {url}, where it also has a status page.\n"
        f"Try it, and press Ctrl-C here to stop:\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} -d '{body}'\n",
        flush=True,
    )
