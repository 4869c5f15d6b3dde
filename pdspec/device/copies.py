"""Copies between host and device that do not wait for the device's queue. On CPU they are plain copies."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def using(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """CUDA's current device belongs to a thread, and a new thread starts on GPU 0."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def upload(values: Sequence[Any] | NDArray[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    host = torch.tensor(values, dtype=dtype)
    if device.type == "cuda":
        # PyTorch pools pinned buffers, and reuses one only after the copy from it has run.
        host = host.pin_memory()
    return host.to(device, non_blocking=True)


class Download:
    """A copy to the host, queued behind all that the device has been given so far."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        self._host.copy_(tensor, non_blocking=True)
        self._done = None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> Tensor:
        if self._done:
            self._done.synchronize()
        return self._host
