"""What /metrics says."""

import asyncio
import time
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, generate_latest

from pdspec.api.frontend import Frontend
from pdspec.api.ops.reports import own_worker
from pdspec.api.ops.worker_metrics import WorkerMetrics, kv_use
from pdspec.balancer.worker_client import WorkerClient
from pdspec.core.errors import UnavailableError
from pdspec.core.worker import COLOCATED, DECODE, PREFILL, WorkerStats

# A gateway scrapes many times a second, and gives each scrape little time.
_PATIENCE_SECONDS = 0.5


class Exporter:
    """Only a process that `owns_workers` exports their metrics, so that scraping every process counts nothing twice."""

    def __init__(self, frontend: Frontend, is_balancer: bool, owns_workers: bool) -> None:
        self._frontend = frontend
        self._registry = frontend.dispatcher.registry
        self._is_balancer = is_balancer
        self._owns_workers = owns_workers
        self._readings: dict[WorkerClient, _Reading] = {}

    async def export(self) -> bytes:
        takes_requests = self._is_balancer or own_worker(self._registry).info.role == COLOCATED
        workers = await self._read_workers()
        text = b""
        if takes_requests:
            self._set_gauges(workers)
            text += generate_latest(self._frontend.dispatcher.metrics.registry)
        if self._owns_workers:
            worker_metrics = CollectorRegistry()
            worker_metrics.register(WorkerMetrics(workers))
            text += generate_latest(worker_metrics)
        return text

    async def _read_workers(self) -> list[tuple[WorkerClient, WorkerStats]]:
        clients = sorted(self._registry.clients, key=lambda client: client.url)
        if not self._owns_workers:
            clients = [client for client in clients if client.info.role != PREFILL]
        readings = {client: self._readings.get(client) or _Reading(client) for client in clients}
        self._readings = readings
        await asyncio.gather(*(reading.refresh() for reading in readings.values()))
        return [(client, reading.stats) for client, reading in readings.items() if reading.stats]

    def _set_gauges(self, workers: list[tuple[WorkerClient, WorkerStats]]) -> None:
        metrics = self._frontend.dispatcher.metrics
        states = (state for live in self._frontend.live for state in live.request_states)
        metrics.running.set(sum(1 for state in states if state.tokens and not state.ended))
        metrics.queued.set(self._frontend.waiting)
        decoding = [stats for client, stats in workers if client.usable and client.info.role != PREFILL]
        # With no worker to decode there is no room, and a gateway should look elsewhere.
        metrics.kv_use.set(kv_use(decoding) if decoding else 1)
        if self._is_balancer:
            usable_roles = [client.info.role for client in self._registry.clients if client.usable]
            for role in (PREFILL, DECODE):
                metrics.workers.labels(role).set(usable_roles.count(role))


@dataclass(slots=True)
class _Reading:
    """A worker's latest statistics. One that stops delays scrapes only briefly, and is left out once its call fails."""

    client: WorkerClient
    stats: WorkerStats | None = None
    _call: asyncio.Task[None] | None = None
    _wait_until: float = 0.0

    async def refresh(self) -> None:
        if not self._call or self._call.done():
            self._call = asyncio.create_task(self._read())
            self._wait_until = time.monotonic() + _PATIENCE_SECONDS
        await asyncio.wait([self._call], timeout=max(self._wait_until - time.monotonic(), 0))

    async def _read(self) -> None:
        try:
            self.stats = await self.client.stats()
        except UnavailableError:
            self.stats = None
