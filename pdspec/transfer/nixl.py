"""One-sided reads over UCX, through NIXL: shared memory, TCP or RDMA, as UCX finds best."""

import contextlib
import importlib
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdspec.core.errors import ConfigError, TransferError
from pdspec.core.layout import Span
from pdspec.core.messages import Endpoint
from pdspec.kernels.copies import using

nixl = importlib.import_module("nixl_cu13._bindings")

_POOL = struct.Struct("<QQQq")
_IDLE_POLL_MICROSECONDS = 100_000


class _Pool(NamedTuple):
    """Heads a worker's metadata. NIXL's own descriptor lists are pickles, so they never cross the wire."""

    address: int
    pages: int
    page_bytes: int
    gpu: int  # -1 for host memory

    @property
    def memory(self) -> Any:
        return nixl.DRAM_SEG if self.gpu < 0 else nixl.VRAM_SEG

    def describe(self, pages: Sequence[int], pieces: Sequence[tuple[int, int]]) -> Any:
        """Each (offset, size) of each page."""
        rows = np.zeros((len(pages), len(pieces), 3), np.uint64)  # address, length, device
        rows[:, :, :2] = pieces
        rows[:, :, 0] += self.address + np.array(pages, np.uint64)[:, None] * self.page_bytes
        rows[:, :, 2] = max(self.gpu, 0)
        return nixl.nixlXferDList(self.memory, rows.reshape(-1, 3))


class NixlTransport:
    name = "nixl"

    def __init__(self, pool: Tensor, boot_id: str, settings: str) -> None:
        # The public wrapper fixes the progress thread's delay at 0, which spins a whole core.
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _IDLE_POLL_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._pool = pool
        self._own = own = _Pool(pool.data_ptr(), len(pool), pool.shape[1], pool.get_device())
        try:
            with using(pool.device):
                self._agent = nixl.nixlAgent(f"pdspec-{boot_id}", config)
                backends = [self._agent.createBackend("UCX", {"ucx_error_handling_mode": "peer"})]
                region = nixl.nixlRegDList(own.memory, [(own.address, pool.numel(), max(own.gpu, 0), "")])
                self._agent.registerMem(region, backends)
        except Exception as error:  # NIXL's exceptions share no base class
            raise ConfigError(f"NIXL could not start UCX with {settings}: {error}") from error
        self.link = f"UCX with {settings}"
        self.metadata = _POOL.pack(*own) + self._agent.getLocalMD()

    def connect(self, peer: Endpoint, spans: Sequence[Span] = ()) -> "_Connection":
        return _Connection(self._agent, self._own, self._pool.device, peer, spans)

    def close(self) -> None:
        del self._agent


class _Connection:
    def __init__(self, agent: Any, ours: _Pool, device: torch.device, peer: Endpoint, spans: Sequence[Span]) -> None:
        self._agent, self._ours, self._device = agent, ours, device
        with _as_transfer_error(), using(device):
            self._theirs = theirs = _Pool(*_POOL.unpack_from(peer.metadata))
            self._peer = agent.loadRemoteMD(peer.metadata[_POOL.size :])
        self._spans = spans or [Span(0, 0, ours.page_bytes)]
        needed = max(span.remote + span.size for span in self._spans)
        if theirs.page_bytes < needed or (not spans and theirs.page_bytes > needed):
            raise TransferError(f"the peer's pages are {theirs.page_bytes} bytes, and {needed} were expected")

    def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        if not all(0 <= page < self._theirs.pages for page in remote):
            raise TransferError("the peer has no such page")
        ours = self._ours.describe(local, [(span.local, span.size) for span in self._spans])
        theirs = self._theirs.describe(remote, [(span.remote, span.size) for span in self._spans])
        with _as_transfer_error(), using(self._device):
            handle = self._agent.createXferReq(nixl.NIXL_READ, ours, theirs, self._peer, b"", [])
            try:
                # Nothing cancels a read, so there is no deadline here: it ends, or its connection dies.
                status, pause = self._agent.postXferReq(handle, b""), 50e-6
                while status == nixl.NIXL_IN_PROG:
                    time.sleep(pause)
                    status, pause = self._agent.getXferStatus(handle), min(pause * 1.1, 0.02)
            finally:
                self._agent.releaseXferReq(handle)
        if status != nixl.NIXL_SUCCESS:
            raise TransferError(f"NIXL ended the read with {status}")

    def close(self) -> None:
        with contextlib.suppress(Exception):  # NIXL may have dropped a dead peer already
            self._agent.invalidateRemoteMD(self._peer)


@contextlib.contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TransferError(f"NIXL: {error}") from error
