"""`pdspec doctor`: what this machine has, whether it works, and what to fix."""

import importlib.util
import logging
import resource
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from pdspec.core.errors import PdspecError
from pdspec.engine.device import driver_need, driver_problem, driver_version, open_kernels
from pdspec.launch.machine import usable_cores, visible_gpus
from pdspec.runner.check.stand_in import stand_in_config
from pdspec.runner.load import describe, load_runner
from pdspec.transfer.measure import measure_link
from pdspec.transfer.select import rdma_ports


class Finding(NamedTuple):
    subject: str
    state: str
    fix: str = ""


class _Route(NamedTuple):
    name: str
    backend: str
    settings: dict[str, str]  # over those that a worker on loopback has
    must_be_fast: bool  # false for one that workers take only when told to, or for want of RDMA


def run(args: Namespace, argv: list[str]) -> None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    ports = rdma_ports()
    fixes = []
    if args.log_level == "info":  # hides how the stand-in model loads, but not the check's warnings
        logging.getLogger("pdspec").setLevel(logging.WARNING)
    for findings in (_devices(), _driver(), _kernels(device), _network(ports, device), _transfers(ports, device)):
        for finding in findings:
            verdict = "FIX" if finding.fix else "ok"
            print(f"{verdict:4}{finding.subject:22}{finding.state}", flush=True)
            if finding.fix:
                fixes.append(f"- {finding.subject}: {finding.fix}")
    if fixes:
        raise PdspecError("\n".join(["to fix:", *fixes]))
    print("Nothing to fix.")


def _devices() -> Iterator[Finding]:
    free = psutil.virtual_memory().available / 1e9
    yield Finding("CPU", f"{describe(torch.device('cpu'))}, {usable_cores()} usable cores, {free:.0f} GB free")
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU only"
    yield Finding("PyTorch", f"{torch.__version__}, for {build}")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        state = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB"
        fix = "pdspec needs compute capability 8.0" if gpu.major < 8 else ""
        yield Finding(f"GPU {index}", state, fix)
    if not torch.cuda.is_available():
        fix = ""
        if visible_gpus() or (shutil.which("nvidia-smi") and not torch.version.cuda):
            fix = "install a CUDA build of PyTorch that the driver supports"
        yield Finding("GPU", "PyTorch sees none", fix)


def _driver() -> Iterator[Finding]:
    if version := driver_version():
        # With NVIDIA's forward-compatibility package, an older driver serves too.
        fix = "" if torch.cuda.is_available() else driver_problem(version)
        yield Finding("NVIDIA driver", f"{version}; {driver_need()}", fix)


def _kernels(device: torch.device) -> Iterator[Finding]:
    """A worker's launch check, without the largest steps."""
    fix = "reinstall pdspec with a C++17 compiler, which Triton needs at run time too"
    try:
        with tempfile.TemporaryDirectory() as folder:
            config = stand_in_config(Path(folder), device.type, usable_cores())
            kernels = open_kernels(config)
            fallbacks = load_runner(config, kernels, largest=False).fallbacks
    except Exception as error:  # whatever it is, this command is where to learn of it
        yield Finding("Kernels", str(error), fix)
        return
    if fallbacks:
        state = f"{kernels.name}: {', '.join(fallbacks)} failed the launch check"
        yield Finding("Kernels", state, f"workers will take a slower path, as the warning says; {fix}")
    else:
        recordings = "graphs" if device.type == "cuda" else "replay"
        yield Finding("Kernels", f"{kernels.name}: all passed the launch check, with their {recordings}")


def _network(ports: dict[str, str], device: torch.device) -> Iterator[Finding]:
    if not ports:
        yield Finding("RDMA", "no devices, so KV crosses between machines over TCP")
        return
    states = ", ".join(f"{port} {state}" for port, state in ports.items())
    fix = "" if "ACTIVE" in ports.values() else "no port is up; check the link"
    yield Finding("RDMA", states, fix)
    lockable_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if lockable_bytes != resource.RLIM_INFINITY:
        fix = "RDMA pins all of the KV pool: raise it with `ulimit -l unlimited`"
        yield Finding("Locked memory", f"{lockable_bytes >> 20} MiB", fix)
    if device.type == "cuda" and not Path("/sys/module/nvidia_peermem").exists():
        yield Finding("GPUDirect", "nvidia-peermem is not loaded, so UCX needs the driver's dma-buf support")


def _transfers(ports: dict[str, str], device: torch.device) -> Iterator[Finding]:
    """Between two processes on this machine, and between two GPUs if it has them."""
    source = torch.device("cuda:1") if torch.cuda.device_count() > 1 else device
    routes = [_Route("ZeroMQ", "zmq", {}, must_be_fast=False)]
    if importlib.util.find_spec("nixl_cu13"):
        routes = [*_ucx_routes(ports, device), *routes]
    else:
        yield Finding("UCX", "NIXL is not installed", "pip install nixl-cu13" if ports else "")
    for route in routes:
        try:
            measured = measure_link(route.backend, device, route.settings, source)
        except PdspecError as error:
            fix = "check that loopback is up"
            if route.backend == "nixl":
                fix = "run again with UCX_LOG_LEVEL=info; in a container, check /dev/shm and /dev/infiniband"
            yield Finding(route.name, str(error), fix)
            continue
        state = f"{measured.bytes_per_second / 1e9:.1f} GB/s, {measured.link}"
        yield Finding(route.name, state, measured.fix if route.must_be_fast else "")


def _ucx_routes(ports: dict[str, str], device: torch.device) -> Iterator[_Route]:
    copies = ",cuda_copy" if device.type == "cuda" else ""
    yield _Route("UCX, one machine", "nixl", {}, must_be_fast=True)
    yield _Route("UCX, TCP", "nixl", {"UCX_TLS": f"tcp{copies}"}, must_be_fast=False)
    for port, state in ports.items():
        if state == "ACTIVE":
            settings = {"UCX_TLS": f"ib{copies}", "UCX_NET_DEVICES": port}
            yield _Route(f"UCX, {port}", "nixl", settings, must_be_fast=True)
