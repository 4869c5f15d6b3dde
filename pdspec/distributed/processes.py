"""A rank other than 0, as a child process."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator

from pdspec.distributed.channel import Channel, Failed, Message, Start, encode

_STOP_SECONDS = 5


class RankProcess:
    def __init__(self, start: Start) -> None:
        self.rank = start.rank
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "pdspec.engine.follower"]
            # In a group of its own, so that Ctrl-C reaches only its parent, and requests finish first.
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)
        self._channel = Channel(ours)
        self.send(encode(start))

    def send(self, line: bytes) -> None:
        with contextlib.suppress(OSError):  # it has died, which `receive` reports
            self._channel.send(line)

    def receive(self) -> Iterator[Message]:
        """However the process ends, a Failed says so."""
        yield from self._channel.receive()
        yield Failed(self.rank, f"exit status {self._process.wait()}")

    def close(self) -> None:
        self._channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()
