"""`pdspec doctor`: what this machine has, whether it works, and what to fix."""

import importlib.util
import os
import resource
import secrets
import shutil
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from pdspec.core.config import DeviceConfig, EngineConfig, ModelSource, TransferConfig
from pdspec.core.errors import PdspecError
from pdspec.core.messages import Endpoint
from pdspec.engine.device import open_kernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.launch.machine import usable_cores, visible_gpus
from pdspec.runner.load import describe
from pdspec.transfer.select import RDMA_DEVICES, open_transport, ucx_settings

_PAGES, _PAGE_BYTES = 128, 1 << 20


class Finding(NamedTuple):
    subject: str
    state: str
    fix: str = ""


def run(args: Namespace, argv: list[str]) -> None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    ports, fixes = _rdma_ports(), []
    for findings in (_devices(), _kernels(device), _network(ports, device), _transfers(ports, device)):
        for finding in findings:
            print(f"{'FIX' if finding.fix else 'ok':4}{finding.subject:22}{finding.state}", flush=True)
            fixes += [f"- {finding.subject}: {finding.fix}"] * bool(finding.fix)
    if fixes:
        raise PdspecError("\n".join(["to fix:", *fixes]))
    print("Nothing to fix.")


def _devices() -> Iterator[Finding]:
    free = psutil.virtual_memory().available / 1e9
    yield Finding("CPU", f"{describe(torch.device('cpu'))}, {usable_cores()} usable cores, {free:.0f} GB free")
    yield Finding(
        "PyTorch", f"{torch.__version__}, for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'CPU only'}"
    )
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        fix = "pdspec needs compute capability 8.0" * (gpu.major < 8)
        yield Finding(f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB", fix)
    if not torch.cuda.is_available():
        unusable = visible_gpus() or (shutil.which("nvidia-smi") and not torch.version.cuda)
        yield Finding(
            "GPU", "PyTorch sees none", "install a CUDA build of PyTorch that the driver supports" * bool(unusable)
        )


def _kernels(device: torch.device) -> Iterator[Finding]:
    try:
        kernels = open_kernels(EngineConfig(ModelSource(""), threads=usable_cores(), device=DeviceConfig(device.type)))
        weight, x = torch.randn(128, 64) / 8, torch.randn(5, 64, device=device)
        ours, expected = (k.linear(x, k.pack(weight, gated=True)) for k in (kernels, ReferenceKernels(device)))
        agree = torch.allclose(ours, expected, atol=1e-2)
        yield Finding("Kernels", kernels.name, "they disagree with PyTorch; reinstall pdspec" * (not agree))
    except Exception as error:  # whatever it is, this command is where to learn of it
        yield Finding(
            "Kernels", str(error), "reinstall pdspec with a C++17 compiler, which Triton needs at run time too"
        )


def _rdma_ports() -> dict[str, str]:
    """The state of each."""
    states = sorted(RDMA_DEVICES.glob("*/ports/*/state"))
    return {f"{file.parents[2].name}:{file.parent.name}": file.read_text().split()[-1] for file in states}


def _network(ports: dict[str, str], device: torch.device) -> Iterator[Finding]:
    if not ports:
        yield Finding("RDMA", "no devices, so KV crosses between machines over TCP")
        return
    yield Finding(
        "RDMA",
        ", ".join(f"{port} {state}" for port, state in ports.items()),
        "no port is up; check the link" * ("ACTIVE" not in ports.values()),
    )
    if (locked := resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]) != resource.RLIM_INFINITY:
        yield Finding(
            "Locked memory", f"{locked >> 20} MiB", "RDMA pins the whole KV pool: raise it with `ulimit -l unlimited`"
        )
    if device.type == "cuda" and not Path("/sys/module/nvidia_peermem").exists():
        yield Finding("GPUDirect", "nvidia-peermem is not loaded, so UCX needs the driver's dma-buf support")


def _transfers(ports: dict[str, str], device: torch.device) -> Iterator[Finding]:
    """Between two pools on this machine."""
    cuda, base = ",cuda_copy,cuda_ipc" * (device.type == "cuda"), ucx_settings(TransferConfig())
    routes = {
        "UCX, shared memory": base | {"UCX_TLS": f"sm,tcp{cuda}"},
        "UCX, TCP": base | {"UCX_TLS": f"tcp{cuda}".replace(",cuda_ipc", "")},
    }
    routes |= {
        f"UCX, {port}": {"UCX_TLS": f"rc{cuda}".replace(",cuda_ipc", ""), "UCX_NET_DEVICES": port}
        for port, state in ports.items()
        if state == "ACTIVE"
    }
    if not importlib.util.find_spec("nixl_cu13"):
        yield Finding("UCX", "NIXL is not installed", "pip install nixl-cu13" * bool(ports))
        routes = {}
    for name, settings in {**routes, "ZeroMQ": {}}.items():
        os.environ.update(settings)
        try:
            yield Finding(name, f"{_bandwidth('nixl' if settings else 'zmq', device) / 1e9:.1f} GB/s")
        except PdspecError as error:
            yield Finding(
                name,
                str(error),
                "run again with UCX_LOG_LEVEL=info; in a container, check /dev/shm and /dev/infiniband",
            )


def _bandwidth(backend: str, device: torch.device) -> float:
    pools = [torch.full((_PAGES, _PAGE_BYTES), value, dtype=torch.uint8, device=device) for value in (7, 0)]
    source, sink = (open_transport(TransferConfig(backend), pool, secrets.token_hex(8)) for pool in pools)
    connection, times = sink.connect(Endpoint(backend, "127.0.0.1", "", source.metadata)), []
    try:
        for _ in range(3):
            began = time.perf_counter()
            connection.read(range(_PAGES), range(_PAGES))
            times.append(time.perf_counter() - began)
    finally:
        connection.close()
        sink.close()
        source.close()
    if not torch.equal(*pools):
        raise PdspecError("the pages did not arrive intact")
    return _PAGES * _PAGE_BYTES / min(times)
