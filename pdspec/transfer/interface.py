"""What a transport provides: it serves this worker's pool to peers, and reads from theirs."""

from collections.abc import Sequence
from typing import Protocol

from pdspec.core.layout import Pieces, Span
from pdspec.core.messages import Endpoint
from pdspec.transfer.links import LinkInfo


class _Link(Protocol):
    link: LinkInfo

    def alive(self) -> bool:
        """False once the peer has been seen to go. It is called between reads, and moves no data."""

    def close(self) -> None: ...


class Connection(_Link, Protocol):
    def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        """Copies the peer's pages into this pool's, or raises TransferError.

        Either way, once it returns nothing more is written. It may block for ever on a stopped peer.
        """

    def read_pieces(self, pieces: Sequence[Pieces]) -> None:
        """The same, for other spans than the connection's own."""


class WorkerConnection(_Link, Protocol):
    """To all the ranks of a peer."""

    def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        """As a Connection does, on every rank of this worker."""

    def read_state(self, remote: Sequence[int], local: Sequence[int]) -> None:
        """The same, for one recurrent state. Its pages differ in number between parallel layouts."""


class WorkerTransport(Protocol):
    metadata: bytes

    def connect(self, peer: Endpoint) -> WorkerConnection: ...

    def close(self) -> None: ...


class Transport(Protocol):
    name: str
    link: str  # for the log
    metadata: bytes  # what a peer's `connect` needs

    def connect(self, peer: Endpoint, spans: Sequence[Span] = ()) -> Connection:
        """For reading `spans` of each page, or else all of it. Only the calling thread uses the result."""

    def close(self) -> None: ...
