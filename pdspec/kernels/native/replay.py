"""Records a forward pass's native calls once, and replays them in one call: the CPU's counterpart of a CUDA graph.

Every operation works row by row, so one recording serves any number of rows up to the size of its buffers.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from pdspec import _kernels
from pdspec.kernels.interface import Rows


class _Tape:
    """Operations and the buffers that they point into. A buffer is used again once no tensor refers to it."""

    def __init__(self) -> None:
        self.ops: list[_kernels.Op] = []
        self._buffers: list[Tensor] = []
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty(self, rows: int, width: int) -> Tensor:
        if not (free := self._free[width]):
            self._buffers.append(torch.empty(rows, width))
            free.append(self._buffers[-1])
        buffer = free.pop()
        loan = buffer.numpy()  # lives exactly as long as the tensor below and its views
        weakref.finalize(loan, free.append, buffer)
        return torch.from_numpy(loan)


class Launcher:
    """Runs each operation at once, or, while a function is being recorded, puts it on the tape."""

    def __init__(self, cpu: _kernels.Cpu) -> None:
        self.cpu = cpu
        self.tape: _Tape | None = None

    def empty(self, rows: int, width: int) -> Tensor:
        return self.tape.empty(rows, width) if self.tape else torch.empty(rows, width)

    def run(self, op: _kernels.Op, out: Tensor) -> Tensor:
        if self.tape:
            self.tape.ops.append(op)
        else:
            self.cpu.run(op, out.shape[0])
        return out


class Replayed:
    def __init__(self, launcher: Launcher, forward: Callable[..., tuple[Tensor, ...]]) -> None:
        self._launcher = launcher
        self._forward = forward
        self._capacity = 0

    def __call__(self, rows: Rows, *tensors: Tensor) -> tuple[Tensor, ...]:
        arguments, count = [*rows.tensors, *tensors], rows.tokens.shape[0]
        if count > self._capacity:
            self._record(arguments, max(64, count + count // 4))
        for fixed, argument in zip(self._inputs, arguments, strict=True):
            fixed[:count] = argument
        self._launcher.cpu.replay(self._program, count)
        return tuple(output[:count] for output in self._outputs)

    def _record(self, arguments: list[Tensor], capacity: int) -> None:
        self._inputs = [argument.new_empty(capacity, *argument.shape[1:]) for argument in arguments]
        tokens, positions, slots, seats, prefixes, masks, *tensors = self._inputs
        self._tape = self._launcher.tape = _Tape()
        try:
            self._outputs = self._forward(Rows(tokens, positions, slots, seats, prefixes, masks), *tensors)
        finally:
            self._launcher.tape = None
        self._program = _kernels.Program(self._tape.ops)
        self._capacity = capacity
