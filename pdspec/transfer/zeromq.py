"""Pages over TCP, for hosts without NIXL.

A request is three frames: the server's secret, page ids, and the offset and size of each piece
wanted of a page. Numbers are little-endian uint32. The response is one frame for each piece of each
page, or one empty frame for a refusal.
"""

import hmac
import secrets
import struct
import threading
from collections.abc import Sequence
from socket import gethostbyname

import numpy as np
import zmq
from torch import Tensor

from pdspec.core.errors import TransferError
from pdspec.core.layout import Pieces, Span
from pdspec.core.messages import Endpoint
from pdspec.transfer.links import LinkInfo
from pdspec.transfer.staging import Buffers, HostPages, StagedPages

_METADATA = struct.Struct("<H16s40s")  # port, secret, and a CURVE public key or zeros. A host may follow.
_BYTES_AT_ONCE = 16 << 20
_PAGES_AT_ONCE = 1024

_Socket = zmq.Socket[bytes]


class ZmqTransport:
    name = "zmq"

    def __init__(
        self, pool: Tensor, host: str, timeout: float, encrypted: bool = False, names_host: bool = False
    ) -> None:
        self._pages = StagedPages(pool) if pool.is_cuda else HostPages(pool)
        self._timeout = timeout
        self._secret = secrets.token_bytes(16)
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        server = self._context.socket(zmq.ROUTER)
        server.setsockopt(zmq.MAXMSGSIZE, 4 * _PAGES_AT_ONCE)
        server.setsockopt(zmq.IPV6, ":" in host)
        public_key = b""
        if encrypted:
            public_key, server.curve_secretkey = zmq.curve_keypair()
            server.curve_server = True
        port = server.bind_to_random_port(_url(host))
        self.link = f"ZeroMQ over {_url(host)}:{port}"
        self.metadata = _METADATA.pack(port, self._secret, public_key)
        if names_host:
            self.metadata += host.encode()
        threading.Thread(target=self._serve, args=[server], name="zmq-pages", daemon=True).start()

    def connect(self, peer: Endpoint, spans: Sequence[Span] = ()) -> "_Connection":
        spans = spans or [Span(0, 0, self._pages.pool.shape[1])]
        return _Connection(self._context.socket(zmq.DEALER), self._pages, peer, spans, self._timeout)

    def close(self) -> None:
        self._context.term()

    def _serve(self, server: _Socket) -> None:
        with server:
            try:
                while True:
                    sender, *request = server.recv_multipart()
                    pieces = [buffer.data for buffer in self._fetch(request)]
                    if pieces:
                        server.send_multipart([sender, *pieces], copy=False)
                    else:
                        server.send_multipart([sender, b""])
            except zmq.ContextTerminated:
                return

    def _fetch(self, request: list[bytes]) -> Buffers:
        """Empty for a request that is refused."""
        if len(request) != 3:
            return []
        secret, packed_pages, packed_pieces = request
        if not hmac.compare_digest(secret, self._secret):
            return []
        if len(packed_pages) % 4 or len(packed_pieces) % 8:
            return []
        pages = np.frombuffer(packed_pages, "<u4").tolist()
        pieces = list(struct.iter_unpack("<II", packed_pieces))
        num_pages, page_bytes = self._pages.pool.shape
        if any(page >= num_pages for page in pages):
            return []
        if any(offset + size > page_bytes for offset, size in pieces):
            return []
        return self._pages.fetch(pages, pieces)


class _Connection:
    def __init__(
        self, socket: _Socket, pages: HostPages, peer: Endpoint, spans: Sequence[Span], timeout: float
    ) -> None:
        advice = "zmq copies through host memory, so install nixl-cu13 and use the nixl transport"
        self.link = LinkInfo("ZeroMQ over TCP", pages.pool.is_cuda, advice)
        port, self._secret, key = _METADATA.unpack_from(peer.metadata)
        host = peer.metadata[_METADATA.size :].decode() or peer.host
        if any(key):
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = key
        # In milliseconds. These notice a peer that has stopped without closing its socket.
        socket.heartbeat_ivl = 2000
        socket.heartbeat_timeout = 5000
        socket.handshake_ivl = 5000
        socket.maxmsgsize = 1024 + pages.pool.shape[1]
        self._socket = socket
        self._pages = pages
        self._spans = spans
        self._timeout = timeout
        self._lost = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        socket.setsockopt(zmq.IPV6, ":" in host)
        socket.connect(f"{_url(host)}:{port}")
        self._poller = zmq.Poller()
        self._poller.register(socket, zmq.POLLIN)
        self._poller.register(self._lost, zmq.POLLIN)

    def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        self._read(remote, local, self._spans)

    def read_pieces(self, pieces: Sequence[Pieces]) -> None:
        for each in pieces:
            self._read(*each)

    def _read(self, remote: Sequence[int], local: Sequence[int], spans: Sequence[Span]) -> None:
        page_bytes = self._pages.pool.shape[1]
        at_once = max(1, min(_BYTES_AT_ONCE // page_bytes, _PAGES_AT_ONCE))
        remote_pieces = np.array([(span.remote, span.size) for span in spans], "<u4").tobytes()
        local_pieces = [(span.local, span.size) for span in spans]
        for first in range(0, len(remote), at_once):
            remote_pages = np.array(remote[first : first + at_once], "<u4").tobytes()
            self._socket.send_multipart([self._secret, remote_pages, remote_pieces])
            self._await_response()
            with self._pages.fill(local[first : first + at_once], local_pieces) as buffers:
                for buffer in buffers:  # a message's frames arrive together, so this does not wait
                    if self._socket.recv_into(buffer.data, flags=zmq.NOBLOCK) != len(buffer):
                        raise TransferError("the peer refused the read, or its pages are of another size")

    def _await_response(self) -> None:
        ready = dict(self._poller.poll(int(self._timeout * 1000)))
        if not ready:
            raise TransferError(f"no response in {self._timeout:g} s")
        if self._socket not in ready:
            raise TransferError("the connection was lost")

    def alive(self) -> bool:
        try:
            return not self._lost.poll(0)
        except zmq.ContextTerminated:
            return False

    def close(self) -> None:
        self._lost.close()
        self._socket.close()


def _url(host: str) -> str:
    return f"tcp://[{host}]" if ":" in host else f"tcp://{gethostbyname(host)}"
