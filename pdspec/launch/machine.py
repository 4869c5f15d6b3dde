"""What this process may use of its machine. Does not import torch, so that a balancer stays small."""

import functools
import importlib.metadata
import math
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import psutil


class GpuMemory(NamedTuple):
    total: int  # bytes
    free: int


@functools.cache
def visible_gpus() -> int:
    if importlib.metadata.version("torch").endswith("+cpu"):
        return 0
    listing = _nvidia_smi("-L")
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return present
    return min(present, sum(name.strip() not in ("", "-1") for name in chosen.split(",")))


def gpu_memory() -> list[GpuMemory]:
    """Of each visible GPU, in CUDA's order. Empty under MIG or unified memory, or without nvidia-smi."""
    listing = _nvidia_smi(
        "--query-gpu=index,uuid,name,mig.mode.current,memory.total,memory.free", "--format=csv,noheader,nounits"
    )
    by_index: dict[str, GpuMemory] = {}
    by_uuid: dict[str, GpuMemory] = {}
    models = set()
    try:
        for line in listing.splitlines():
            index, uuid, model, mig, total, free = (field.strip() for field in line.split(","))
            if mig != "Enabled":
                memory = GpuMemory(int(total) << 20, int(free) << 20)
                by_index[index] = memory
                by_uuid[uuid] = memory
            models.add(model)
    except ValueError:
        return []
    if len(models) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        by_index = {}  # CUDA numbers the fastest first, and nvidia-smi goes by the bus

    names = [str(index) for index in range(len(listing.splitlines()))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:
        names = [name.strip() for name in chosen.split(",")]
    by_name = by_index | by_uuid
    if not all(name in by_name for name in names):
        return []
    return [by_name[name] for name in names]


def _nvidia_smi(*flags: str) -> str:
    command = ["nvidia-smi", *flags]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(*limits, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return min(limits)
