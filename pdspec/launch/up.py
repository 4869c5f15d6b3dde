"""`pdspec up`: a cluster. This process is the balancer; it starts the workers, and restarts them."""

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
from pdspec.core import progress
from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError, PdspecError
from pdspec.core.worker import COLOCATED, DECODE, PREFILL
from pdspec.launch.children import Child
from pdspec.launch.fit import keeps_split
from pdspec.launch.flags import serve_parser
from pdspec.launch.footprints import read_footprints
from pdspec.launch.http import bind, url_of
from pdspec.launch.lb import balance
from pdspec.launch.machine import visible_gpus
from pdspec.launch.parser import by_flag, split_flag
from pdspec.launch.settings import engine_config, note_sglang_flags, security_config
from pdspec.loader import hub
from pdspec.loader.tokenizer import check_text_files
from pdspec.transfer.select import choose_backend

log = logging.getLogger(__name__)

_STOP_SECONDS = 8
# On cores that the roles share, prompts get about a sixth of the time while other requests decode.
_PREFILL_NICENESS = 7
_LONGEST_PAUSE = 30  # before a restart; it doubles while a worker keeps dying before it serves
# What `pdspec serve` takes too, but is here for the balancer alone. Each covers all of a flag's spellings.
_BALANCER_ONLY = {
    "host",
    "port",
    "random_seed",
    "api_key",
    "cluster_token",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_ca_certs",
    "request_timeout",
    "max_queued_requests",
    "timeout_keep_alive",
    "allowed_origins",
}


class Worker(Protocol):
    url: str

    def status(self) -> int | None: ...

    def terminate(self) -> None: ...

    def stop(self, seconds: float) -> None: ...


class _Replica:
    """One of the cluster's workers, across its restarts."""

    def __init__(self, role: str, start: Callable[[], Worker], shares_cores: bool) -> None:
        self.role = role
        self.worker: Worker | None = None
        self.has_served = False
        self._start = start
        self._gives_way = shares_cores and role == PREFILL
        self._joined: Worker | None = None  # the last worker that the balancer connected to
        self._pause = 0.0
        self._start_at = 0.0

    def poll(self, registry: Registry) -> None:
        if not self.worker:
            if time.monotonic() >= self._start_at:
                self.worker = self._start()
            return
        status = self.worker.status()
        if status is not None:
            self._schedule_restart(self.worker, status, registry)
        elif self.worker.url:
            self._register(self.worker, registry)

    def _schedule_restart(self, worker: Worker, status: int, registry: Registry) -> None:
        role = "colocated" if self.role == COLOCATED else self.role
        cause = f"the {role} worker exited with status {status}"
        if not self.has_served:
            raise PdspecError(f"{cause}; its log is above")
        log.error("Restarting in %g s, as %s", self._pause, cause)
        registry.remove(worker.url)
        worker.stop(0)
        self.worker = None
        self._start_at = time.monotonic() + self._pause
        self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)

    def _register(self, worker: Worker, registry: Registry) -> None:
        registry.add(Member(worker.url, self.role))
        if self._joined is worker or not any(client.url == worker.url for client in registry.clients):
            return
        self._joined = worker
        self.has_served = True
        self._pause = 0
        if self._gives_way and isinstance(worker, Child):  # only now, so that it starts at full speed
            worker.lower_priority(_PREFILL_NICENESS)


def run(args: argparse.Namespace, argv: list[str]) -> None:
    note_sglang_flags(args)
    security = security_config(args)
    roles = [PREFILL] * args.prefill + [DECODE] * args.decode
    sock = bind(args.host, args.port)
    log.info("Starting a cluster for %s", args.model_path)
    # The workers serve this balancer alone, and take no client's key. No secret goes on a command line.
    token = security.token or secrets.token_hex(16)
    environment = {"PDSPEC_API_KEY": token, "PDSPEC_CLUSTER_TOKEN": token}
    flags = [f"--model-path={args.model_path}", *_worker_flags(argv)]
    start: Callable[[list[str]], Worker]
    if args.ray_address:
        from pdspec.launch import on_ray

        on_ray.connect(args.ray_address)
        if args.device == "auto":
            args.device = on_ray.choose_device()
        needs, share = on_ray.share_cluster(engine_config(args, DECODE), args.threads, len(roles))
        start = functools.partial(on_ray.RayWorker, environment=environment, needs=needs, nnodes=args.nnodes)
        shares = [share] * len(roles)
    else:
        config = engine_config(args, DECODE)
        _preflight(config)
        sized = bool(args.max_total_tokens or args.mem_fraction_static)
        gpus = visible_gpus()
        if config.device.kind == "cuda":
            first_gpus = _first_gpus(config, len(roles), gpus)
            if not keeps_split(config, first_gpus, not sized):
                roles = [COLOCATED]
        _download(config)
        start = functools.partial(Child, environment=environment)
        shares = share_machine(config, len(roles), gpus, sized)

    replicas = []
    for role, share in zip(roles, shares, strict=True):
        start_worker = functools.partial(start, [*flags, *share, f"--disaggregation-mode={role}"])
        replicas.append(_Replica(role, start_worker, shares_cores="--device=cpu" in share))
    registry = Registry([], dataclasses.replace(security, cluster_token=token), args.prefill_fallback)
    announce = _announce(registry, replicas, url_of(sock, security), bool(security.api_key))
    try:
        balance(args, registry, security, sock, _supervise(replicas, registry), announce, owns_workers=True)
    finally:
        workers = [replica.worker for replica in replicas if replica.worker]
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.stop(_STOP_SECONDS)


