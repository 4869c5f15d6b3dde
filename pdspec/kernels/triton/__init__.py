"""The Triton kernels, which serve on NVIDIA GPUs.

Sizes that change from step to step are run-time arguments, and no kernel is specialised on them or on where an index
tensor starts. So one step compiles all that a model needs.
"""

from pdspec.kernels.triton.ops import TritonKernels

__all__ = ["TritonKernels"]
