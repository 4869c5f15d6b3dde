"""A pool's pages as host memory, for a transport that can send and receive nothing else."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdspec.device.copies import using

Buffers = list[NDArray[np.uint8]]  # for each page, each piece
Pieces = Sequence[tuple[int, int]]  # offset and size

_Memory = TypeVar("_Memory", Tensor, NDArray[np.uint8])


class HostPages:
    """For a pool in host memory: the pages themselves."""

    def __init__(self, pool: Tensor) -> None:
        self.pool = pool

    def fetch(self, pages: Sequence[int], pieces: Pieces) -> Buffers:
        return _views(self.pool.numpy(), pages, pieces)

    @contextlib.contextmanager
    def fill(self, pages: Sequence[int], pieces: Pieces) -> Iterator[Buffers]:
        """Buffers to receive into. Once the block ends, the pool has what they were given."""
        yield self.fetch(pages, pieces)


class StagedPages(HostPages):
    """For a pool on a GPU: pinned copies, on a CUDA stream of their own so that no step delays them.

    Its callers are the transport's threads, which start on GPU 0. Leaving a stream returns to the
    current device, and would make a CUDA context there, so every CUDA call is made with the pool's
    device current.
    """

    def __init__(self, pool: Tensor) -> None:
        super().__init__(pool)
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None

    def fetch(self, pages: Sequence[int], pieces: Pieces) -> Buffers:
        staged = self._allocate(len(pages))
        self._copy(_views(staged, range(len(pages)), pieces), _views(self.pool, pages, pieces))
        return _views(staged.numpy(), range(len(pages)), pieces)

    @contextlib.contextmanager
    def fill(self, pages: Sequence[int], pieces: Pieces) -> Iterator[Buffers]:
        staged = self._allocate(len(pages))
        yield _views(staged.numpy(), range(len(pages)), pieces)
        self._copy(_views(self.pool, pages, pieces), _views(staged, range(len(pages)), pieces))

    def _allocate(self, pages: int) -> Tensor:
        with using(self.pool.device):
            return torch.empty(pages, self.pool.shape[1], dtype=torch.uint8, pin_memory=self.pool.is_cuda)

    def _copy(self, destinations: list[Tensor], sources: list[Tensor]) -> None:
        with using(self.pool.device):
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                for destination, source in zip(destinations, sources, strict=True):
                    destination.copy_(source, non_blocking=True)
            if self._stream:
                self._stream.synchronize()


def _views(memory: _Memory, pages: Sequence[int], pieces: Pieces) -> list[_Memory]:
    """Each piece of each page, of a [pages, page bytes] array."""
    return [memory[page, offset : offset + size] for page in pages for offset, size in pieces]
