"""Opens one rank's device, and the kernel set for it."""

import subprocess

import torch

from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.distributed.group import Group
from pdspec.kernels.interface import Kernels

_LEAST_DRIVER = {"12": 525, "13": 580}  # for each major version of CUDA


def open_kernels(config: EngineConfig, rank: Rank = Rank(), meeting_file: str = "") -> Kernels:  # noqa: B008
    if config.device.kind == "cuda":
        check_gpus(config)
        from pdspec.kernels.triton import TritonKernels

        torch.cuda.set_device(device := torch.device("cuda", config.device.first_gpu + rank.number))
        group = Group.join(rank, device, meeting_file)
        return TritonKernels(device, group.with_symmetric_memory(device) if config.device.custom_all_reduce else group)

    from pdspec.kernels.native import NativeKernels

    # Torch's own threads would spin against the kernels' threads, and are left only small index arithmetic.
    torch.set_num_threads(1)
    return NativeKernels(max(1, config.threads // rank.size), group=Group.join(rank, torch.device("cpu"), meeting_file))


def check_gpus(config: EngineConfig) -> None:
    first = config.device.first_gpu
    ranks = config.device.tp_size
    # The count comes from NVML, which sees GPUs that too old a driver does not let CUDA use.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        build = f"PyTorch {torch.__version__}" + ("" if torch.version.cuda else ", a build without CUDA,")
        remedy = driver_problem(driver_version()) or "--device cpu needs none"
        raise ConfigError(f"--device cuda: {build} sees no GPU; {remedy}")
    if first + ranks > count:
        raise ConfigError(
            f"--base-gpu-id {first} with --tp-size {ranks} needs {first + ranks} GPUs; {count} are visible"
        )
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
    cuda = _cuda_major() if _cuda_major() in _LEAST_DRIVER else "13"
    return f"CUDA {cuda} needs driver {_LEAST_DRIVER[cuda]} or later"


def driver_problem(version: str) -> str:
    """Empty unless the driver is known to be too old for this PyTorch."""
    branch = version.partition(".")[0]
    if not branch.isdigit() or int(branch) >= _LEAST_DRIVER.get(_cuda_major(), 0):
        return ""
    return f"{driver_need()}, and this is {version}: upgrade it, or install a PyTorch for an older CUDA"


def _cuda_major() -> str:
    return (torch.version.cuda or "").partition(".")[0]
