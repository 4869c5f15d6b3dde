"""What this process may use of its machine. Does not import torch, so that a balancer stays small."""

import functools
import importlib.metadata
import math
import os
import subprocess
from pathlib import Path

import psutil


@functools.cache
def visible_gpus() -> int:
    if importlib.metadata.version("torch").endswith("+cpu"):
        return 0
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return min(present, sum(name.strip() not in ("", "-1") for name in chosen.split(",")))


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
