"""What a transport provides: it serves this worker's pool to peers, and reads from theirs."""

from collections.abc import Sequence
from typing import Protocol

from pdspec.core.layout import Span
from pdspec.core.messages import Endpoint
from pdspec.transfer.links import LinkInfo


class Connection(Protocol):
    link: LinkInfo

    def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        """Copies the peer's pages into this pool's, or raises TransferError.

        Either way, once it returns nothing more is written. It may block for ever on a stopped peer.
        """

    def alive(self) -> bool:
        """False once the peer has been seen to go. It is called between reads, and moves no data."""

    def close(self) -> None: ...


class Transport(Protocol):
    name: str
    link: str  # for the log
    metadata: bytes  # what a peer's `connect` needs

    def connect(self, peer: Endpoint, spans: Sequence[Span] = ()) -> Connection:
        """For reading `spans` of each page, or else all of it. Only the calling thread uses the result."""

    def close(self) -> None: ...
