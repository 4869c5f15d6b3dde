"""One-sided reads through NIXL: over UCX (CUDA IPC, shared memory, RDMA or TCP) or libfabric."""

import contextlib
import importlib
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdspec.core.errors import ConfigError, TransferError
from pdspec.core.layout import Pieces, Span
from pdspec.core.messages import Endpoint
from pdspec.device.copies import using
from pdspec.transfer.links import LinkInfo, Location, ucx_link

nixl = importlib.import_module("nixl_cu13._bindings")

_POOL = struct.Struct("<QQQq")
_LIBFABRIC_IDLE_SECONDS = 600  # after which a peer is taken to have gone


class _Plugin(NamedTuple):
    name: str
    parameters: dict[str, str]
    idle_poll_microseconds: int
    needs: str = ""  # the end of the message if it cannot start


# UCX's progress thread wakes for events. libfabric's sleeps out its delay, and reads are posted by that thread.
_UCX = _Plugin("UCX", {"ucx_error_handling_mode": "peer"}, 100_000)
_LIBFABRIC = _Plugin(
    "LIBFABRIC",
    parameters={},
    idle_poll_microseconds=200,
    needs="; it needs libfabric 1.21 or later, hwloc 2 and NVIDIA's driver, "
    "and without EFA a --host that is not loopback",
)
_PLUGINS = {"nixl": _UCX, "libfabric": _LIBFABRIC}


class _Pool(NamedTuple):
    """The start of a worker's metadata. NIXL's descriptor lists are pickles, so they are never sent."""

    address: int
    pages: int
    page_bytes: int
    gpu: int  # -1 for host memory

    @property
    def memory(self) -> Any:
        return nixl.DRAM_SEG if self.gpu < 0 else nixl.VRAM_SEG

    def describe(self, pages: Sequence[int], pieces: Sequence[tuple[int, int]]) -> NDArray[np.uint64]:
        """[descriptors, 3]: each (offset, size) of each page."""
        page_addresses = self.address + np.array(pages, np.uint64) * self.page_bytes
        descriptors = np.zeros((len(pages), len(pieces), 3), np.uint64)  # address, length, device
        descriptors[:, :, :2] = pieces
        descriptors[:, :, 0] += page_addresses[:, None]
        descriptors[:, :, 2] = max(self.gpu, 0)
        return descriptors.reshape(-1, 3)


class NixlTransport:
    def __init__(self, pool: Tensor, boot_id: str, settings: str, name: str = "nixl") -> None:
        """`name` is nixl for UCX, with the `settings` that are in force, or libfabric."""
        self.name = name
        plugin = _PLUGINS[name]
        self._plugin = plugin
        self.link = f"UCX with {settings}" if plugin is _UCX else "libfabric"
        # The public wrapper fixes the progress thread's delay at 0, which spins a whole core.
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = plugin.idle_poll_microseconds
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._pool = pool
        own = _Pool(pool.data_ptr(), len(pool), pool.shape[1], pool.get_device())
        self._own = own
        # The location goes in the agent's name, which no release of pdspec checks.
        agent_name = "@".join([f"pdspec-{boot_id}", *Location.here()])
        try:
            with using(pool.device):
                self._agent = nixl.nixlAgent(agent_name, config)
                backends = [self._agent.createBackend(plugin.name, plugin.parameters)]
                region = nixl.nixlRegDList(own.memory, [(own.address, pool.numel(), max(own.gpu, 0), "")])
                self._agent.registerMem(region, backends)
        except Exception as error:  # NIXL's exceptions share no base class
            raise ConfigError(f"NIXL could not start {self.link}: {error}{plugin.needs}") from error
        self.metadata = _POOL.pack(*own) + self._agent.getLocalMD()

    def connect(self, peer: Endpoint, spans: Sequence[Span] = ()) -> "_Connection":
        return _Connection(self._agent, self._plugin, self._own, self._pool.device, peer, spans)

    def close(self) -> None:
        del self._agent


