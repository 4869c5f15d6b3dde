"""The key-value store through which the process group of a worker over several hosts finds itself.

PyTorch's TCPStore lets anyone who reaches its port read and write. This one is a table in rank 0, which the others
reach over the channels that they already have.
"""

import threading
import time
from collections.abc import Callable
from datetime import timedelta

from torch._C._distributed_c10d import Store

from pdspec.distributed.channel import StoreRequest

_POLL_SECONDS = 0.01
_TIMEOUT = timedelta(hours=1)  # ranks load at different speeds, and rank 0 notices a lost one


class Table:
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def apply(self, request: StoreRequest) -> bytes | None:
        """The key's value afterwards, or for `delete`, before. It never waits."""
        key = request.key
        with self._lock:
            value = self._values.get(key)
            match request.operation:
                case "set":
                    self._values[key] = request.value
                case "add":
                    self._values[key] = b"%d" % (int(value or 0) + int(request.value))
                case "compare_set" if (value or b"") == request.expected:
                    self._values[key] = request.value
                case "delete":
                    return self._values.pop(key, None)
            return self._values.get(key)


class RelayedStore(Store):
    """PyTorch calls it from C++, so the methods' names and arguments are its own."""

    def __init__(self, rank: int, apply: Callable[[StoreRequest], bytes | None]) -> None:
        super().__init__()
        self._rank = rank
        self._apply = apply
        self._lock = threading.Lock()  # one request at a time, as NCCL's monitor has its own thread

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, value)

    def get(self, key: str) -> bytes:
        return self._await(key, _TIMEOUT)

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, str(value)) or 0)

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        value = self._ask("compare_set", key, desired_value, expected_value)
        return _as_bytes(expected_value) if value is None else value

    def deleteKey(self, key: str) -> bool:
        return self._ask("delete", key) is not None

    def check(self, keys: list[str]) -> bool:
        return all(self._ask("get", key) is not None for key in keys)

    def wait(self, keys: list[str], timeout: timedelta = _TIMEOUT) -> None:
        for key in keys:
            self._await(key, timeout)

    def clone(self) -> "RelayedStore":
        return self

    def _await(self, key: str, timeout: timedelta) -> bytes:
        deadline = time.monotonic() + timeout.total_seconds()
        while (value := self._ask("get", key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"no rank set {key} in {timeout.total_seconds():g} s")
            time.sleep(_POLL_SECONDS)
        return value

    def _ask(self, operation: str, key: str, value: str | bytes = b"", expected: str | bytes = b"") -> bytes | None:
        with self._lock:
            return self._apply(StoreRequest(self._rank, operation, key, _as_bytes(value), _as_bytes(expected)))


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
