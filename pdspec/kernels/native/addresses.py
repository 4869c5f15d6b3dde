"""The C++ takes addresses, and trusts them. These check a tensor's type and layout first."""

import torch
from torch import Tensor


def address(tensor: Tensor, dtype: torch.dtype) -> int:
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise TypeError(f"expected a contiguous {dtype} tensor, got {tensor.dtype} with strides {tensor.stride()}")
    return tensor.data_ptr()


def floats(tensor: Tensor | None) -> int:
    return 0 if tensor is None else address(tensor, torch.float32)


def longs(tensor: Tensor) -> int:
    return address(tensor, torch.int64)
