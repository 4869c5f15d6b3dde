"""What /server_info adds so that the status page can tell a failure, a restart and the current speed."""

import secrets
import time
from typing import Any

from pdspec.api.frontend import Frontend
from pdspec.api.ops.roster import Roster
from pdspec.core.errors import UnavailableError
from pdspec.core.worker import DRAINING, SERVING


class StatusReport:
    def __init__(self, frontend: Frontend, roster: Roster) -> None:
        self._frontend = frontend
        self._roster = roster
        self._boot_id = secrets.token_hex(8)
        self._began = time.monotonic()

    def of_worker(self, report: dict[str, Any]) -> dict[str, Any]:
        return report | {"traffic": report["traffic"] | self._clocks()}

    def of_balancer(self, report: dict[str, Any]) -> dict[str, Any]:
        reported = {worker["url"] for worker in report["prefill"] + report["decode"]}
        members = self._frontend.dispatcher.registry.members
        for worker in report["prefill"] + report["decode"]:
            worker["member"] = worker["url"] in members
        return report | {
            "state": self._state(reported),
            "boot_id": self._boot_id,
            "absent_workers": self._roster.absent(reported),
            "traffic": report["traffic"] | self._clocks(),
        }

    def _clocks(self) -> dict[str, float]:
        return {
            "uptime_seconds": time.monotonic() - self._began,
            "decoding_seconds": self._frontend.traffic.decoding_seconds(),
        }

    def _state(self, reported: set[str]) -> str:
        if self._frontend.closing:
            return DRAINING
        try:
            groups = self._frontend.dispatcher.registry.groups()
        except UnavailableError:
            groups = []
        # A frozen worker stays in its group until its pings time out.
        can_decode = any(client.url in reported for group in groups for client in group.decode)
        return SERVING if can_decode else "unavailable"
