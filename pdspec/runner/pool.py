"""The memory behind the pages."""

from pathlib import Path

import torch
from torch import Tensor

from pdspec.core.config import MemoryConfig
from pdspec.core.errors import ConfigError
from pdspec.core.layout import PageLayout, Rank
from pdspec.kernels.memory import map_bytes

_GPU_HEADROOM = 1 << 30  # the least that is left for activations and graphs, whatever the fraction


def count_pages(memory: MemoryConfig, page_bytes: int, page_size: int, device: torch.device) -> int:
    free, allowed = _gpu_memory(memory, device) if device.type == "cuda" else _host_memory(memory)
    if memory.max_tokens is None:
        if allowed < page_bytes:
            raise ConfigError(
                f"--mem-fraction-static {memory.fraction:g} leaves no room for KV on {device}, "
                f"which has {free / 1e9:.1f} GB free after the weights"
            )
        return allowed // page_bytes
    pages = memory.max_tokens // page_size
    if pages < 1:
        raise ConfigError(f"--max-total-tokens ({memory.max_tokens}) is under --page-size ({page_size})")
    if pages * page_bytes > free:
        raise ConfigError(
            f"--max-total-tokens {memory.max_tokens} needs {pages * page_bytes / 1e9:.1f} GB, "
            f"but {free / 1e9:.1f} GB is free"
        )
    return pages


def allocate(pages: int, page_bytes: int, device: torch.device) -> Tensor:
    """uint8 [pages + 1, page_bytes], zeroed. The extra page is the sink."""
    size = (pages + 1) * page_bytes
    data = map_bytes(size) if device.type == "cpu" else torch.zeros(size, dtype=torch.uint8, device=device)
    return data.view(pages + 1, page_bytes)


def views(pool: Tensor, layout: PageLayout, rank: Rank) -> list[Tensor]:
    """Each part, as [pages + 1, this rank's heads, *shape]."""
    found = []
    for part, start in zip(layout.parts, layout.offsets(rank), strict=False):
        heads = len(rank.kv_heads(part.heads))
        data = pool[:, start : start + heads * part.head_bytes]
        found.append(data.view(getattr(torch, part.dtype)).unflatten(1, (heads, *part.shape)))
    return found


def _gpu_memory(memory: MemoryConfig, device: torch.device) -> tuple[int, int]:
    """What is free, and what the pool may take. Counting from the total lets workers share a GPU in any order."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return free, min(int(total * memory.fraction) - torch.cuda.memory_reserved(device), free - _GPU_HEADROOM)


def _host_memory(memory: MemoryConfig) -> tuple[int, int]:
    """What the host has free, or what a container's limit leaves, and what the pool may take of that."""
    import psutil

    free = int(psutil.virtual_memory().available)
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - int(psutil.Process().memory_info().rss))
    except (OSError, ValueError):
        pass
    return free, int(free * memory.fraction)
