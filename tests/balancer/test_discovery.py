import asyncio
import socket

from pdspec.balancer import discovery
from pdspec.balancer.registry import Member, Registry
from pdspec.core.config import Security


def test_members_follow_a_names_addresses_and_outlive_a_failing_name_server(monkeypatch):
    lookups = iter([["127.0.0.2", "::1"], None, ["127.0.0.2", "127.0.0.3"]])
    seen = []
    registry = Registry([], Security())

    def resolve(host, port, *args):
        seen.append(sorted(registry.members))
        if not (addresses := next(lookups, None)):
            raise socket.gaierror("no answer")
        return [(0, 0, 0, "", (address, port)) for address in addresses]

    async def follow():
        task = asyncio.create_task(discovery.follow(Member("http://decode.test:30000", "decode"), registry))
        while len(seen) < 4:
            await asyncio.sleep(0.01)
        task.cancel()

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(discovery, "_REFRESH_SECONDS", 0.01)
    asyncio.run(follow())
    first = ["http://127.0.0.2:30000", "http://[::1]:30000"]
    assert seen[:4] == [[], first, first, ["http://127.0.0.2:30000", "http://127.0.0.3:30000"]]
    assert [discovery.is_name(f"http://{host}:1") for host in ("a.b", "localhost", "[::1]")] == [True, False, False]
