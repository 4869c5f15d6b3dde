"""What the cases share: seeded inputs, a call on both sides, and the tolerances.

Inputs are made on the host, and the reference runs there. So the expected values owe nothing to the device or to its
libraries' settings, such as TF32, and are the same as on a machine with no GPU.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdspec.kernels.interface import Kernels
from pdspec.kernels.quantized import FP8
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.sizes import Sizes

# Shares of a row's largest magnitude. Each is 16 roundings, of bfloat16 and of float16 or TF32. A kernel rounds two or
# three times, while a wrong index, mask or scale is out by about the size of the values themselves.
_BFLOAT16_TOLERANCE = 2**-4
_TOLERANCE = 2**-7
# A kernel may round a value that is near a tie to the other FP8 neighbour, which is up to an eighth away.
_FP8_TOLERANCE = 2**-3 + _BFLOAT16_TOLERANCE
_TOLERANCES = {torch.bfloat16: _BFLOAT16_TOLERANCE, FP8: _FP8_TOLERANCE}


class Comparison(NamedTuple):
    case: str
    error: float  # as a share of the tolerance


class Trial:
    """For the cases of one kernel."""

    def __init__(self, sizes: Sizes, kernels: Kernels, thorough: bool) -> None:
        self.sizes = sizes
        self.kernels = kernels
        self.thorough = thorough
        self.reference = ReferenceKernels()
        self.activations = kernels.activation_dtype(sizes.dtype)
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """Activations, by default. All are values of bfloat16, so a kernel that narrows its inputs loses nothing."""
        values = torch.randn(shape, generator=self._generator) * scale
        return values.bfloat16().to(dtype or self.activations)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator)

    def tree(self, nodes: int, reach: int = 3) -> tuple[list[int], list[int]]:
        """Each node's parent, which is one of the `reach` before it, and its mask. The root is its own parent."""
        parents = [0]
        masks = [1]
        for node, back in enumerate(self.integers(1, reach + 1, nodes - 1).tolist(), 1):
            parents.append(max(node - back, 0))
            bit = 1 << node if node < 63 else -(1 << 63)  # a mask is a signed word
            masks.append(masks[parents[node]] | bit)
        return parents, masks

    def on_device(self, value: Any) -> Any:
        return _copy(value, self.kernels.device)

    def run(self, kernel: str, *arguments: Any) -> Any:
        """Calls a kernel with copies of the arguments, and brings its result to the host."""
        return on_host(getattr(self.kernels, kernel)(*self.on_device(arguments)))

    def compare(self, case: str, kernel: str, *arguments: Any) -> Comparison:
        """Calls a kernel and its reference. Their results must agree, and so must their arguments afterwards."""
        ours = self.on_device(arguments)
        theirs = on_host(arguments)
        actual = getattr(self.kernels, kernel)(*ours)
        expected = getattr(self.reference, kernel)(*theirs)
        return Comparison(case, error_of((actual, ours), (expected, theirs)))


def error_of(actual: Any, expected: Any) -> float:
    """The worst difference between two like structures of tensors, as a share of the tolerance."""
    pairs = zip(_tensors(actual), _tensors(expected), strict=True)
    return max(_error(ours.cpu(), theirs) for ours, theirs in pairs)


def _error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    if actual.dtype != FP8 and torch.equal(actual, expected):
        return 0.0
    if not expected.is_floating_point():
        return math.inf
    tolerance = _TOLERANCES.get(actual.dtype, _TOLERANCE)
    actual = actual.float()
    expected = expected.float()
    # Inputs are of about unit size, so a row that is much smaller has cancelled, and keeps its terms' rounding errors.
    scale = expected.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True).clamp(min=1)
    return largest_difference(actual / scale, expected / scale) / tolerance


def largest_difference(actual: Tensor, expected: Tensor) -> float:
    """Equal infinities agree, and a NaN agrees with nothing."""
    largest = float((actual - expected).masked_fill_(actual == expected, 0).abs_().max())
    return math.inf if math.isnan(largest) else largest


def on_host(value: Any) -> Any:
    return _copy(value, torch.device("cpu"))


def _copy(value: Any, device: torch.device) -> Any:
    """A copy of each tensor, through tuples and dataclasses."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, tuple):
        rebuild = getattr(value, "_make", tuple)  # a named tuple keeps its type
        return rebuild(_copy(item, device) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **{name: _copy(item, device) for name, item in vars(value).items()})
    return value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors(tuple(vars(value).values()))
