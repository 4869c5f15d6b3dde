"""What /server_info says about workers and traffic."""

import asyncio
import dataclasses
from typing import Any

from pdspec import __version__
from pdspec.api.frontend import Frontend
from pdspec.balancer.registry import Registry
from pdspec.balancer.worker_client import WorkerClient
from pdspec.core.errors import UnavailableError
from pdspec.core.worker import PREFILL, WorkerStats

# The fields of WorkerStats that are reported under their own names.
_STATS_FIELDS = (
    "running_requests",
    "queued_requests",
    "preemptions",
    "stalled_pages",
    "speculating",
    "decode_steps",
    "decode_tokens",
    "handoff_bytes",
    "handoff_seconds",
    "handoff_failures",
    "prompt_tokens",
    "cached_tokens",
    "draft_depth",
    "cost_error",
    "recomputed_tokens",
    "kernel_fallbacks",
    "encoded_images",
    "encode_seconds",
)


def own_worker(registry: Registry) -> WorkerClient:
    """A worker has a registry too, holding only itself."""
    if not registry.clients:
        raise UnavailableError("the worker is starting")
    return registry.clients[0]


async def all_stats(registry: Registry) -> list[tuple[WorkerClient, WorkerStats]]:
    """Of the workers that respond, by URL."""
    clients = sorted(registry.clients, key=lambda client: client.url)
    results = await asyncio.gather(*(client.stats() for client in clients), return_exceptions=True)
    pairs = zip(clients, results, strict=True)
    return [(client, stats) for client, stats in pairs if isinstance(stats, WorkerStats)]


async def cluster_report(frontend: Frontend) -> dict[str, Any]:
    registry = frontend.dispatcher.registry
    reports = [worker_report(client, stats) for client, stats in await all_stats(registry)]
    prefill = [report for report in reports if report["role"] == PREFILL]
    decode = [report for report in reports if report["role"] != PREFILL]
    # As one server would give them. Of several models, these are the first decode worker's.
    paths = {name: report[name] for report in decode[:1] for name in ("model_path", "tokenizer_path")}
    replicas = {"dp_size": len(decode)}  # by which SGLang's benchmark multiplies one worker's batch
    return paths | {
        "prefill": prefill,
        "decode": decode,
        "internal_states": [state | replicas for report in decode for state in report["internal_states"]],
        "problems": registry.problems(),
        "auto_balance": frontend.dispatcher.config.auto_balance,
        "role_changes": [
            {"time": each.time, "url": each.url, "from": each.old_role, "to": each.new_role, "reason": each.reason}
            for each in registry.role_log.changes
        ],
        "traffic": traffic_report(frontend),
        "version": __version__,
    }


def worker_report(client: WorkerClient, stats: WorkerStats) -> dict[str, Any]:
    info = client.info
    acceptance_length = stats.decode_tokens / stats.decode_steps if stats.decode_steps else 0.0
    internal_state = {
        "avg_spec_accept_length": acceptance_length,
        "effective_max_running_requests_per_dp": info.max_running_requests or None,
        "memory_usage": {"token_capacity": info.pool_tokens},
    }
    report = {
        "url": client.url,
        "role": info.role,
        "state": client.state,
        "boot_id": info.endpoint.boot_id,
        "version": __version__,
        "model_path": info.model_path,
        "tokenizer_path": info.tokenizer_path,
        "served_model_name": info.model_name,
        "has_image_understanding": info.takes_images,
        "context_length": info.context_length,
        "max_total_num_tokens": info.pool_tokens,
        "fingerprint": dataclasses.asdict(info.fingerprint),
        "transfer_backend": info.endpoint.transport,
        "kv_pages": {
            "total": info.pool_pages or info.pool_tokens // info.fingerprint.page_size,
            "free": stats.free_pages,
            "cached": stats.cached_pages,
            "held": stats.held_pages,
        },
        "cache_tiers": [dataclasses.asdict(tier) for tier in stats.tiers],
        "internal_states": [internal_state],
    }
    return report | {name: getattr(stats, name) for name in _STATS_FIELDS}


def traffic_report(frontend: Frontend) -> dict[str, float]:
    """Running totals, from which the status page takes its rates."""
    totals = {
        "live_requests": len(frontend.live),
        "waiting": frontend.waiting,
        "tokens": float(frontend.traffic.tokens),
    }
    samples = frontend.dispatcher.metrics.registry
    for name in ("time_to_first_token", "time_per_token"):
        for part in ("sum", "count"):
            totals[f"{name}_{part}"] = samples.get_sample_value(f"pdspec_{name}_seconds_{part}") or 0
    return totals
