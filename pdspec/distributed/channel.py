"""What ranks say to each other over a socket. A closed socket means that the other has died.

A message is a line of JSON, and then the raw contents of its arrays and bytes, in order.
"""

import contextlib
import dataclasses
import io
import json
import math
import socket
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pdspec.core import config, images, request, step
from pdspec.core.messages import Endpoint


@dataclass(frozen=True, slots=True)
class Start:
    config: config.EngineConfig
    rank: int
    boot_id: str  # the worker's
    meeting_file: str  # empty for a worker over several hosts


@dataclass(frozen=True, slots=True)
class Started:
    rank: int
    metadata: bytes  # of its transport


@dataclass(frozen=True, slots=True)
class Failed:
    rank: int
    reason: str


@dataclass(frozen=True, slots=True)
class ReadPages:
    id: str
    source: Endpoint
    remote: Sequence[int]
    local: Sequence[int]
    is_state: bool


@dataclass(frozen=True, slots=True)
class ReadEnded:
    rank: int
    id: str
    error: str | None


@dataclass(frozen=True, slots=True)
class TierCall:
    tier: str
    job: int
    operation: str  # see tiers/shard.py
    keys: Sequence[bytes]
    pages: Sequence[Sequence[int]]  # for each key


@dataclass(frozen=True, slots=True)
class TierReply:
    rank: int
    job: int
    worked: Sequence[bool]  # for each key
    problem: str
    damaged: int  # entries


@dataclass(frozen=True, slots=True)
class StoreRequest:
    rank: int
    operation: str  # get, set, add, compare_set or delete
    key: str
    value: bytes
    expected: bytes


@dataclass(frozen=True, slots=True)
class StoreReply:
    rank: int
    value: bytes | None


# The rest pass only between nodes, in this order. Heartbeat, Join and Stop must keep their fields in every release,
# so that nodes of two releases can be told that they differ.


@dataclass(frozen=True, slots=True)
class Heartbeat:
    pass


@dataclass(frozen=True, slots=True)
class Join:
    node_rank: int
    settings: Sequence[tuple[str, str]]  # names and values that must be node 0's


@dataclass(frozen=True, slots=True)
class Joined:
    pass


@dataclass(frozen=True, slots=True)
class Files:
    digests: Sequence[tuple[str, str]]  # by name


@dataclass(frozen=True, slots=True)
class Load:
    """Has a node start its ranks."""

    boot_id: str


@dataclass(frozen=True, slots=True)
class Serving:
    pass


@dataclass(frozen=True, slots=True)
class Leave:
    """Asks node 0 to drain the worker."""


@dataclass(frozen=True, slots=True)
class Stop:
    reason: str  # empty if nothing went wrong
    refused: bool  # whether a flag or a file is at fault


_ToRank = Start | step.SchedulerOutput | step.Masks | ReadPages | TierCall | StoreReply
_FromRank = Started | Failed | ReadEnded | TierReply | StoreRequest
_BetweenNodes = Heartbeat | Join | Joined | Files | Load | Serving | Leave | Stop
Message = _ToRank | _FromRank | _BetweenNodes

# By name, every dataclass that a message may hold.
_RECORDS = {
    name: value
    for names in (vars(config), vars(step), vars(request), vars(images), globals())
    for name, value in list(names.items())
    if isinstance(value, type) and dataclasses.is_dataclass(value)
}


def encode(message: Message) -> bytes:
    raw: list[bytes] = []
    line = json.dumps(message, default=partial(_flatten, raw), separators=(",", ":"))
    return b"".join([line.encode(), b"\n", *raw])


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._lock = threading.Lock()

    def send(self, line: bytes) -> None:
        with self._lock:
            self._socket.sendall(line)

    def receive(self) -> Iterator[Message]:
        try:
            with self._socket.makefile("rb") as stream:
                while (line := stream.readline()).endswith(b"\n"):
                    yield json.loads(line, object_hook=partial(_restore, stream))
        except (ConnectionError, EOFError):
            return

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it is closed already
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def _flatten(raw: list[bytes], value: Any) -> dict[str, Any]:
    if isinstance(value, bytes):
        raw.append(value)
        return {"bytes": len(value)}
    if isinstance(value, np.ndarray):
        raw.append(value.astype(np.int64, copy=False).tobytes())
        return {"array": value.shape}
    fields = [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
    return {type(value).__name__: fields}


def _restore(stream: io.BufferedReader, flat: dict[str, Any]) -> Any:
    ((name, fields),) = flat.items()
    if name == "bytes":
        return _read(stream, fields)
    if name == "array":
        data = _read(stream, 8 * math.prod(fields))
        return np.frombuffer(data, np.int64).reshape(fields)
    arguments = [tuple(field) if isinstance(field, list) else field for field in fields]
    record = _RECORDS[name](*arguments)
    if isinstance(record, step.SchedulerOutput):
        record.phase = step.Phase(record.phase)
    return record


def _read(stream: io.BufferedReader, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data
