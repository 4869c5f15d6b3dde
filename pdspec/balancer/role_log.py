"""The changes of role that a balancer has seen, whoever made them."""

import logging
import time
from collections import OrderedDict, deque
from typing import NamedTuple

from pdspec.core.worker import BY_OPERATOR, DECODE, PREFILL, Fingerprint, WorkerInfo

log = logging.getLogger(__name__)

_CHANGES = 20
_WORKERS = 4096


class RoleChange(NamedTuple):
    time: float  # unix seconds
    url: str
    old_role: str
    new_role: str
    reason: str


class RoleLog:
    def __init__(self) -> None:
        self.changes: deque[RoleChange] = deque(maxlen=_CHANGES)
        # By boot id, so that a restart is no change.
        self._roles: OrderedDict[str, tuple[str, Fingerprint]] = OrderedDict()

    def has_seen_both_roles(self, fingerprint: Fingerprint) -> bool:
        return all((role, fingerprint) in self._roles.values() for role in (PREFILL, DECODE))

    def joined(self, url: str, info: WorkerInfo) -> None:
        boot_id = info.endpoint.boot_id
        joined = info.role, info.fingerprint
        old_role, _ = self._roles.pop(boot_id, joined)
        self._roles[boot_id] = joined
        if len(self._roles) > _WORKERS:
            self._roles.popitem(last=False)
        if old_role != info.role:
            reason = info.role_reason or BY_OPERATOR
            self.changes.append(RoleChange(time.time(), url, old_role, info.role, reason))
            log.info("The worker at %s has changed from %s to %s. %s", url, old_role, info.role, reason)
