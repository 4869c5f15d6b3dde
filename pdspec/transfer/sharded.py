"""Reads between any tensor-parallel sizes. Each rank takes its heads from the ranks that have them."""

import dataclasses
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from pdspec.core.errors import TransferError
from pdspec.core.layout import PageLayout, Rank, Span
from pdspec.core.messages import Endpoint
from pdspec.transfer.interface import Connection, Transport

_LENGTH = struct.Struct("<I")

# Has the other ranks start the same read. Each future gives its rank's error, or None.
Delegate = Callable[[Endpoint, Sequence[int], Sequence[int]], list[Future[str | None]]]


class ShardedTransport:
    """One rank's transport, addressed by worker. A worker's metadata is that of each rank in turn."""

    def __init__(
        self,
        own: Transport,
        layout: PageLayout,
        rank: Rank,
        others: Sequence[bytes] = (),
        delegate: Delegate = lambda peer, remote, local: [],
    ) -> None:
        self.name = own.name
        self.link = own.link
        self.metadata = b"".join(_LENGTH.pack(len(each)) + each for each in (own.metadata, *others))
        self._own = own
        self._layout = layout
        self._rank = rank
        self._delegate = delegate

    def connect(self, peer: Endpoint, spans: Sequence[Span] = ()) -> Connection:
        ranks = _split(peer.metadata)
        parts: list[Connection] = []
        try:
            for source, wanted in self._layout.spans(self._rank, len(ranks)).items():
                source_rank = dataclasses.replace(peer, metadata=ranks[source])
                parts.append(self._own.connect(source_rank, wanted))
        except BaseException:
            for part in parts:
                part.close()
            raise
        return _Connection(parts, peer, self._delegate)

    def close(self) -> None:
        self._own.close()


class _Connection:
    def __init__(self, parts: list[Connection], peer: Endpoint, delegate: Delegate) -> None:
        self.parts = parts
        self.link = parts[0].link  # the links to a worker's ranks are taken to be alike
        self._peer = peer
        self._delegate = delegate

    def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        delegated = self._delegate(self._peer, remote, local)
        try:
            for part in self.parts:
                part.read(remote, local)
        finally:  # the pages are held until no rank can write to them
            errors = [error for future in delegated if (error := future.result())]
        if errors:
            raise TransferError(errors[0])

    def alive(self) -> bool:
        """Of this rank's connections. Every rank watches its own."""
        return all(part.alive() for part in self.parts)

    def close(self) -> None:
        for part in self.parts:
            part.close()


def _split(metadata: bytes) -> list[bytes]:
    ranks = []
    while metadata:
        end = _LENGTH.size + _LENGTH.unpack_from(metadata)[0]
        ranks.append(metadata[_LENGTH.size : end])
        metadata = metadata[end:]
    if not ranks:
        raise TransferError("the peer serves no pages")
    return ranks
