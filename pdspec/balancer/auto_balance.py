"""`--auto-balance`: reads the workers, asks the policy, and starts the moves that it decides on.

Balancers do not know of each other, so they agree through the workers. A balancer claims the workers that it would
move, and only then reads them all again. It goes on if nothing has changed and nobody else has a claim. Of two that
decide at once, the later to claim sees the other's claim, so they never both go on.
"""

import asyncio
import contextlib
import logging
import random
import secrets
import time
from collections import defaultdict

from pdspec.balancer.metrics import Metrics
from pdspec.balancer.registry import Registry
from pdspec.balancer.role_loads import Reading
from pdspec.balancer.role_policy import Decision, Pace, RolePolicy
from pdspec.balancer.worker_client import WorkerClient
from pdspec.core.errors import PdspecError
from pdspec.core.worker import CLAIM, COLOCATED, MOVED, RELEASE, START, Fingerprint, Move

log = logging.getLogger(__name__)

Readings = dict[WorkerClient, Reading]


class AutoBalancer:
    def __init__(self, registry: Registry, metrics: Metrics, pace: Pace) -> None:
        self._registry = registry
        self._metrics = metrics
        self._pace = pace
        self._id = secrets.token_hex(8)
        self._policies: dict[Fingerprint, RolePolicy] = {}
        self._fixed: set[WorkerClient] = set()  # the log has said that these cannot move

    async def run(self) -> None:
        while True:
            # Uneven, so that two balancers that have got in each other's way do not do so again.
            await asyncio.sleep(self._pace.reading * random.uniform(0.8, 1.2))
            by_fingerprint = await self.read()
            self._note_fixed(by_fingerprint)
            self._policies = {key: self._policies.get(key) or RolePolicy(self._pace) for key in by_fingerprint}
            for fingerprint, readings in by_fingerprint.items():
                policy = self._policies[fingerprint]
                if not policy.was_complete:  # a worker may have come and gone between two readings
                    policy.was_complete = self._registry.role_log.has_seen_both_roles(fingerprint)
                if decision := policy.decide(time.monotonic(), list(readings.values())):
                    await self.carry_out(decision, readings)

    async def read(self) -> dict[Fingerprint, Readings]:
        """The workers that have a role and respond."""
        await self._registry.await_rejoins(None)
        clients = [client for client in self._registry.clients if client.info.role != COLOCATED and not client.retired]
        by_fingerprint: dict[Fingerprint, Readings] = defaultdict(dict)
        for client, reading in zip(clients, await asyncio.gather(*map(self._read_one, clients)), strict=True):
            if reading:
                by_fingerprint[client.info.fingerprint][client] = reading
        return by_fingerprint

    async def carry_out(self, decision: Decision, readings: Readings) -> bool:
        """Says whether any worker moved."""
        movers = [client for client in readings if client.url in decision.urls]
        started = []
        try:
            for client in sorted(movers, key=lambda client: client.info.endpoint.boot_id):
                await client.move(Move(CLAIM, self._id, decision.role))
            fresh = (await self.read()).get(movers[0].info.fingerprint, {})
            if not self._still_holds(readings, fresh):
                return False
            for client in movers:
                await client.move(Move(START, self._id, decision.role, decision.reason))
                started.append(client)
                self._metrics.role_moves.labels(decision.role).inc()
                log.info("Moving the worker at %s to %s. %s", client.url, decision.role, decision.reason)
        except PdspecError as error:
            log.info("A move to %s is put off, as %s", decision.role, error)
        finally:
            await asyncio.gather(*(self._release(client) for client in movers if client not in started))
        return bool(started)

    def _still_holds(self, readings: Readings, fresh: Readings) -> bool:
        def layout(readings: Readings) -> dict[WorkerClient, tuple[str, frozenset[str]]]:
            return {client: (reading.state, reading.partners) for client, reading in readings.items()}

        is_alone = all(reading.stats.claimed_by in ("", self._id) for reading in fresh.values())
        return is_alone and layout(fresh) == layout(readings)

    async def _release(self, client: WorkerClient) -> None:
        with contextlib.suppress(PdspecError):  # a claim lapses by itself
            await client.move(Move(RELEASE, self._id))

    async def _read_one(self, client: WorkerClient) -> Reading | None:
        try:
            stats = await client.stats()
        except PdspecError:
            return None
        state = stats.state or client.state
        if stats.role not in ("", client.info.role):  # it has just changed, and will join again
            state = MOVED
        partners = frozenset(other.url for other in self._registry.pairs.working_with(client))
        return Reading(client.url, time.monotonic(), client.info, state, stats, partners)

    def _note_fixed(self, by_fingerprint: dict[Fingerprint, Readings]) -> None:
        causes = {client: "is colocated" for client in self._registry.clients if client.info.role == COLOCATED}
        for readings in by_fingerprint.values():
            causes |= {client: "runs an older release" for client, each in readings.items() if not each.can_move}
        for client in causes.keys() - self._fixed:
            log.warning("--auto-balance cannot move the worker at %s, which %s", client.url, causes[client])
        self._fixed = {client for client in self._fixed if not client.lost} | causes.keys()