class _Connection:
    def __init__(
        self, agent: Any, plugin: _Plugin, ours: _Pool, device: torch.device, peer: Endpoint, spans: Sequence[Span]
    ) -> None:
        self._agent = agent
        self._plugin = plugin
        self._ours = ours
        self._device = device
        self._spans = spans or [Span(0, 0, ours.page_bytes)]
        self._read_at = time.monotonic()
        with _as_transfer_error():
            theirs = _Pool(*_POOL.unpack_from(peer.metadata))
        self._theirs = theirs
        needed = max(span.remote + span.size for span in self._spans)
        if theirs.page_bytes < needed or (not spans and theirs.page_bytes > needed):
            raise TransferError(f"the peer's pages are {theirs.page_bytes} bytes, and {needed} were expected")
        with _as_transfer_error(), using(device):  # last, since from here on the connection must be closed
            self._peer: bytes = agent.loadRemoteMD(peer.metadata[_POOL.size :])
        gpu = device.type == "cuda"
        if plugin is _UCX:
            location = Location(*self._peer.decode(errors="replace").split("@")[1:3])
            self.link = ucx_link(Location.here(), location, gpu)
        else:
            self.link = LinkInfo("libfabric", gpu, "check that fi_info lists EFA, as libfabric falls back to TCP")

    def read(self, remote: Sequence[int], local: Sequence[int]) -> None:
        self.read_pieces([Pieces(remote, local, self._spans)])

    def read_pieces(self, pieces: Sequence[Pieces]) -> None:
        ours = []
        theirs = []
        for remote, local, spans in pieces:
            if not all(0 <= page < self._theirs.pages for page in remote):
                raise TransferError("the peer has no such page")
            ours.append(self._ours.describe(local, [(span.local, span.size) for span in spans]))
            theirs.append(self._theirs.describe(remote, [(span.remote, span.size) for span in spans]))
        self._transfer(np.concatenate(ours), np.concatenate(theirs))
        self._read_at = time.monotonic()

    def alive(self) -> bool:
        if self._plugin is not _UCX:  # libfabric keeps no watch on a peer
            return time.monotonic() < self._read_at + _LIBFABRIC_IDLE_SECONDS
        # A read of no bytes sends nothing. It fails once UCX has seen the peer's socket close, or
        # its keepalive fail.
        nothing = [(0, 0)]
        try:
            self._transfer(self._ours.describe([0], nothing), self._theirs.describe([0], nothing))
        except TransferError:
            return False
        return True

    def close(self) -> None:
        with contextlib.suppress(Exception), using(self._device):  # NIXL may have dropped a dead peer already
            self._agent.invalidateRemoteMD(self._peer)

    def _transfer(self, ours: NDArray[np.uint64], theirs: NDArray[np.uint64]) -> None:
        with _as_transfer_error(), using(self._device):
            local = nixl.nixlXferDList(self._ours.memory, ours)
            remote = nixl.nixlXferDList(self._theirs.memory, theirs)
            handle = self._agent.createXferReq(nixl.NIXL_READ, local, remote, self._peer, b"", [])
            try:
                status = self._agent.postXferReq(handle, b"")
                if status == nixl.NIXL_IN_PROG:  # it may have ended while this thread waited for the GIL
                    status = self._agent.getXferStatus(handle)
                # Nothing cancels a read, so there is no deadline here: it ends, or its connection dies.
                pause = 50e-6
                while status == nixl.NIXL_IN_PROG:
                    time.sleep(pause)
                    status = self._agent.getXferStatus(handle)
                    pause = min(pause * 1.1, 0.02)
            finally:
                self._agent.releaseXferReq(handle)
        if status != nixl.NIXL_SUCCESS:
            raise TransferError(f"NIXL ended the read with {status}")


@contextlib.contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TransferError(f"NIXL: {error}") from error
