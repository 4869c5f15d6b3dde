"""The launch check: a device shows that it computes what the reference does. docs/launch-check.md describes it."""

from pdspec.runner.check.kernels import Result, check_kernels
from pdspec.runner.sizes import Sizes

__all__ = ["Result", "Sizes", "check_kernels"]
