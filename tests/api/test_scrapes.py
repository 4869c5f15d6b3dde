"""The totals that a gateway reads, and what SGLang's benchmark reads from /server_info."""

import asyncio
import functools
import threading

import pytest

from pdspec.api.ops import scrapes
from pdspec.balancer.worker_client import WorkerClient
from tests.support import cluster as clusters
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated, split

TOTALS = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")


@pytest.fixture(scope="module")
def balancer(tiny):
    """As `pdspec lb`, which does not export its workers' metrics."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clusters, "create_app", functools.partial(clusters.create_app, owns_workers=False))
        with split(tiny, f"{PLAIN} --max-running-requests 7", counts=(1, 2)) as cluster:
            yield cluster


def totals(server):
    """Each must have exactly one sample, with no labels."""
    samples = dict(line.rsplit(" ", 1) for line in server.ok("/metrics").splitlines())
    assert sum(name.startswith(tuple(f"pdspec_{total}" for total in TOTALS)) for name in samples) == 3
    return [float(samples[f"pdspec_{total}"]) for total in TOTALS]


def test_a_balancer_has_one_total_of_each(balancer):
    assert totals(balancer) == [0, 0, 0]
    assert "pdspec_held_pages" not in balancer.ok("/metrics")
    allowed = threading.Event()
    balancer.intercept_reads(lambda read, pool, local: allowed.wait(20) and read())
    balancer.ok("/admin/configure", {"url": balancer.urls[1], "cordon": True})
    wait_until(lambda: balancer.metric("workers", role="decode") == 1)
    connection = balancer.send("/generate", generate_body([random_prompt(64, seed) for seed in range(3)], 4))

    def counts_them():
        decode = balancer.workers()[1:]
        share = max(worker["kv_pages"]["held"] / worker["kv_pages"]["total"] for worker in decode)
        waiting, running, kv_use = totals(balancer)
        return waiting + running == 3 and kv_use == share > 0

    try:
        wait_until(counts_them)
    finally:
        connection.close()
        allowed.set()
        balancer.ok("/admin/configure", {"url": balancer.urls[1], "cordon": False})
    wait_until(lambda: totals(balancer) == [0, 0, 0])


def test_a_colocated_server_has_them_too(tiny):
    with colocated(tiny, f"{PLAIN} --max-running-requests 1") as server:
        connection = server.send("/generate", generate_body([random_prompt(8, seed) for seed in range(100)], 500))
        wait_until(lambda: (now := totals(server))[0] > 1 and now[1] == 1 and now[2] > 0)
        connection.close()


def test_scrapes_do_not_wait_for_a_stopped_worker(balancer, monkeypatch):
    stats = WorkerClient.stats
    resumed = asyncio.Event()
    stuck = []

    async def stopped(client):
        if client.url == balancer.urls[1]:
            stuck.append(client)
            await resumed.wait()
        return await stats(client)

    monkeypatch.setattr(scrapes, "_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(WorkerClient, "stats", stopped)
    for _ in range(3):
        totals(balancer)
    balancer._loop.call_soon_threadsafe(resumed.set)
    assert len(stuck) == 1


def test_server_info_has_what_sglangs_benchmark_reads(balancer, tiny):
    info = balancer.ok("/server_info")
    for report in (info, *info["prefill"], *info["decode"]):
        assert (report["model_path"], report["tokenizer_path"]) == (tiny, tiny)
        state = report["internal_states"][0]
        assert state["effective_max_running_requests_per_dp"] == 7
        assert state["memory_usage"] == {"token_capacity": 8192}
    assert info["internal_states"][0]["dp_size"] == 2
