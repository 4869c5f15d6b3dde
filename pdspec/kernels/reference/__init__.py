"""Each operation in plain PyTorch. This set defines what the others compute; it is not tuned."""

from pdspec.kernels.reference.ops import ReferenceKernels

__all__ = ["ReferenceKernels"]
