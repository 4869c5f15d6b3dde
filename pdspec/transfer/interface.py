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

        Either way, once it returns nothing more will be written. It may block for ever on a peer that has stopped.
        """

    def alive(self) -> bool:
        """False once the peer is known to have gone. Asked between reads, and moves no data."""

    def close(self) -> None: ...


class Transport(Protocol):
    name: str
    link: str  # for the log
    metadata: bytes  # what a peer's `connect` needs

    def connect(self, peer: Endpoint, spans: Sequence[Span] = ()) -> Connection:
        """For reading `spans` of each page, or else whole pages. Only the calling thread uses the connection."""

    def close(self) -> None: ...
