"""A channel between two nodes. A host can vanish without closing its sockets, so silence ends it too."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator

from pdspec.distributed.channel import Channel, Heartbeat, Message, encode

SILENCE_SECONDS = 10.0
# While it loads, a process may run no Python for long: as when it opens CUDA's libraries on a network file system.
_SILENCE_WHILE_LOADING = 60.0
_HEARTBEAT_SECONDS = 1.0


class Link(Channel):
    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        sock.settimeout(_SILENCE_WHILE_LOADING)
        self.own_host: str = sock.getsockname()[0]
        self.peer_host: str = sock.getpeername()[0]
        self.ending = "its connection closed"  # why `receive` ended
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def set_loaded(self) -> None:
        """The shorter limit holds from the next message on."""
        with contextlib.suppress(OSError):
            self._socket.settimeout(SILENCE_SECONDS)

    def send(self, line: bytes) -> None:
        """A failure closes the link, so that whoever receives from it reports the loss."""
        try:
            super().send(line)
        except OSError:
            self.close()

    def receive(self) -> Iterator[Message]:
        try:
            for message in super().receive():
                if not isinstance(message, Heartbeat):
                    yield message
        except TimeoutError:
            self.ending = f"it has sent nothing for {self._socket.gettimeout():g} s"
        except OSError as error:
            self.ending = str(error)
        finally:
            self.close()

    def _beat(self) -> None:
        heartbeat = encode(Heartbeat())
        with contextlib.suppress(OSError):
            while True:
                super().send(heartbeat)
                time.sleep(_HEARTBEAT_SECONDS)
