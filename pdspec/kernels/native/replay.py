"""Records a forward pass's native calls once, and replays them in one call: the CPU's counterpart of a CUDA graph.

Every operation works token by token, so one recording serves any number of tokens up to the size of its buffers.
A function that does more than a replay can repeat (see guard.py) runs eagerly instead.
"""

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pdspec import _kernels
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import require_activations
from pdspec.kernels.native.guard import Guard

log = logging.getLogger(__name__)

_LEAST_CAPACITY = 64  # tokens


class _Tape:
    """Operations and the buffers that they point into. A buffer is used again once no tensor refers to it."""

    def __init__(self) -> None:
        self.ops: list[_kernels.Op] = []
        self.guard = Guard()
        self._buffers: list[Tensor] = []
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty(self, rows: int, columns: int) -> Tensor:
        free = self._free[columns]
        if free:
            buffer = free.pop()
        else:
            buffer = torch.empty(rows, columns)
            self._buffers.append(buffer)
            self.guard.track(buffer)
        loan = buffer.numpy()  # lives exactly as long as the tensor below and its views
        weakref.finalize(loan, free.append, buffer)
        return torch.from_numpy(loan)


class Launcher:
    """Runs each operation at once, or, while a function is being recorded, puts it on the tape.

    An operation holds only addresses. So its caller must keep what `dense` and `per_token` return until it has run.
    """

    def __init__(self, cpu: _kernels.Cpu) -> None:
        self.cpu = cpu
        self.tape: _Tape | None = None
        self.refusals: set[str] = set()  # that have been logged; a worker records each function several times

    def empty(self, rows: int, columns: int) -> Tensor:
        if self.tape:
            return self.tape.empty(rows, columns)
        return torch.empty(rows, columns)

    def dense(self, tensor: Tensor) -> Tensor:
        """The tensor, or a contiguous copy of it."""
        if tensor.is_contiguous():
            return tensor
        if self.tape:
            self.tape.guard.refuse("gives a kernel a tensor that is not contiguous")
        return tensor.contiguous()

    def per_token(self, tensor: Tensor) -> Tensor:
        """`dense`, for an operand that has one row for each token."""
        if self.tape and not self.tape.guard.is_per_token(tensor):
            self.tape.guard.refuse("gives a kernel a tensor that does not come from the batch")
        return self.dense(tensor)

    def activations(self, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        """`per_token`. The kernels trust their addresses, so shapes are checked here."""
        require_activations(x, batch)
        return self.per_token(x)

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
        self._viewed_tokens = -1
        self._eager = False

    def __call__(self, batch: ForwardBatch, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Every call has the same optional tensors in its batch."""
        optional = batch.optional_tensors
        arguments = [*batch.tensors, *optional.values(), *tensors]
        num_tokens = batch.tokens.shape[0]
        if num_tokens > self._capacity and not self._eager:
            self._record(arguments, list(optional), max(_LEAST_CAPACITY, num_tokens + num_tokens // 4))
        if self._eager:
            return self._forward(batch, *tensors)
        if num_tokens != self._viewed_tokens:  # a view takes as long to make as to fill
            self._input_views = [fixed[:num_tokens] for fixed in self._inputs]
            self._output_views = tuple(output[:num_tokens] for output in self._outputs)
            self._viewed_tokens = num_tokens
        torch._foreach_copy_(self._input_views, arguments)
        self._launcher.cpu.replay(self._program, num_tokens)
        return self._output_views

    def _record(self, arguments: list[Tensor], optional: list[str], capacity: int) -> None:
        tape = _Tape()
        inputs = [argument.new_empty(capacity, *argument.shape[1:]) for argument in arguments]
        for buffer in inputs:
            tape.guard.track(buffer)
        tokens, positions, slots, req_indices, prefixes, masks, *tensors = inputs
        batch = ForwardBatch(tokens, positions, slots, req_indices, prefixes, masks)
        named: dict[str, Any] = {name: tensors.pop(0) for name in optional}
        batch = batch._replace(**named)

        self._launcher.tape = tape
        try:
            with tape.guard.watch():
                outputs = self._forward(batch, *tensors)
        finally:
            self._launcher.tape = None

        if tape.guard.refusal:
            self._give_up(tape.guard.refusal)
        elif not all(map(tape.guard.is_per_token, outputs)):
            self._give_up("returns a tensor that does not come from the batch")
        else:
            self._tape = tape  # owns the buffers
            self._inputs = inputs
            self._outputs = outputs
            self._program = _kernels.Program(tape.ops)
            self._capacity = capacity

    def _give_up(self, refusal: str) -> None:
        self._eager = True
        if refusal not in self._launcher.refusals:
            self._launcher.refusals.add(refusal)
            log.warning(
                "The model misses the fast path: its forward pass %s, which the native replay cannot repeat. "
                "Running it eagerly, which is slower",
                refusal,
            )
