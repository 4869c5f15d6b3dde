"""One rank of eight of the models in checks/published.py, without its peers. So one GPU is enough."""

from collections.abc import Callable
from typing import Any

from checks import published
from checks.engines import RoundingKernels
from checks.model import device_of
from checks.run import Run
from pdspec.core.config import DeviceConfig, EngineConfig
from pdspec.core.layout import Rank
from pdspec.distributed.group import Group
from pdspec.kernels.interface import Kernels
from pdspec.kernels.triton import TritonKernels
from pdspec.runner.graphs import CudaRecorder
from tests.support import tape

_RANK = Rank(7, 8)
_LAYERS = 4  # every model has experts by then


def config(run: Run, model: str, toy: dict[str, Any], ep_size: int = 1, **settings: Any) -> EngineConfig:
    """In a rehearsal, `toy` overrides keys of config.json."""
    raw = published.with_layers(published.MODELS[model], _LAYERS)
    if run.rehearsal:
        raw |= toy
    source = published.write_config(run.scratch / f"one-rank-{model}", raw)
    return EngineConfig(source, device=DeviceConfig(tp_size=_RANK.size, ep_size=ep_size), **settings)


def triton_kernels(run: Run) -> Kernels:
    return TritonKernels(device_of(run), Group(_RANK))


def graph_kernels(run: Run) -> Kernels:
    """A rehearsal can record only PyTorch's operations."""
    kind = RoundingKernels if run.rehearsal else TritonKernels
    return kind(device_of(run), Group(_RANK))


def record(run: Run, function: Callable[[], Any]) -> Callable[[], Any]:
    recorder = tape.record if run.rehearsal else CudaRecorder()
    return recorder(function)
