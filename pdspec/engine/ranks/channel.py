"""What ranks say to each other, as lines of JSON over a socket pair. A closed socket means that the other has died."""

import dataclasses
import json
import socket
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pdspec.core import config, plan, request
from pdspec.core.messages import Endpoint


@dataclass(frozen=True, slots=True)
class Start:
    config: config.EngineConfig
    rank: int
    boot_id: str
    meeting_file: str


@dataclass(frozen=True, slots=True)
class Started:
    metadata: bytes  # of its transport


@dataclass(frozen=True, slots=True)
class Failed:
    reason: str


@dataclass(frozen=True, slots=True)
class ReadPages:
    id: str
    source: Endpoint
    remote: Sequence[int]
    local: Sequence[int]


@dataclass(frozen=True, slots=True)
class ReadEnded:
    id: str
    error: str | None


Message = Start | Started | Failed | plan.Plan | ReadPages | ReadEnded

_RECORDS = {
    name: value
    for names in (vars(config), vars(plan), vars(request), globals())
    for name, value in list(names.items())
    if isinstance(value, type) and dataclasses.is_dataclass(value)
}


def encode(message: Message) -> bytes:
    return json.dumps(message, default=_flatten, separators=(",", ":")).encode() + b"\n"


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._lock = threading.Lock()

    def send(self, line: bytes) -> None:
        with self._lock:
            self._socket.sendall(line)

    def receive(self) -> Iterator[Message]:
        try:
            with self._socket.makefile("rb") as lines:
                yield from (json.loads(line, object_hook=_restore) for line in lines if line.endswith(b"\n"))
        except ConnectionError:
            return

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def _flatten(value: Any) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    return {type(value).__name__: [getattr(value, field.name) for field in dataclasses.fields(value)]}


def _restore(flat: dict[str, Any]) -> Any:
    ((name, fields),) = flat.items()
    if name == "bytes":
        return bytes.fromhex(fields)
    record = _RECORDS[name](*(tuple(field) if isinstance(field, list) else field for field in fields))
    return dataclasses.replace(record, phase=plan.Phase(record.phase)) if isinstance(record, plan.Plan) else record
