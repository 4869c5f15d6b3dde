"""RMSNorm, and the residual that it is fused with."""

import torch
from torch import Tensor

from pdspec.kernels.interface import Kernels
from pdspec.layers.base import Layer, Placement, Source
from pdspec.quant.interface import StoredTensor


class RMSNorm(Layer):
    def __init__(self, size: int, eps: float, offset: float = 0.0) -> None:
        """`offset` is added to the stored weight: Gemma multiplies by 1 + weight."""
        super().__init__()
        self.size = size
        self.eps = eps
        self.offset = offset

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        return {f"{path}.weight": StoredTensor((self.size,))}

    def loaded_bytes(self, path: str, placement: Placement) -> int:
        return self.size * torch.float32.itemsize

    def load(self, path: str, source: Source) -> None:
        stored = source.checkpoint.take(f"{path}.weight", self.size)
        self.weight = stored.to(self.kernels.device, torch.float32) + self.offset

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        """`add` is first added to `x`, in place."""
        return self.kernels.rms_norm(x, self.weight, self.eps, add=add)


class Residual:
    """The residual of one forward pass: [tokens, hidden_size], changed in place.

    An update waits until the next norm reads the residual, so that one kernel does both.
    """

    def __init__(self, initial: Tensor, kernels: Kernels) -> None:
        self.snapshots: list[Tensor] = []
        self._value = initial
        self._kernels = kernels
        self._update: Tensor | None = None
        self._snapshot_due = False

    def add(self, update: Tensor) -> None:
        self.value()
        self._update = update

    def normed(self, norm: RMSNorm) -> Tensor:
        x = norm(self._value, add=self._update)
        self._updated()
        return x

    def value(self) -> Tensor:
        """With every update added."""
        if self._update is not None:
            self._kernels.add(self._value, self._update)
        self._updated()
        return self._value

    def snapshot(self) -> None:
        """Puts a copy of the present value in `snapshots`, by the time that the residual is next read or changed."""
        self._snapshot_due = True

    def _updated(self) -> None:
        self._update = None
        if self._snapshot_due:
            self.snapshots.append(self._kernels.join(self._value))
            self._snapshot_due = False
