"""One rank's part of a cache tier: its own bytes of each page, between its pool and a store.

Both directions have two halves, and only the one that cannot hang touches the pool:

    copy_out, then write      pool -> buffers -> store
    read, then copy_in        store -> buffers -> pool
"""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor

from pdspec.distributed.channel import TierCall, TierReply
from pdspec.tiers import entries
from pdspec.tiers.store import Bytes, Store
from pdspec.tiers.threads import spread
from pdspec.transfer.staging import HostPages, StagedPages

log = logging.getLogger(__name__)

Pages = Mapping[str, Sequence[int]]  # by entry name

_GPU_THREADS = 4  # one thread's checksums are slower than a GPU's prefill; a CPU worker's cores are taken


class Shard:
    def __init__(self, store: Store, origin: str, pool: Tensor, rank: int, store_id: str = "") -> None:
        self.store = store
        # Equal for the workers that can read each other's entries.
        self.shared_id = store_id and entries.name_of(origin, store_id.encode())
        self.page_bytes = pool.shape[1]
        self._origin = origin
        self._rank = rank
        self._pool = StagedPages(pool) if pool.is_cuda else HostPages(pool)
        self._threads = _GPU_THREADS if pool.is_cuda else 1
        self._buffers: dict[int, dict[str, Bytes]] = {}  # by job, between its halves
        self._damaged: dict[int, int] = {}  # by job
        self._operations: dict[str, Callable[[int, Pages], list[bool]]] = {
            "has": lambda job, pages: list(map(store.has, pages)),
            "touch": lambda job, pages: list(map(store.touch, pages)),
            "copy_out": self._copy_out,
            "write": self._write,
            "read": self._read,
            "copy_in": self._copy_in,
            "clear": self._clear,
        }

    def call(self, call: TierCall) -> TierReply:
        """Says for each key whether it worked. Never raises, as a tier's failure must cost only speed."""
        names = [entries.name_of(self._origin, key) for key in call.keys]
        problem = ""
        try:
            worked = self._operations[call.operation](call.job, dict(zip(names, call.pages, strict=True)))
        except Exception as error:
            if not isinstance(error, OSError):
                log.exception("The %s tier failed to %s", self.store.name, call.operation)
            worked = [False] * len(names)
            problem = getattr(error, "strerror", None) or repr(error)
        return TierReply(self._rank, call.job, worked, problem, self._damaged.pop(call.job, 0))

    def _copy_out(self, job: int, pages: Pages) -> list[bool]:
        copies = iter(self._pool.fetch(_all_of(pages), [(0, self.page_bytes)]))
        by_entry = [[next(copies) for _ in each] for each in pages.values()]
        self._buffers[job] = dict(zip(pages, spread(entries.pack, by_entry, self._threads), strict=True))
        return [True] * len(pages)

    def _write(self, job: int, pages: Pages) -> list[bool]:
        """Those of the job's entries that are not named are dropped."""
        buffers = self._buffers.pop(job, {})
        names = list(pages)
        if self.store.is_durable:
            spread(lambda name: entries.seal(name, buffers[name]), names, self._threads)
        if names:
            self.store.put({name: buffers[name] for name in names})
        return [True] * len(names)

    def _read(self, job: int, pages: Pages) -> list[bool]:
        buffers: dict[str, Bytes] = {}
        damaged = []

        def read(name: str) -> bool:
            size = entries.HEADER_BYTES + len(pages[name]) * self.page_bytes
            entry = self.store.get(name, size)
            if entry is None:
                return False
            if self.store.is_durable and not entries.is_intact(name, entry, size):
                damaged.append(name)
                return False
            buffers[name] = entry
            return True

        found = spread(read, list(pages), self._threads)
        self._damaged[job] = len(damaged)
        self.store.delete(damaged)  # so that they are written again
        self._buffers[job] = buffers
        return found

    def _copy_in(self, job: int, pages: Pages) -> list[bool]:
        """Those of the job's entries that are not named are dropped."""
        buffers = self._buffers.pop(job, {})
        sources = [page for name in pages for page in entries.unpack(buffers[name], self.page_bytes)]
        if sources:
            with self._pool.fill(_all_of(pages), [(0, self.page_bytes)]) as destinations:
                pairs = list(zip(destinations, sources, strict=True))
                spread(lambda pair: np.copyto(*pair), pairs, self._threads)
        return [True] * len(pages)

    def _clear(self, job: int, pages: Pages) -> list[bool]:
        self.store.clear()
        return []


def _all_of(pages: Pages) -> list[int]:
    return [page for each in pages.values() for page in each]
