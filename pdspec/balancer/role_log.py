"""The changes of role that a balancer has seen, whoever made them."""

import logging
import time
from collections import OrderedDict, deque
from typing import NamedTuple

from pdspec.core.worker import BY_OPERATOR, WorkerInfo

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
        self._roles: OrderedDict[str, str] = OrderedDict()  # by boot id, so that a restart is no change

    def joined(self, url: str, info: WorkerInfo) -> None:
        boot_id = info.endpoint.boot_id
        old_role = self._roles.pop(boot_id, info.role)
        self._roles[boot_id] = info.role
        if len(self._roles) > _WORKERS:
            self._roles.popitem(last=False)
        if old_role != info.role:
            reason = info.role_reason or BY_OPERATOR
            self.changes.append(RoleChange(time.time(), url, old_role, info.role, reason))
            log.info("The worker at %s has changed from %s to %s. %s", url, old_role, info.role, reason)
