"""Reads between any tensor-parallel sizes. Each rank takes its heads from the ranks that have them."""

import contextlib
import dataclasses
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from pdspec.core.errors import TransferError
from pdspec.core.layout import PageLayout, Pieces, Rank
from pdspec.core.messages import Endpoint
from pdspec.core.state_layout import StateLayout
from pdspec.transfer.interface import Connection, Transport, WorkerConnection

_LENGTH = struct.Struct("<I")

# Has the other ranks start the same read, perhaps of a state. Each future gives its rank's error, or None.
Delegate = Callable[[Endpoint, Sequence[int], Sequence[int], bool], list[Future[str | None]]]


class ShardedTransport:
    """One rank's transport, addressed by worker. A worker's metadata is that of each rank in turn."""

    def __init__(
        self,
        own: Transport,
        layout: PageLayout,
        rank: Rank,
        others: Sequence[bytes] = (),
        delegate: Delegate = lambda peer, remote, local, is_state: [],
        state: StateLayout | None = None,
    ) -> None:
        self.name = own.name
        self.link = own.link
        self.metadata = b"".join(_LENGTH.pack(len(each)) + each for each in (own.metadata, *others))
        self._own = own
        self._layout = layout
        self._rank = rank
        self._delegate = delegate
        self._state = state

    def connect(self, peer: Endpoint) -> WorkerConnection:
        ranks = _split(peer.metadata)
        spans = self._layout.spans(self._rank, len(ranks))
        state_pages, pieces = self._state_pieces(len(ranks))
        parts: dict[int, Connection] = {}
        try:
            for source in dict.fromkeys([*spans, *pieces]):
                source_rank = dataclasses.replace(peer, metadata=ranks[source])
                parts[source] = self._own.connect(source_rank, spans.get(source) or pieces[source][0].spans)
        except BaseException:
            for part in parts.values():
                part.close()
            raise
        return _Connection(parts, list(spans), pieces, state_pages, peer, self._delegate)

    def close(self) -> None:
        self._own.close()

    def _state_pieces(self, sources: int) -> tuple[int, dict[int, list[Pieces]]]:
        """How many pages a peer's state has, and what this rank takes of it from each of that peer's ranks."""
        if not self._state:
            return 0, {}
        theirs = StateLayout.fit(self._state.config, self._state.nodes, self._layout, sources)
        pieces = {number: self._state.pieces(self._rank, theirs, Rank(number, sources)) for number in range(sources)}
        return theirs.snapshot_pages, {number: own for number, own in pieces.items() if own}


class _Connection:
    def __init__(
        self,
        parts: dict[int, Connection],
        kv_sources: list[int],
        state_pieces: dict[int, list[Pieces]],
        state_pages: int,
        peer: Endpoint,
        delegate: Delegate,
    ) -> None:
        """Those go by the peer's ranks."""
        self.parts = parts
        self.link = parts[kv_sources[0]].link  # the links to a worker's ranks are taken to be alike
        self._kv_sources = kv_sources
        self._state_pieces = state_pieces
        self._state_pages = state_pages
        self._peer = peer
        self._delegate = delegate

    def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        with self._on_other_ranks(remote, local, is_state=False):
            for source in self._kv_sources:
                self.parts[source].read(remote, local)

    def read_state(self, remote: Sequence[int], local: Sequence[int]) -> None:
        if len(remote) != self._state_pages:
            raise TransferError(f"the peer's state has {len(remote)} pages, and {self._state_pages} were expected")

        def located(pieces: Pieces) -> Pieces:
            return Pieces([remote[at] for at in pieces.remote], [local[at] for at in pieces.local], pieces.spans)

        with self._on_other_ranks(remote, local, is_state=True):
            for source, pieces in self._state_pieces.items():
                self.parts[source].read_pieces(list(map(located, pieces)))

    def alive(self) -> bool:
        """Of this rank's connections. Every rank watches its own."""
        return all(part.alive() for part in self.parts.values())

    def close(self) -> None:
        for part in self.parts.values():
            part.close()

    @contextlib.contextmanager
    def _on_other_ranks(self, remote: Sequence[int], local: Sequence[int], is_state: bool) -> Iterator[None]:
        delegated = self._delegate(self._peer, remote, local, is_state)
        try:
            yield
        finally:  # the pages are held until no rank can write to them
            errors = [error for future in delegated if (error := future.result())]
        if errors:
            raise TransferError(errors[0])


def _split(metadata: bytes) -> list[bytes]:
    ranks = []
    while metadata:
        end = _LENGTH.size + _LENGTH.unpack_from(metadata)[0]
        ranks.append(metadata[_LENGTH.size : end])
        metadata = metadata[end:]
    if not ranks:
        raise TransferError("the peer serves no pages")
    return ranks
