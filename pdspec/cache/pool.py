"""The memory behind the pages."""

import logging

import torch
from torch import Tensor

from pdspec.core.config import MemoryConfig
from pdspec.core.errors import ConfigError
from pdspec.core.layout import PageLayout, Rank
from pdspec.device.memory import free_bytes, map_bytes

log = logging.getLogger(__name__)

_GPU_HEADROOM = 1 << 30  # the least that is left beside the pool, whatever the fraction
_GPU_SLACK = 1 << 29  # beyond what the largest steps took: for graphs' own code, transports and fragmentation
_REMEDY = (
    "Look for another process on the GPU, or a decode worker that still maps a dead peer's pool; "
    "or lower --chunked-prefill-size or --max-running-requests"
)


def count_pages(
    memory: MemoryConfig,
    page_bytes: int,
    page_size: int,
    device: torch.device,
    working: int = 0,
    tables: int = 1,
    reserve: int = 0,
) -> int:
    """`working` is the bytes that a GPU's largest steps need beside the weights and the pool.

    A token takes a slot in each of the model's page `tables`. The pool has `reserve` pages more.
    """
    if device.type == "cuda":
        free, allowed = _gpu_memory(memory, device)
        spare = free - max(working + _GPU_SLACK, _GPU_HEADROOM)
    else:
        free, allowed = _host_memory(memory)
        spare = free
    state = f"{device} has {free / 1e9:.1f} GB free after the weights"
    if working:
        state += f", and the largest steps need {working / 1e9:.1f} GB of that"

    if memory.max_tokens is not None:
        pages = memory.max_tokens // page_size * tables
        if pages < 1:
            raise ConfigError(f"--max-total-tokens ({memory.max_tokens}) is under --page-size ({page_size})")
        pages += reserve
        if pages * page_bytes > free - working:
            needed = pages * page_bytes / 1e9
            raise ConfigError(f"--max-total-tokens {memory.max_tokens} needs {needed:.1f} GB, but {state}")
        return pages

    if allowed < (tables + reserve) * page_bytes:
        raise ConfigError(f"--mem-fraction-static {memory.fraction:g} leaves no room for KV: {state}")
    if spare < (tables + reserve) * page_bytes:
        raise ConfigError(f"there is no room for KV: {state}. {_REMEDY}")
    if spare < allowed:
        log.warning(
            "Free memory limits the KV pool to %.1f GB, where --mem-fraction-static %g allows %.1f GB: %s. %s",
            *(spare / 1e9, memory.fraction, allowed / 1e9, state, _REMEDY),
        )
    return min(spare, allowed) // page_bytes


def allocate(pages: int, page_bytes: int, device: torch.device) -> Tensor:
    """uint8 [pages + 1, page_bytes], zeroed. The extra one is the padding page."""
    size = (pages + 1) * page_bytes
    if device.type == "cpu":
        return map_bytes(size).view(pages + 1, page_bytes)
    return torch.zeros(size, dtype=torch.uint8, device=device).view(pages + 1, page_bytes)


def views(pool: Tensor, layout: PageLayout, rank: Rank) -> list[Tensor]:
    """Each part, as [pages + 1, this rank's heads, *shape]."""
    found = []
    for part, start in zip(layout.parts, layout.offsets(rank), strict=False):
        heads = len(rank.kv_heads(part.heads))
        data = pool[:, start : start + heads * part.head_bytes]
        found.append(data.view(getattr(torch, part.dtype)).unflatten(1, (heads, *part.shape)))
    return found


def _gpu_memory(memory: MemoryConfig, device: torch.device) -> tuple[int, int]:
    """What is free, and what the fraction allows. Counting from the total lets workers share a GPU in any order."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return free, int(total * memory.fraction) - torch.cuda.memory_reserved(device)


def _host_memory(memory: MemoryConfig) -> tuple[int, int]:
    """What the host has free, or what a container's limit leaves, and what the pool may take of that."""
    free = free_bytes(torch.device("cpu"))
    return free, int(free * memory.fraction)
