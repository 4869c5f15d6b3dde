"""What has become of the workers that give a balancer no report. The registry forgets a worker when it goes."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pdspec.balancer.registry import UNREACHED, Registry
from pdspec.balancer.worker_client import WorkerClient
from pdspec.core.worker import CORDONED, DRAINING, MOVED

_LOOK_SECONDS = 0.25
# Of the workers that are no longer members, which ones are still listed.
_KEPT_SECONDS = 600
_MOST_KEPT = 20
# A worker that changes its role leaves its session cordoned or moved, and is back within this.
_REJOIN_SECONDS = 2

_REASONS = {
    "unreached": "it has not joined yet",
    "unresponsive": "it is connected, but gives no report",
    "rejoining": "it is changing its role",
    "lost": "it exited, froze or was cut off",
    "stopped": "it drained, and has left",
    "removed": "it was taken off this balancer's list",
}


@dataclass(frozen=True, slots=True)
class _Departure:
    role: str
    state: str
    time: float  # Unix seconds
    may_rejoin: bool


class Roster:
    def __init__(self, registry: Registry, owns_workers: bool) -> None:
        self._registry = registry
        self._owns_workers = owns_workers
        self._connected: list[WorkerClient] = []  # at the last look
        self._departures: dict[str, _Departure] = {}  # by URL, oldest first

    async def watch(self) -> None:
        while True:
            self._look()
            await asyncio.sleep(_LOOK_SECONDS)

    def absent(self, reported: Collection[str]) -> list[dict[str, Any]]:
        """Each member, and each worker that left lately, whose URL is not among those `reported`."""
        self._look()
        registry = self._registry
        connected = {client.url: client for client in registry.clients}
        problems = registry.problems()
        entries = []
        for url in sorted({*registry.members, *connected, *self._departures}.difference(reported)):
            left_at = None
            if url in connected:
                role = connected[url].info.role
                state = "unresponsive"
            elif departure := self._departures.get(url):
                role = departure.role
                left_at = departure.time
                is_due = departure.may_rejoin and time.time() < left_at + _REJOIN_SECONDS
                state = "rejoining" if is_due else departure.state
            else:
                role = registry.members[url].role
                state = "unreached"
            own_problems = [problem.removeprefix(f"{url}: ") for problem in problems if problem.startswith(f"{url}: ")]
            # UNREACHED would mislead about a worker that the balancer once had.
            reasons = [_REASONS[state], *(problem for problem in own_problems if problem != UNREACHED)]
            entries.append(
                {
                    "url": url,
                    "role": role,
                    "state": state,
                    "reason": "; ".join(reasons),
                    "time": left_at,
                    "member": url in registry.members,
                }
            )
        return entries

    def _look(self) -> None:
        now = time.time()
        clients = list(self._registry.clients)
        for client in self._connected:
            if client.lost or client.state == MOVED:
                state = self._ending(client)
                may_rejoin = client.state in (CORDONED, MOVED) and state == "lost"
                self._departures[client.url] = _Departure(client.info.role, state, now, may_rejoin)
        for client in clients:
            self._departures.pop(client.url, None)
        self._connected = clients

        former = [url for url in self._departures if url not in self._registry.members]
        for url in former:
            if url not in former[-_MOST_KEPT:] or now > self._departures[url].time + _KEPT_SECONDS:
                del self._departures[url]

    def _ending(self, client: WorkerClient) -> str:
        if client.state == DRAINING:
            return "stopped"
        # `pdspec up` removes a worker only because it has exited.
        if client.retired and not self._owns_workers:
            return "removed"
        return "lost"
