"""The routes for probes and for reading the state of things."""

import asyncio
from importlib import resources
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from pdspec.api.frontend import Frontend
from pdspec.api.ops.reports import all_stats, cluster_report, traffic_report, worker_report
from pdspec.api.ops.worker_metrics import WorkerMetrics
from pdspec.balancer import lifecycle
from pdspec.balancer.attempt import Attempt
from pdspec.balancer.request_state import RequestState
from pdspec.balancer.worker_client import WorkerClient
from pdspec.core import messages as m
from pdspec.core.errors import UnavailableError
from pdspec.core.request import Request, Sampling
from pdspec.core.worker import COLOCATED, DECODE, PREFILL

# The status page is the same for all; the data that it shows needs the key.
OPEN_ROUTES = ("/health", "/ready", "/")

_PAGE_POLICY = "; ".join(
    [
        "default-src 'none'",
        "script-src 'unsafe-inline'",
        "style-src 'unsafe-inline'",
        "connect-src 'self'",
        "img-src data:",
    ]
)
_HEALTH_REQUEST = Request(tokens=(0,), prompt_len=1, sampling=Sampling(max_new_tokens=2))


def operations_routes(frontend: Frontend, grpc_port: int | None, owns_workers: bool) -> APIRouter:
    """A worker has a registry too, holding only itself; it gives its `grpc_port`, and a balancer None.

    Only a process that `owns_workers` exports their metrics, so that scraping every process counts nothing twice.
    """
    router = APIRouter()
    dispatcher = frontend.dispatcher
    registry = dispatcher.registry
    is_balancer = grpc_port is None

    def own_worker() -> WorkerClient:
        if not registry.clients:
            raise UnavailableError("the worker is starting")
        return registry.clients[0]

    def serving_workers() -> list[WorkerClient]:
        if is_balancer:
            return [client for group in registry.groups() for client in group.decode]
        return [own_worker()]

    @router.get("/", include_in_schema=False)
    async def status_page() -> Response:
        page = resources.files("pdspec.api.ops").joinpath("status.html").read_text(encoding="utf-8")
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    @router.get("/health")
    async def health() -> Response:
        """A worker whose engine stops making progress exits, so an answer here means that it has not."""
        return Response()

    @router.get("/ready")
    async def ready() -> Response:
        frontend.check_open()
        if is_balancer:
            registry.check_ready()
        elif not own_worker().usable:
            raise UnavailableError(f"the worker is {own_worker().state}")
        return Response()

    @router.get("/health_generate")
    async def health_generate() -> Response:
        if is_balancer:
            state = RequestState("health", _HEALTH_REQUEST, on_tokens=lambda step: True)
            await dispatcher.serve(registry.groups()[0].model, state)
            return Response()
        client = own_worker()
        with Attempt("health") as attempt:
            attempt.join(client)
            client.send(m.Generate(attempt.id, _HEALTH_REQUEST))
            await attempt.expect(m.Tokens)
        return Response()

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        by_name = {client.info.model_name: client.info for client in serving_workers()}
        cards = [
            {
                "id": name,
                "object": "model",
                "created": 0,
                "owned_by": "pdspec",
                "max_model_len": info.context_length,
            }
            for name, info in by_name.items()
        ]
        return {"object": "list", "data": cards}

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info() -> dict[str, Any]:
        info = serving_workers()[0].info
        return {
            "model_path": info.model_path,
            "tokenizer_path": info.tokenizer_path,
            "is_generation": True,
        }

    @router.get("/server_info")
    @router.get("/get_server_info")
    async def server_info() -> dict[str, Any]:
        if is_balancer:
            return await cluster_report(frontend)
        client = own_worker()
        report = worker_report(client, await client.stats())
        return report | {"grpc_port": grpc_port, "traffic": traffic_report(frontend)}

    @router.get("/flush_cache")
    @router.post("/flush_cache")
    async def flush_cache() -> Response:
        await asyncio.gather(*map(lifecycle.flush, registry.clients))
        return Response()

    @router.get("/metrics")
    async def export() -> Response:
        takes_requests = is_balancer or own_worker().info.role == COLOCATED
        worker_metrics = CollectorRegistry()
        if owns_workers:
            worker_metrics.register(WorkerMetrics(await all_stats(registry)))
        if is_balancer:
            usable_roles = [client.info.role for client in registry.clients if client.usable]
            for role in (PREFILL, DECODE):
                dispatcher.metrics.workers.labels(role).set(usable_roles.count(role))
        text = generate_latest(worker_metrics)
        if takes_requests:
            text = generate_latest(dispatcher.metrics.registry) + text
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return router
