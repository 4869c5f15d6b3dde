"""Opens one rank's device, and the kernel set for it."""

import subprocess

import torch

from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.distributed.group import Group, Meeting
from pdspec.kernels.interface import Kernels

_MIN_DRIVER = {"12": 525, "13": 580}  # for each major version of CUDA


def open_kernels(config: EngineConfig, rank: Rank = Rank(), meeting: Meeting = "") -> Kernels:  # noqa: B008
    # On the host, torch only copies and does small index arithmetic. Its threads would spin against the kernels', and
    # against those of other ranks and workers.
    torch.set_num_threads(1)
    ranks_here = rank.size // config.device.nnodes
    if config.device.kind == "cuda":
        check_gpus(config)
        from pdspec.kernels.triton import TritonKernels

        device = torch.device("cuda", config.device.first_gpu + rank.number % ranks_here)
        torch.cuda.set_device(device)
        group = Group.join(rank, device, meeting)
        if config.device.custom_all_reduce and config.device.nnodes == 1:  # symmetric memory ends at the host
            group = group.with_symmetric_memory(device)
        return TritonKernels(device, group)

    from pdspec.kernels.native import NativeKernels

    group = Group.join(rank, torch.device("cpu"), meeting)
    return NativeKernels(max(1, config.threads // ranks_here), group=group)


def check_gpus(config: EngineConfig) -> None:
    first = config.device.first_gpu
    ranks = config.device.local_size
    # The count comes from NVML, which sees GPUs that too old a driver does not let CUDA use.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        build = f"PyTorch {torch.__version__}"
        if not torch.version.cuda:
            build += ", a build without CUDA,"
        remedy = driver_problem(driver_version()) or "--device cpu needs none"
        raise ConfigError(f"--device cuda: {build} sees no GPU; {remedy}")
    if first + ranks > count:
        layout = f"--tp-size {config.device.tp_size}"
        if config.device.nnodes > 1:
            layout += f" over --nnodes {config.device.nnodes}"
        raise ConfigError(f"--base-gpu-id {first} with {layout} needs {first + ranks} GPUs; {count} are visible")
    for index in range(first, first + ranks):
        major, minor = torch.cuda.get_device_capability(index)
        if major < 8:
            raise ConfigError(f"GPU {index} has compute capability {major}.{minor}, and pdspec needs 8.0")


def driver_version() -> str:
    """NVIDIA's, as in `580.65.06`. Empty where there is none."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    return listing.partition("\n")[0].strip()


def driver_need() -> str:
    """That of this PyTorch's CUDA, or else of CUDA 13, which pdspec's image and NIXL's package use."""
    cuda = _cuda_major()
    if cuda not in _MIN_DRIVER:
        cuda = "13"
    return f"CUDA {cuda} needs driver {_MIN_DRIVER[cuda]} or later"


def driver_problem(version: str) -> str:
    """Empty unless the driver is known to be too old for this PyTorch."""
    branch = version.partition(".")[0]
    if not branch.isdigit() or int(branch) >= _MIN_DRIVER.get(_cuda_major(), 0):
        return ""
    return f"{driver_need()}, and this is {version}: upgrade it, or install a PyTorch for an older CUDA"


def _cuda_major() -> str:
    return (torch.version.cuda or "").partition(".")[0]
