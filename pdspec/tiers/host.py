"""Host memory, behind a GPU's pool."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from pdspec.tiers.store import Bytes


class HostMemory:
    """It takes memory only as it fills, and none of it is pinned."""

    name = "host"
    is_durable = False

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[str, Bytes] = OrderedDict()  # least recently used first
        self._used = 0
        self._lock = threading.Lock()

    def open(self) -> str:
        return ""

    def has(self, name: str) -> bool:
        return name in self._entries

    def touch(self, name: str) -> bool:
        with self._lock:
            if name not in self._entries:
                return False
            self._entries.move_to_end(name)
            return True

    def get(self, name: str, size: int) -> Bytes | None:
        return self._entries.get(name)

    def put(self, entries: Mapping[str, Bytes]) -> None:
        self.delete(list(entries))
        with self._lock:
            self._entries.update(entries)
            self._used += sum(map(len, entries.values()))
            while self._used > self.capacity:
                _, oldest = self._entries.popitem(last=False)
                self._used -= len(oldest)

    def delete(self, names: Sequence[str]) -> None:
        with self._lock:
            self._used -= sum(len(self._entries.pop(name, ())) for name in names)

    def clear(self) -> None:
        self.delete(list(self._entries))

    def used_bytes(self) -> int:
        return self._used
