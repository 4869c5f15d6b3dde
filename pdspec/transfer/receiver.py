"""The decode side of hand-overs: which reads are under way, and the pages that they hold."""

import logging
import time
from collections.abc import Callable
from collections.abc import Sequence as Pages
from dataclasses import dataclass, field

from pdspec.cache.pages import PagePool
from pdspec.core.messages import Endpoint, Handoff, Pulled
from pdspec.core.step import SINK_PAGE
from pdspec.scheduling.sequence import Sequence
from pdspec.transfer.interface import Transport
from pdspec.transfer.reader import Puller, Read

log = logging.getLogger(__name__)

_READ_BYTES = 256 << 20
_READ_SHARE = 8  # one batch of reads takes at most this part of the pool
_RETURN_SECONDS = 1.0  # for which streams wait for the pages of a revoked reservation's reads


@dataclass(slots=True)
class _Arrival:
    reads: set[Read] = field(default_factory=set)
    announced: int = 0  # pages
    complete: bool = False  # whether that is all of them
    error: str = ""
    reported: bool = False
    revoked: bool = False  # the streams needed its pages, which is no fault of the link


class Arrivals:
    """A read that has begun cannot be cancelled, so it holds its pages until it ends, even after its request has moved
    on. A peer has one batch of reads under way at a time, so a stuck peer holds at most one batch's worth of pages.

    A request gives up when its peer has sent nothing for `timeout`, however long it has queued behind other requests.
    """

    def __init__(
        self,
        transport: Transport | None,
        pool: PagePool,
        page_size: int,
        page_bytes: int,
        timeout: float,
        on_end: Callable[[Read], None],
    ) -> None:
        self.bytes_received = self.failures = 0
        self.seconds = 0.0
        self._pool = pool
        self._page_size = page_size
        self._page_bytes = page_bytes
        self._pages_at_once = max(1, min(_READ_BYTES // page_bytes, pool.total // _READ_SHARE))
        self._timeout = timeout
        self._puller: Puller | None = None
        if transport:
            self._puller = Puller(
                transport, on_end, page_bytes=page_bytes, batch_pages=self._pages_at_once, timeout=timeout
            )
        self._arrivals: dict[str, _Arrival] = {}
        self._stalled: set[Read] = set()
        self._revoked_at = 0.0

    def __len__(self) -> int:
        return len(self._arrivals)

    @property
    def stalled_pages(self) -> int:
        return sum(len(_held(read)) for read in self._stalled)

    @property
    def pages_returning(self) -> bool:
        """Whether a revoked reservation's reads still hold pages, and may be expected to end soon."""
        return bool(self._stalled) and time.monotonic() < self._revoked_at + _RETURN_SECONDS

    def complete(self, id: str) -> bool:
        """Whether all of the request's pages have been announced."""
        return id in self._arrivals and self._arrivals[id].complete

    def pull(self, sequence: Sequence, handoff: Handoff) -> None:
        """Starts to read those of the announced pages that the prefix cache did not have."""
        arrival, start = self._arrivals.setdefault(sequence.id, _Arrival()), handoff.first_page
        end, needed, last = (
            start + len(handoff.pages),
            -(-len(sequence.tokens) // self._page_size),
            handoff.first_token >= 0,
        )
        if start != arrival.announced or end > needed or (last and end < needed):
            arrival.error = f"the hand-over names pages {start} to {end} of {needed}"
        arrival.announced = end
        for first in range(max(start, sequence.hits), end, self._pages_at_once):
            stop = min(first + self._pages_at_once, end)
            remote = handoff.pages[first - start : stop - start]
            self._read(Read(sequence.id, handoff.source, remote, sequence.pages[first:stop]))
        if last:
            arrival.complete = True

    def revoke(self, id: str) -> None:
        """The request has lost its pages. Its hand-over runs to its end, with nothing more read."""
        arrival = self._arrivals.setdefault(id, _Arrival())
        arrival.revoked = not arrival.error
        self._give_up(arrival, "revoked")
        self._revoked_at = time.monotonic()

    def probe(self, id: str, source: Endpoint) -> None:
        self._arrivals[id] = _Arrival(complete=True)
        self._read(Read(id, source, [SINK_PAGE], [SINK_PAGE], probe=True))

    def end(self, read: Read) -> None:
        self._pool.release(_held(read))
        if read in self._stalled:
            self._stalled.remove(read)
            return
        arrival = self._arrivals[read.id]
        arrival.reads.remove(read)
        if read.error:
            self._give_up(arrival, read.error)
        elif _held(read):
            self.bytes_received += len(read.local) * self._page_bytes
            self.seconds += read.seconds

    def finished(self) -> list[Pulled]:
        """The requests that have just got all their pages, or given up on them."""
        events = []
        stuck = self._puller.stuck() if self._puller and self._arrivals else ()
        for id, arrival in self._arrivals.items():
            if stuck and any(read.source in stuck for read in arrival.reads):
                self._give_up(arrival, f"no pages came in {self._timeout:g} s (--disaggregation-transfer-timeout)")
            if arrival.complete and not arrival.reads and not arrival.reported:
                arrival.reported = True
                events.append(Pulled(id, "" if arrival.revoked else arrival.error))
        return events

    def settle(self, id: str, intact: bool) -> bool:
        """Whether the request's pages can be trusted: they all came, and the lease held throughout."""
        arrival = self._arrivals[id]
        reason = arrival.error or (
            "its pages are still moving" if arrival.reads else "" if intact else "the lease lapsed"
        )
        self.abandon(id)
        if reason and not arrival.revoked:
            self.failures += 1
            log.warning("The hand-over of %s failed, so its prompt is computed here: %s", id, reason)
        return not reason

    def abandon(self, id: str) -> None:
        if arrival := self._arrivals.pop(id, None):
            self._give_up(arrival, "abandoned")

    def close(self) -> None:
        if self._puller:
            self._puller.close()

    def _read(self, read: Read) -> None:
        arrival = self._arrivals[read.id]
        if not self._puller:
            self._give_up(arrival, "no transport")
        elif read.source in self._puller.stuck():
            self._give_up(arrival, "an earlier read from that peer is stuck")
        elif not arrival.error:
            arrival.reads.add(read)
            self._pool.hold(_held(read))
            self._puller.start(read)

    def _give_up(self, arrival: _Arrival, reason: str) -> None:
        arrival.error = arrival.error or reason
        while arrival.reads and self._puller:
            if self._puller.cancel(read := arrival.reads.pop()):
                self._pool.release(_held(read))
            else:
                self._stalled.add(read)


def _held(read: Read) -> Pages[int]:
    return () if read.local[0] == SINK_PAGE else read.local
