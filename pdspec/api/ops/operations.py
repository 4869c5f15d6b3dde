"""The routes for probes and for reading the state of things."""

import asyncio
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from pdspec.api.frontend import Frontend
from pdspec.api.ops.reports import cluster_report, own_worker, traffic_report, worker_report
from pdspec.api.ops.roster import Roster
from pdspec.api.ops.scrapes import Exporter
from pdspec.api.ops.status_page import PAGE_ROUTES
from pdspec.api.ops.status_report import StatusReport
from pdspec.balancer import lifecycle
from pdspec.balancer.attempt import Attempt
from pdspec.balancer.request_state import RequestState
from pdspec.core import messages as m
from pdspec.core.errors import UnavailableError
from pdspec.core.request import Request, Sampling

OPEN_ROUTES = ("/health", "/ready", *PAGE_ROUTES)

_HEALTH_REQUEST = Request(tokens=(0,), prompt_len=1, sampling=Sampling(max_new_tokens=2))


def operations_routes(frontend: Frontend, roster: Roster, grpc_port: int | None, owns_workers: bool) -> APIRouter:
    """A worker gives its `grpc_port`, and a balancer None."""
    router = APIRouter()
    dispatcher = frontend.dispatcher
    registry = dispatcher.registry
    is_balancer = grpc_port is None
    exporter = Exporter(frontend, is_balancer, owns_workers)
    status = StatusReport(frontend, roster)

    @router.get("/health")
    async def health() -> Response:
        """A worker whose engine stops making progress exits, so an answer here means that it has not."""
        return Response()

    @router.get("/ready")
    async def ready() -> Response:
        frontend.check_open()
        if is_balancer:
            registry.check_ready()
        elif not own_worker(registry).usable:
            raise UnavailableError(f"the worker is {own_worker(registry).state}")
        return Response()

    @router.get("/health_generate")
    async def health_generate() -> Response:
        if is_balancer:
            # A listed model that has no workers fails this too. With none listed, the error says what is missing.
            names: list[str | None] = [*registry.models()] or [None]
            for model in {group.model for name in names for group in registry.groups(name)}:
                await dispatcher.serve(model, RequestState("health", _HEALTH_REQUEST, on_tokens=lambda step: True))
            return Response()
        client = own_worker(registry)
        with Attempt("health") as attempt:
            attempt.join(client)
            client.send(m.Generate(attempt.id, _HEALTH_REQUEST))
            await attempt.expect(m.Tokens)
        return Response()

    @router.get("/server_info")
    @router.get("/get_server_info")
    async def server_info() -> dict[str, Any]:
        if is_balancer:
            return status.of_balancer(await cluster_report(frontend))
        client = own_worker(registry)
        report = worker_report(client, await client.stats())
        return status.of_worker(report | {"grpc_port": grpc_port, "traffic": traffic_report(frontend)})

    @router.get("/flush_cache")
    @router.post("/flush_cache")
    async def flush_cache() -> Response:
        await asyncio.gather(*map(lifecycle.flush, registry.clients))
        return Response()

    @router.get("/metrics")
    async def export() -> Response:
        return Response(await exporter.export(), media_type=CONTENT_TYPE_LATEST)

    return router
