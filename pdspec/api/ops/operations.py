"""The routes for probes and for reading the state of things."""

import asyncio
import dataclasses
from importlib import resources
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from pdspec import __version__
from pdspec.api.live_request import Frontend
from pdspec.api.ops.worker_metrics import WorkerMetrics
from pdspec.balancer import lifecycle
from pdspec.balancer.attempt import Exchange
from pdspec.balancer.registry import Registry
from pdspec.balancer.request_state import Journey
from pdspec.balancer.worker_client import Link
from pdspec.core import messages as m
from pdspec.core.errors import UnavailableError
from pdspec.core.request import Request, Sampling
from pdspec.core.worker import COLOCATED, DECODE, PREFILL, WorkerStats

OPEN_ROUTES = ("/health", "/ready", "/")  # the status page is the same for all; the data that it shows needs the key

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)


def operations_routes(frontend: Frontend, grpc_port: int | None, owns_workers: bool) -> APIRouter:
    """A worker has a registry too, holding only itself; it gives its `grpc_port`, and a balancer None.

    Only a process that `owns_workers` exports their metrics, so that scraping every process counts nothing twice.
    """
    router, registry, metrics = APIRouter(), frontend.dispatcher.registry, frontend.dispatcher.metrics

    def serving() -> list[Link]:
        if grpc_port is None:
            return [link for group in registry.groups() for link in group.decode]
        if not registry.links:
            raise UnavailableError("the worker is starting")
        return registry.links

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
        if frontend.closing:
            raise UnavailableError("this server is shutting down")
        if grpc_port is None:
            registry.check_ready()
        elif not serving()[0].usable:
            raise UnavailableError(f"the worker is {serving()[0].state}")
        return Response()

    @router.get("/health_generate")
    async def health_generate() -> Response:
        request = Request((0,), 1, Sampling(max_new_tokens=2))
        if grpc_port is None:
            await frontend.dispatcher.serve(registry.groups()[0].model, Journey("health", request, lambda step: True))
            return Response()
        with Exchange("health") as exchange:
            exchange.join(link := serving()[0])
            link.send(m.Generate(exchange.id, request))
            await exchange.expect(m.Tokens)
        return Response()

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        named = {link.info.model_name: link.info for link in serving()}
        cards = [
            {"id": name, "object": "model", "created": 0, "owned_by": "pdspec", "max_model_len": info.context_length}
            for name, info in named.items()
        ]
        return {"object": "list", "data": cards}

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info() -> dict[str, Any]:
        info = serving()[0].info
        return {"model_path": info.model_path, "tokenizer_path": info.tokenizer_path, "is_generation": True}

    @router.get("/server_info")
    @router.get("/get_server_info")
    async def server_info() -> dict[str, Any]:
        if grpc_port is not None:
            (link,) = serving()
            return _report(link, await link.stats()) | {"grpc_port": grpc_port, "traffic": _traffic(frontend)}
        reports = [_report(link, stats) for link, stats in await all_stats(registry)]
        prefill, decode = ([r for r in reports if (r["role"] == PREFILL) == wanted] for wanted in (True, False))
        states = [state for report in decode for state in report["internal_states"]]
        cluster = {"problems": registry.problems(), "traffic": _traffic(frontend), "version": __version__}
        return {"prefill": prefill, "decode": decode, "internal_states": states} | cluster

    @router.get("/flush_cache")
    @router.post("/flush_cache")
    async def flush_cache() -> Response:
        await asyncio.gather(*map(lifecycle.flush, registry.links))
        return Response()

    @router.get("/metrics")
    async def export() -> Response:
        workers, relays = CollectorRegistry(), grpc_port is None or serving()[0].info.role == COLOCATED
        if owns_workers:
            workers.register(WorkerMetrics(await all_stats(registry)))
        for role in (PREFILL, DECODE) if grpc_port is None else ():
            metrics.workers.labels(role).set(sum(link.usable and link.info.role == role for link in registry.links))
        return Response(
            generate_latest(metrics.registry) * relays + generate_latest(workers), media_type=CONTENT_TYPE_LATEST
        )

    return router


async def all_stats(registry: Registry) -> list[tuple[Link, WorkerStats]]:
    links = sorted(registry.links, key=lambda link: link.url)
    answers = await asyncio.gather(*(link.stats() for link in links), return_exceptions=True)
    return [(link, stats) for link, stats in zip(links, answers, strict=True) if isinstance(stats, WorkerStats)]


def _traffic(frontend: Frontend) -> dict[str, float]:
    """Running totals, from which the status page takes its rates."""
    totals = {"live_requests": len(frontend.live), "waiting": frontend.waiting, "tokens": float(frontend.tokens)}
    for name in ("time_to_first_token", "time_per_token"):
        for part in ("sum", "count"):
            value = frontend.dispatcher.metrics.registry.get_sample_value(f"pdspec_{name}_seconds_{part}")
            totals[f"{name}_{part}"] = value or 0
    return totals


def _report(link: Link, stats: WorkerStats) -> dict[str, Any]:
    info, pages = link.info, {"free": stats.free_pages, "cached": stats.cached_pages, "held": stats.held_pages}
    accept_length = stats.decode_tokens / stats.decode_steps if stats.decode_steps else 0.0
    plain = "running_requests queued_requests preemptions stalled_pages speculating decode_steps decode_tokens"
    plain += " handoff_bytes handoff_seconds handoff_failures prompt_tokens cached_tokens draft_depth cost_error"
    plain += " recomputed_tokens kernel_fallbacks"
    return {
        "url": link.url,
        "role": info.role,
        "state": link.state,
        "boot_id": info.endpoint.boot_id,
        "version": __version__,
        "model_path": info.model_path,
        "context_length": info.context_length,
        "max_total_num_tokens": info.pool_tokens,
        "fingerprint": dataclasses.asdict(info.fingerprint),
        "transfer_backend": info.endpoint.transport,
        "kv_pages": {"total": info.pool_tokens // info.fingerprint.page_size} | pages,
        "internal_states": [{"avg_spec_accept_length": accept_length}],
    } | {name: getattr(stats, name) for name in plain.split()}
