"""The prefill side of KV transfers: offers a prompt's pages to the peer that will read them."""

from pdspec.cache.tables import real_pages
from pdspec.core.messages import Leased
from pdspec.scheduling.kv import KvManager
from pdspec.scheduling.sequence import Sequence
from pdspec.transfer.leases import Leases


class KvSender:
    """Any thread may use `leases`. The rest belongs to the engine's thread."""

    def __init__(self, kv: KvManager, lease_seconds: float) -> None:
        self.leases = Leases(lease_seconds)
        self._kv = kv
        self._pool = kv.pool
        self._tables = kv.tables

    def offer(self, sequence: Sequence, computed: int) -> Leased | None:
        """Leases pages as they fill, so that they move while the prompt's later chunks are computed."""
        size = self._tables.page_size
        num_tokens = len(sequence.request.tokens)
        first = sequence.announced
        end = computed // size
        if computed == num_tokens:  # the last page goes too, full or not
            end = -(-computed // size)
        ends_at_first_token = num_tokens + 1 >= sequence.request.max_len
        if end <= first or ends_at_first_token:
            return None

        pages = self._tables.regions(sequence.pages, first, end, num_tokens)
        states = self._kv.states_to_send(sequence) if computed == num_tokens else ()
        held = real_pages(pages) + [page for state in states for page in state.pages]
        sequence.announced = end
        self._pool.hold(held)
        self.leases.grant(sequence.id, held, first=not first)
        return Leased(sequence.id, first, tuple(pages), self.leases.seconds, states)

    def collect(self) -> None:
        """Gives the pool the pages of each lease that has ended or lapsed."""
        for pages in self.leases.collect():
            self._pool.release(pages)