def share_machine(config: EngineConfig, workers: int, gpus: int, sized: bool) -> list[list[str]]:
    """Each worker's own flags: its device, and unless the user has `sized` the pools, its memory."""
    fraction = config.memory.fraction
    if config.device.kind == "cpu":
        shares = [["--device=cpu"] for _ in range(workers)]
        fractions = [2 * fraction / workers] * workers
    else:
        first_gpus = _first_gpus(config, workers, gpus)
        shares = [[f"--base-gpu-id={gpu}"] for gpu in first_gpus]
        fractions = [fraction / first_gpus.count(gpu) for gpu in first_gpus]
    if not sized:
        for share, own_fraction in zip(shares, fractions, strict=True):
            share.append(f"--mem-fraction-static={own_fraction}")
    return shares


def _first_gpus(config: EngineConfig, workers: int, gpus: int) -> list[int]:
    """Each worker's first GPU. Workers take the groups of --tp-size GPUs in turn."""
    device = config.device
    groups = (gpus - device.first_gpu) // device.tp_size
    if groups < 1:
        raise ConfigError(f"--base-gpu-id {device.first_gpu} with --tp-size {device.tp_size}: {gpus} GPUs are visible")
    return [device.first_gpu + worker % groups * device.tp_size for worker in range(workers)]


@progress.stage("Reading the model's config")
def _preflight(config: EngineConfig) -> None:
    """Refuses what cannot be served before any weights are downloaded.

    Only the workers load the tokenizer, so that this process need not import transformers.
    """
    choose_backend(config.transfer)
    if not hub.has_weights(config.model):  # if it has, the workers will say as soon what is wrong
        read_footprints(config)
    check_text_files(config.tokenizer or config.model, config.chat_template)


def _download(config: EngineConfig) -> None:
    """Once, here, rather than in each worker."""
    sources = [config.model]
    draft = config.speculation.draft
    if draft and not draft.source.has_files_of(config.model):
        sources.append(draft.source)
    for source in sources:
        if not source.dummy:
            hub.fetch_weights(source)


def _worker_flags(argv: list[str]) -> list[str]:
    worker = serve_parser()
    flags = []
    for words in by_flag(argv):
        action = worker.action_of(split_flag(words)[0])
        if action and action.dest not in _BALANCER_ONLY:
            flags += words
    return flags


async def _supervise(replicas: list[_Replica], registry: Registry) -> None:
    while True:
        for replica in replicas:
            replica.poll(registry)
        await asyncio.sleep(0.1)


def _readiness(replicas: list[_Replica]) -> str:
    ready = sum(replica.has_served for replica in replicas)
    workers = [replica.worker for replica in replicas]
    unplaced = sum(not worker.url for worker in workers if worker)
    summary = f"{ready} of {len(replicas)} ready"
    return f"{summary}, {unplaced} not yet placed by Ray" if unplaced else summary


async def _announce(registry: Registry, replicas: list[_Replica], url: str, keyed: bool) -> None:
    with progress.stage("Waiting for the workers", functools.partial(_readiness, replicas)):
        while not (all(replica.has_served for replica in replicas) and registry.pairs.settled and registry.clients):
            await asyncio.sleep(0.05)
    log.info("Every worker is ready, at %s", url)
    name = registry.clients[0].info.model_name
    body = json.dumps({"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 100})
    key = ' -H "Authorization: Bearer $API_KEY"' if keyed else ""
    print(
        f"\npdspec is serving {name} at {url}, where it also has a status page.\n"
        f"Try it, and press Ctrl-C here to stop:\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} -d '{body}'\n",
        flush=True,
    )
