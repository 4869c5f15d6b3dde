"""Changes of role, and other calls to a worker whose session ends under them."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from pdspec.rpc import worker_pb2
from pdspec.worker.service import WorkerService
from tests.support.cluster import PLAIN, colocated, split


def test_an_idle_worker_changes_its_role_forty_times_while_it_is_watched(tiny):
    done = threading.Event()

    def watch():
        statuses = set()
        while not done.wait(0.01):
            statuses |= {cluster.call(path)[0] for path in ("/server_info", "/metrics")}
        return statuses

    with split(tiny, PLAIN, counts=(2, 1)) as cluster, ThreadPoolExecutor(1) as pool:
        spare = cluster.urls[1]
        expected = cluster.ids("abc")
        cluster.wait_idle()
        watcher = pool.submit(watch)
        try:
            for role in ("decode", "prefill") * 20:
                cluster.ok("/admin/configure", {"url": spare, "cordon": True})
                cluster.ok("/admin/configure", {"url": spare, "role": role})
                (worker,) = (worker for worker in cluster.workers() if worker["url"] == spare)
                assert (worker["role"], worker["state"]) == (role, "serving")
        finally:
            done.set()
        assert watcher.result() == {200}
        assert cluster.ids("abc") == expected


def test_a_response_that_comes_after_the_session_has_ended_still_arrives(tiny, monkeypatch):
    configure = WorkerService.Configure

    async def late(service, request, context):
        response = await configure(service, request, context)
        while request.role and not client.lost:
            await asyncio.sleep(0.01)
        return response

    monkeypatch.setattr(WorkerService, "Configure", late)
    with split(tiny, PLAIN) as cluster:
        client = cluster.registry.clients[0]
        cluster.ok("/admin/configure", {"url": client.url, "cordon": True})
        cluster.ok("/admin/configure", {"url": client.url, "role": "decode"})


def test_a_call_to_a_worker_that_is_removed_meanwhile_gets_its_response(tiny, monkeypatch):
    called = threading.Event()

    async def late(service, request, context):
        called.set()
        while not client.lost:
            await asyncio.sleep(0.01)
        return worker_pb2.Empty()

    monkeypatch.setattr(WorkerService, "Configure", late)
    with split(tiny, PLAIN) as cluster:
        client = cluster.registry.clients[0]
        connection = cluster.send("/admin/configure", {"url": client.url, "cordon": True})
        assert called.wait(30)
        cluster.ok("/admin/remove_worker", {"url": client.url})
        assert connection.getresponse().status == 200


def test_an_unforeseen_error_has_the_usual_form(tiny):
    with colocated(tiny, PLAIN) as server:
        server.frontend.dispatcher.choose_group = lambda name: 1 / 0
        status, response = server.call("/generate", {"text": "a"})
        assert (status, response["error"]["type"]) == (500, "server_error")
