"""Runs reads off the engine's thread, with one thread for each peer, so that a stuck peer holds up only itself."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pdspec.core.messages import Endpoint
from pdspec.transfer.interface import Connection, Transport

log = logging.getLogger(__name__)

_IDLE_SECONDS = 600  # after which a peer's connection and thread are dropped


@dataclass(eq=False, slots=True)
class Read:
    id: str
    source: Endpoint
    remote: Sequence[int]
    local: Sequence[int]
    began: float = 0.0
    seconds: float = 0.0
    cancelled: bool = False
    error: str | None = None


class Puller:
    def __init__(self, transport: Transport, on_end: Callable[[Read], None]) -> None:
        """`on_end` is called once for each read, on another thread, when nothing more will be written to its pages."""
        self._transport = transport
        self._on_end = on_end
        self._lock = threading.Lock()
        self._peers: dict[Endpoint, queue.SimpleQueue[Read | None]] = {}

    def start(self, read: Read) -> None:
        with self._lock:
            if read.source not in self._peers:
                self._peers[read.source] = queue.SimpleQueue()
                threading.Thread(target=self._serve_peer, args=[read.source], name="puller", daemon=True).start()
            self._peers[read.source].put(read)

    def cancel(self, read: Read) -> bool:
        """True if the read had not begun. Then it never will, and `on_end` is not called for it."""
        with self._lock:
            read.cancelled = not read.began
            return read.cancelled

    def close(self) -> None:
        with self._lock:
            for reads in self._peers.values():
                reads.put(None)

    def _serve_peer(self, peer: Endpoint) -> None:
        connection: Connection | None = None
        while read := self._next_read(peer):
            with self._lock:
                if read.cancelled:
                    continue
                read.began = time.monotonic()
            try:
                connection = connection or self._connect(peer)
                connection.read(read.remote, read.local)
            except Exception as error:  # whatever went wrong, the engine must hear that the read is over
                read.error = str(error) or repr(error)
                if connection:
                    connection.close()
                connection = None
            read.seconds = time.monotonic() - read.began
            self._on_end(read)
        if connection:
            connection.close()

    def _connect(self, peer: Endpoint) -> Connection:
        log.info("Reading KV from %s through %s", peer.host, self._transport.link)
        return self._transport.connect(peer)

    def _next_read(self, peer: Endpoint) -> Read | None:
        reads = self._peers[peer]
        while True:
            try:
                return reads.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if reads.empty():
                        del self._peers[peer]
                        return None
