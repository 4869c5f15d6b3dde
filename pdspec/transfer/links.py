"""Describes the network link between two pools, and what makes one slow. Does not import torch."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# CUDA IPC over PCIe and 25 Gb/s RDMA are faster than this. Copies through host memory are mostly slower.
_SLOW_GPU_BYTES_PER_SECOND = 2e9
# 100 Gb/s RDMA, which pods on one node use, is faster than this. Such a link does not miss CUDA IPC.
_FAST_GPU_BYTES_PER_SECOND = 10e9
_ALLOCATORS_WITHOUT_IPC = re.compile(r"expandable_segments\s*:\s*True|backend\s*:\s*cudaMallocAsync")


class LinkInfo(NamedTuple):
    description: str
    gpu: bool  # whether the pages are read into device memory
    advice: str  # what to try if it is slow
    obstacles: tuple[str, ...] = ()  # settings that rule out CUDA IPC

    def problem(self, bytes_per_second: float) -> str:
        """Empty for a sound link. A CPU computes KV more slowly than any network moves it."""
        if not self.gpu or bytes_per_second >= _FAST_GPU_BYTES_PER_SECOND:
            return ""
        if self.obstacles:
            return f"CUDA IPC cannot be used, as {' and '.join(self.obstacles)}"
        if bytes_per_second < _SLOW_GPU_BYTES_PER_SECOND:
            return f"a GPU computes KV faster than that; {self.advice}"
        return ""


class Location(NamedTuple):
    """Where a process runs, by what UCX compares before it uses CUDA IPC. Empty where unknown."""

    machine: str = ""
    pid_namespace: str = ""

    @classmethod
    def here(cls) -> "Location":
        try:
            kernel_boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
            namespace = Path("/proc/self/ns/pid").stat().st_ino
        except OSError:
            return cls()
        return cls(kernel_boot_id.strip(), str(namespace))


def ucx_link(ours: Location, theirs: Location, gpu: bool) -> LinkInfo:
    """NIXL does not tell which of UCX's transports is in use, so this says what UCX can choose from."""
    over_network = "use RDMA, and name the cards with --disaggregation-ib-device so that TCP is ruled out"
    if not ours.machine or not theirs.machine:
        return LinkInfo("UCX", gpu, over_network)
    if ours.machine != theirs.machine:
        return LinkInfo("UCX, between machines", gpu, over_network)
    obstacles = ipc_obstacles(os.environ)
    if ours.pid_namespace != theirs.pid_namespace:
        obstacles.append("the workers are in separate PID namespaces")
    advice = "check that the GPUs have peer access (nvidia-smi topo -p2p r), and the other worker's log for warnings"
    return LinkInfo("UCX, within one machine", gpu, advice, tuple(obstacles))


def ipc_obstacles(environment: Mapping[str, str]) -> list[str]:
    """The settings of one process that keep UCX from reading its pool, or into it, by CUDA IPC."""
    obstacles = []
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if match := _ALLOCATORS_WITHOUT_IPC.search(environment.get(name, "")):
            obstacles.append(f"{name} has {match[0]}")
    transports = environment.get("UCX_TLS", "all")
    named = set(transports.removeprefix("^").split(","))
    listed = bool(named & {"all", "cuda", "cuda_ipc"})
    excluding = transports.startswith("^")
    if listed == excluding:
        obstacles.append(f"UCX_TLS={transports} leaves out cuda_ipc")
    return obstacles
