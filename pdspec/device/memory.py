"""Host memory for weights and KV."""

import contextlib
import ctypes
import math
import mmap
from pathlib import Path

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CHUNK = 256 << 20
_CACHE_LINE = 64
_SKEW = 34 * _CACHE_LINE  # puts the streams of a buffer in different cache sets


def map_bytes(size: int) -> Tensor:
    """Zeroed bytes that take no memory until they are touched, on huge pages where the system has them."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(region, dtype=torch.uint8)
    start = -data.data_ptr() % _HUGE_PAGE
    return data[start : start + size]


def sparse_zeros(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a large table of which most is never used. On CPU only the parts that are written take memory."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    region = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
    return torch.frombuffer(region, dtype=dtype).view(shape)


def free_bytes(device: torch.device) -> int:
    """On CPU, what the host has free, or what a container's limit leaves if that is less."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]

    import psutil  # a GPU host need not have it

    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - int(psutil.Process().memory_info().rss))
    return free


def release_freed_memory() -> None:
    """Loading frees hundreds of megabytes of temporaries, which glibc would otherwise keep resident."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """Lays long-lived buffers end to end, so that small ones get huge pages too.

    A buffer may have several `streams`, which are read side by side. They lie far apart, each in a region of its own:
    a Zen 5 core reads streams that are within 4 MiB of each other about a quarter slower.
    """

    def __init__(self, streams: int = 1) -> None:
        self._rest = torch.empty(streams, 0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        """uint8 [streams, size]"""
        streams, room = self._rest.shape
        padded = size + -size % _CACHE_LINE
        if padded > room:
            region = max(size + -size % _HUGE_PAGE, _CHUNK) + _SKEW
            self._rest = map_bytes(streams * region).view(streams, region)
        taken = self._rest[:, :size]
        self._rest = self._rest[:, padded:]
        return taken
