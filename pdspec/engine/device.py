"""Opens one rank's device, and the kernel set for it."""

import torch

from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.kernels.group import Group
from pdspec.kernels.interface import Kernels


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
    first, ranks, count = config.device.first_gpu, config.device.tp_size, torch.cuda.device_count()
    if not count:
        build = f"PyTorch {torch.__version__}" + ("" if torch.version.cuda else ", a build without CUDA,")
        raise ConfigError(f"--device cuda: {build} sees no GPU; --device cpu needs none")
    if first + ranks > count:
        raise ConfigError(
            f"--base-gpu-id {first} with --tp-size {ranks} needs {first + ranks} GPUs; {count} are visible"
        )
    if (capability := torch.cuda.get_device_capability(first)) < (8, 0):
        raise ConfigError("GPU {} has compute capability {}.{}, and pdspec needs 8.0".format(first, *capability))
