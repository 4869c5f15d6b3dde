"""The C++ kernels of csrc/kernels, which serve on CPU."""

from pdspec.kernels.native.ops import NativeKernels

__all__ = ["NativeKernels"]
