"""Runs reads on one thread for each peer, so that a stuck peer holds up only itself."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pdspec.core.messages import Endpoint
from pdspec.transfer.interface import WorkerConnection, WorkerTransport

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0  # between looks at whether an idle peer has gone
_CALLS_IN_TIMEOUT = 4  # so a link may slow down by this factor before it is taken for stuck

_MEASURE_BYTES = 64 << 20
_MEASURE_PAGES = 256
_MEASURE_ROUNDS = 5
_MEASURE_GROWTH = 8
_MEASURE_SECONDS = 0.05  # a round that takes this long is large enough


@dataclass(eq=False, slots=True)
class Read:
    id: str
    source: Endpoint
    remote: Sequence[int]
    local: Sequence[int]
    probe: bool = False  # its one page holds nothing, so it can be reread to measure the link
    is_state: bool = False  # its pages are one recurrent state
    began: bool = False
    seconds: float = 0.0  # its share of the time of the batch that it went in
    cancelled: bool = False
    error: str | None = None

    @property
    def goes_alone(self) -> bool:
        return self.probe or self.is_state


@dataclass(eq=False, slots=True)
class _Peer:
    endpoint: Endpoint
    wake: threading.Condition
    reads: deque[Read] = field(default_factory=deque)
    progress_at: float = math.inf  # when its thread last got something done; infinite if idle
    # The rest belongs to the peer's thread.
    connection: WorkerConnection | None = None
    measured: bool = False
    pages_per_call: float = math.inf  # the most in one call to the transport, by the last one's speed


class KvReader:
    """Only a peer's own thread opens, uses and closes its connection, so none is closed under a read."""

    def __init__(
        self,
        transport: WorkerTransport,
        on_end: Callable[[Read], None],
        *,
        page_bytes: int = 1,
        batch_pages: int = 0,
        timeout: float = math.inf,
    ) -> None:
        """`on_end` is called once for each read, on another thread, once nothing more can be written.

        Each call into a transport waits for the GIL, so queued reads go together, up to `batch_pages`.
        """
        self._transport = transport
        self._on_end = on_end
        self._page_bytes = page_bytes
        self._batch_pages = batch_pages
        self._timeout = timeout
        self._lock = threading.Lock()
        self._peers: dict[Endpoint, _Peer] = {}
        self._closing = False

    def start(self, read: Read) -> None:
        with self._lock:
            peer = self._peers.get(read.source)
            if peer is None:
                peer = _Peer(read.source, threading.Condition(self._lock))
                self._peers[read.source] = peer
                threading.Thread(target=self._serve, args=[peer], name="kv-reader", daemon=True).start()
            peer.reads.append(read)
            peer.wake.notify()

    def cancel(self, read: Read) -> bool:
        """True if the read had not begun. Then it never will, and `on_end` is not called for it."""
        with self._lock:
            read.cancelled = not read.began
            return read.cancelled

    def stuck(self) -> set[Endpoint]:
        """The peers whose reads have made no progress for the length of the timeout."""
        long_ago = time.monotonic() - self._timeout
        with self._lock:
            return {peer.endpoint for peer in self._peers.values() if peer.progress_at < long_ago}

    def close(self) -> None:
        with self._lock:
            self._closing = True
            for peer in self._peers.values():
                peer.wake.notify()

    def _serve(self, peer: _Peer) -> None:
        while True:
            if batch := self._next_batch(peer):
                self._run(peer, batch)
                continue
            # A connection can keep a dead peer's device memory from being freed. A live one is
            # never dropped for being idle, since UCX keeps only its first mapping of a GPU's memory
            # open between reads.
            if peer.connection and (self._closing or not peer.connection.alive()):
                self._disconnect(peer)
            with self._lock:
                if not peer.connection and not peer.reads:
                    del self._peers[peer.endpoint]
                    return

    def _next_batch(self, peer: _Peer) -> list[Read]:
        """Empty if none came in a while."""
        with self._lock:
            if not peer.reads and not self._closing:
                peer.progress_at = math.inf
                peer.wake.wait(_CHECK_SECONDS)
            peer.progress_at = time.monotonic()
            batch: list[Read] = []
            room = min(self._batch_pages, peer.pages_per_call)
            while peer.reads:
                read = peer.reads[0]
                if read.cancelled:
                    peer.reads.popleft()
                    continue
                if batch and (len(read.local) > room or read.goes_alone or batch[0].goes_alone):
                    break
                read.began = True
                room -= len(read.local)
                batch.append(peer.reads.popleft())
            return batch

    def _run(self, peer: _Peer, batch: list[Read]) -> None:
        remote = [page for read in batch for page in read.remote]
        local = [page for read in batch for page in read.local]
        began = time.monotonic()
        failure = None
        try:
            if not peer.connection:
                peer.connection = self._transport.connect(peer.endpoint)
            if batch[0].is_state:
                peer.connection.read_state(remote, local)
            else:
                self._copy(peer, peer.connection, remote, local)
            if batch[0].probe and not peer.measured:
                self._measure(peer, peer.connection, batch[0])
        except Exception as error:  # whatever went wrong, the engine must hear that the reads are over
            failure = str(error) or repr(error)
            self._disconnect(peer)
        seconds_per_page = (time.monotonic() - began) / max(len(local), 1)
        for read in batch:
            read.error = failure
            read.seconds = seconds_per_page * len(read.local)
            self._on_end(read)

    def _copy(self, peer: _Peer, connection: WorkerConnection, remote: list[int], local: list[int]) -> float:
        """Returns the seconds taken. A call shows no progress until it ends, so a slow link gets smaller ones."""
        began = time.monotonic()
        first = 0
        while first < len(local):
            count = int(min(len(local) - first, peer.pages_per_call))
            called_at = time.monotonic()
            connection.read(remote[first : first + count], local[first : first + count])
            peer.progress_at = time.monotonic()
            pages_per_second = count / max(peer.progress_at - called_at, 1e-9)
            peer.pages_per_call = max(1, pages_per_second * self._timeout / _CALLS_IN_TIMEOUT)
            first += count
        return max(time.monotonic() - began, 1e-9)

    def _measure(self, peer: _Peer, connection: WorkerConnection, probe: Read) -> None:
        """Logs the link's speed, as the best of a few reads that grow while they are quick."""
        max_pages = max(1, min(_MEASURE_BYTES // self._page_bytes, _MEASURE_PAGES))
        pages = 1
        speed = 0.0
        for _ in range(_MEASURE_ROUNDS):
            seconds = self._copy(peer, connection, [*probe.remote] * pages, [*probe.local] * pages)
            speed = max(speed, pages * self._page_bytes / seconds)
            if seconds < _MEASURE_SECONDS:
                pages = min(pages * _MEASURE_GROWTH, max_pages)
        peer.measured = True
        link = connection.link
        summary = f"Reading KV from {peer.endpoint.host} at {speed / 1e9:.3g} GB/s, through {link.description}"
        if problem := link.problem(speed):
            log.warning("%s: %s", summary, problem)
        else:
            log.info("%s", summary)

    def _disconnect(self, peer: _Peer) -> None:
        if peer.connection:
            peer.connection.close()
        peer.connection = None
        peer.measured = False
