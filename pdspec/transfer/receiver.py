"""The decode side of KV transfers: which reads are under way, and the pages that they hold."""

import itertools
import logging
import time
from collections.abc import Callable
from collections.abc import Sequence as Pages
from dataclasses import dataclass, field

from pdspec.cache.pages import PagePool
from pdspec.cache.tables import real_pages
from pdspec.core.messages import Endpoint, KvTransfer, Pulled, StatePages
from pdspec.core.step import PADDING_PAGE
from pdspec.scheduling.sequence import Sequence
from pdspec.transfer.interface import WorkerTransport
from pdspec.transfer.reader import KvReader, Read

log = logging.getLogger(__name__)

_READ_BYTES = 256 << 20
_READ_SHARE = 8  # one batch of reads takes at most this part of the pool
_RETURN_SECONDS = 1.0  # for which streams wait for the pages of a revoked reservation's reads


@dataclass(slots=True)
class _Transfer:
    reads: set[Read] = field(default_factory=set)
    announced: int = 0  # pages
    complete: bool = False  # whether that is all of them
    error: str = ""
    reported: bool = False
    revoked: bool = False  # the streams needed its pages, which is no fault of the transport


class KvReceiver:
    """A read that has begun cannot be cancelled, so it holds its pages until it ends.

    A peer has one batch of reads under way at a time, so a stuck peer holds at most one batch's
    pages. A request gives up when its peer has sent nothing for `timeout`, however long it has
    queued behind other requests.
    """

    def __init__(
        self,
        transport: WorkerTransport | None,
        pool: PagePool,
        page_size: int,
        page_bytes: int,
        timeout: float,
        on_end: Callable[[Read], None],
        tables: int = 1,
        state_bytes: int = 0,
    ) -> None:
        self._state_bytes = state_bytes
        self._tables = tables
        self.bytes_received = 0
        self.failures = 0
        self.seconds = 0.0
        self._pool = pool
        self._page_size = page_size
        self._page_bytes = page_bytes
        self._pages_at_once = max(1, min(_READ_BYTES // page_bytes, pool.total // _READ_SHARE))
        self._timeout = timeout
        self._reader: KvReader | None = None
        if transport:
            self._reader = KvReader(
                transport, on_end, page_bytes=page_bytes, batch_pages=self._pages_at_once, timeout=timeout
            )
        self._transfers: dict[str, _Transfer] = {}
        self._stalled: set[Read] = set()
        self._revoked_at = 0.0

    def __len__(self) -> int:
        return len(self._transfers)

    @property
    def stalled_pages(self) -> int:
        return sum(len(_held(read)) for read in self._stalled)

    @property
    def pages_returning(self) -> bool:
        """Whether a revoked reservation's reads still hold pages, and may be expected to end soon."""
        return bool(self._stalled) and time.monotonic() < self._revoked_at + _RETURN_SECONDS

    def complete(self, id: str) -> bool:
        """Whether all of the request's pages have been announced."""
        return id in self._transfers and self._transfers[id].complete

    def pull(self, sequence: Sequence, kv_transfer: KvTransfer, states: Pages[StatePages] = ()) -> None:
        """Starts to read those of the announced pages that the prefix cache did not have, and then `states`."""
        transfer = self._transfers.setdefault(sequence.id, _Transfer())
        start = kv_transfer.first_page
        end = start + len(kv_transfer.pages) // self._tables
        needed = -(-len(sequence.tokens) // self._page_size)
        last = kv_transfer.first_token >= 0
        if start != transfer.announced or end > needed or (last and end < needed):
            transfer.error = f"the KV transfer names pages {start} to {end} of {needed}"
        transfer.announced = end
        remote, local = self._missing(sequence, kv_transfer)
        if PADDING_PAGE in remote or len(kv_transfer.pages) % self._tables:
            transfer.error = f"the KV transfer lacks some of pages {start} to {end}"
        for first in range(0, len(local), self._pages_at_once):
            some = slice(first, first + self._pages_at_once)
            self._read(Read(sequence.id, kv_transfer.source, remote[some], local[some]))
        offered = {each.position: each.pages for each in kv_transfer.states}
        for state in states:
            if state.position not in offered:
                transfer.error = "the KV transfer lacks the recurrent state, as an older balancer's would"
                break
            self._read(Read(sequence.id, kv_transfer.source, offered[state.position], state.pages, is_state=True))
        if last:
            transfer.complete = True

    def revoke(self, id: str) -> None:
        """The request has lost its pages. Its KV transfer runs to its end, with nothing more read."""
        transfer = self._transfers.setdefault(id, _Transfer())
        transfer.revoked = not transfer.error
        self._give_up(transfer, "revoked")
        self._revoked_at = time.monotonic()

    def probe(self, id: str, source: Endpoint) -> None:
        self._transfers[id] = _Transfer(complete=True)
        self._read(Read(id, source, [PADDING_PAGE], [PADDING_PAGE], probe=True))

    def end(self, read: Read) -> None:
        self._pool.release(_held(read))
        if read in self._stalled:
            self._stalled.remove(read)
            return
        transfer = self._transfers[read.id]
        transfer.reads.remove(read)
        if read.error:
            self._give_up(transfer, read.error)
        elif _held(read):
            self.bytes_received += self._state_bytes if read.is_state else len(read.local) * self._page_bytes
            self.seconds += read.seconds

    def finished(self) -> list[Pulled]:
        """The requests that have just got all their pages, or given up on them."""
        events = []
        stuck = self._reader.stuck() if self._reader and self._transfers else ()
        for id, transfer in self._transfers.items():
            if stuck and any(read.source in stuck for read in transfer.reads):
                self._give_up(transfer, f"no pages came in {self._timeout:g} s (--disaggregation-transfer-timeout)")
            if transfer.complete and not transfer.reads and not transfer.reported:
                transfer.reported = True
                error = "" if transfer.revoked else transfer.error
                events.append(Pulled(id, error))
        return events

    def settle(self, id: str, intact: bool) -> bool:
        """Whether the request's pages can be trusted: they all came, and the lease held throughout."""
        transfer = self._transfers[id]
        reason = transfer.error
        if not reason and transfer.reads:
            reason = "its pages are still moving"
        if not reason and not intact:
            reason = "the lease lapsed"
        self.abandon(id)
        if reason and not transfer.revoked:
            self.failures += 1
            log.warning("The KV transfer of %s failed, so its prompt is computed here: %s", id, reason)
        return not reason

    def abandon(self, id: str) -> None:
        if transfer := self._transfers.pop(id, None):
            self._give_up(transfer, "abandoned")

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def _missing(self, sequence: Sequence, kv_transfer: KvTransfer) -> tuple[list[int], list[int]]:
        """The peer's ids and this worker's, of the announced pages that the request has to fill."""
        first = max(kv_transfer.first_page, sequence.hits)
        theirs = kv_transfer.pages[(first - kv_transfer.first_page) * self._tables :]
        ours = sequence.pages[first * self._tables : first * self._tables + len(theirs)]
        remote = list(itertools.compress(theirs, ours))  # the padding page is 0
        return remote, real_pages(ours)

    def _read(self, read: Read) -> None:
        transfer = self._transfers[read.id]
        if not self._reader:
            self._give_up(transfer, "no transport")
        elif read.source in self._reader.stuck():
            self._give_up(transfer, "an earlier read from that peer is stuck")
        elif not transfer.error:
            transfer.reads.add(read)
            self._pool.hold(_held(read))
            self._reader.start(read)

    def _give_up(self, transfer: _Transfer, reason: str) -> None:
        transfer.error = transfer.error or reason
        while transfer.reads and self._reader:
            read = transfer.reads.pop()
            if self._reader.cancel(read):
                self._pool.release(_held(read))
            else:
                self._stalled.add(read)


def _held(read: Read) -> Pages[int]:
    if read.local[0] == PADDING_PAGE:  # a probe
        return ()
    return read.local
