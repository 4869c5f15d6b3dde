"""A worker's own HTTP routes reach its engine without gRPC."""

import asyncio

from pdspec.rpc.streams import taking_turns
from pdspec.worker.service import WorkerService
from tests.support.cluster import PLAIN, colocated, split


def test_a_lone_worker_opens_no_grpc_session_and_gives_the_tokens_of_a_split(tiny, monkeypatch):
    opened = []
    session = WorkerService.Session

    async def counted(self, requests, context):
        opened.append(self)
        async for batch in session(self, requests, context):
            yield batch

    monkeypatch.setattr(WorkerService, "Session", counted)
    sampling = {"temperature": 0.7, "top_p": 0.9, "sampling_seed": 3}
    with colocated(tiny, PLAIN) as server:
        alone = server.ids("a b c", **sampling)
    assert not opened
    with split(tiny, PLAIN) as cluster:
        assert cluster.ids("a b c", **sampling) == alone
    assert len(opened) == 2


def test_a_backlog_lets_other_tasks_run():
    order = []

    async def backlog(name):
        for _ in range(3):
            yield name

    async def read(name):
        async for message in taking_turns(backlog(name)):
            order.append(message)

    async def main():
        await asyncio.gather(read("a"), read("b"))

    asyncio.run(main())
    assert "".join(order) == "ababab"
