"""What this host has, and the wheels that it is given.

Run as a module, it prints the host's Python, GPUs and packages as JSON.
"""

import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from checks.run import ROOT, Skip

# By module: the package that has it. Every section but `build` needs these.
REQUIRED = {name: name for name in ("torch", "triton", "numpy", "psutil", "safetensors", "tokenizers")}
OPTIONAL = {
    "nanobind": "nanobind",
    "zmq": "pyzmq",
    "nixl_cu13": "nixl-cu13",
    "llguidance": "llguidance",
    "pytest": "pytest",
    "transformers": "transformers",
    "PIL": "pillow",
}


class HostError(Exception):
    """No section can run."""


def require(*modules: str) -> None:
    """Skips the section unless these optional modules are there."""
    for module in modules:
        if not importlib.util.find_spec(module):
            package = OPTIONAL[module]
            raise Skip(f"{package} is not installed; put its wheel in the folder of --wheels")


def install_wheels(folder: Path, site: Path) -> None:
    """Into `site`, so that the host's own Python is left as it is."""
    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        raise HostError(f"--wheels {folder} holds no .whl file")
    print(f"Installing {', '.join(wheel.name for wheel in wheels)}", flush=True)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    command += ["--no-index", "--no-deps", "--no-compile", "--target", str(site), *map(str, wheels)]
    if subprocess.run(command, env=os.environ | {"PIP_ROOT_USER_ACTION": "ignore"}).returncode:
        version = platform.python_version()
        raise HostError(f"pip could not install the wheels of {folder} for Python {version}")


def prepare_environment(site: Path, rehearsal: bool, scratch: Path) -> None:
    """For the sections, and the processes that they start."""
    paths = [str(ROOT), str(site), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["OMP_NUM_THREADS"] = "1"  # as in a worker
    if sys.platform == "linux":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if rehearsal:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["TRITON_INTERPRET"] = "1"
        # The tile table that a rehearsal saves must not replace the user's.
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    else:
        os.environ.pop("TRITON_INTERPRET", None)


def describe(rehearsal: bool) -> dict[str, Any]:
    """Asks another process, which sees the wheels, and holds no GPU afterwards."""
    command = [sys.executable, "-m", "checks.host"]
    probe = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if probe.returncode:
        raise HostError(f"{sys.executable} could not examine this host:\n{probe.stderr}")
    host: dict[str, Any] = json.loads(probe.stdout.splitlines()[-1])
    missing = ", ".join(name for name in REQUIRED.values() if not host["packages"][name])
    if missing:
        advice = "put the wheels in the folder of --wheels"
        raise HostError(f"{sys.executable} lacks {missing}; {advice}")
    if not rehearsal and not host["gpus"]:
        raise HostError("PyTorch sees no GPU; --rehearse runs the sections on CPU")
    return host


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _gpus() -> list[dict[str, Any]]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or not importlib.util.find_spec("torch"):
        return []
    import torch

    gpus = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        capability = [gpu.major, gpu.minor]
        gpus.append({"name": gpu.name, "bytes": gpu.total_memory, "capability": capability})
    return gpus


if __name__ == "__main__":
    packages = {package: _version(package) for package in (REQUIRED | OPTIONAL).values()}
    print(json.dumps({"python": platform.python_version(), "gpus": _gpus(), "packages": packages}))
