"""Stops a recording at the first thing that its replay would leave out or get wrong.

A replay repeats only native kernels, on the first rows of fixed buffers. So a recorded function may call kernels, and
may take views that keep one row for each token. It may not compute with PyTorch, read values, or read the token count.
The buffers hold garbage during a recording, so each of those is stopped before it runs.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# These do not reach the dispatcher.
_VALUE_READS = {
    Tensor.tolist,
    Tensor.numpy,
    Tensor.data_ptr,
    Tensor.untyped_storage,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__repr__,
}
_COUNT_READS = {Tensor.__len__, Tensor.numel, torch.numel, Tensor.nbytes.__get__}  # type: ignore[attr-defined]
_SHAPE_READS = {Tensor.size, Tensor.shape.__get__}  # type: ignore[attr-defined]
_READS_COUNT = "reads the number of tokens"

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent)


class NotReplayableError(Exception):
    pass


class Guard:
    """Watches one recording."""

    def __init__(self) -> None:
        self.refusal: str | None = None  # kept here, since the function may catch the exception
        self.paused = False
        self._per_token: set[int] = set()  # the addresses of storages

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Ends its block early on a refusal."""
        with contextlib.suppress(NotReplayableError), _Reads(self), _Operations(self):
            yield

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """For a kernel's own use of PyTorch, and the guard's."""
        was_paused = self.paused
        self.paused = True
        try:
            yield
        finally:
            self.paused = was_paused

    def track(self, buffer: Tensor) -> None:
        """Notes that `buffer` has one row for each token."""
        self._per_token.add(buffer.untyped_storage().data_ptr())

    def is_per_token(self, tensor: Tensor) -> bool:
        with self.pause():
            return tensor.untyped_storage().data_ptr() in self._per_token

    def refuse(self, action: str) -> NoReturn:
        """`action` completes the sentence "The forward pass ..."."""
        self.refusal = self.refusal or f"{action} at {_caller()}"
        raise NotReplayableError(self.refusal)


class _Operations(TorchDispatchMode):
    def __init__(self, guard: Guard) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._guard = guard

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation imports PyTorch's compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        guard = self._guard
        kwargs = kwargs or {}
        if guard.paused:
            return op(*args, **kwargs)

        call = f"calls torch's {op.overloadpacket.__name__}"
        if op is torch.ops.aten.lift_fresh.default:  # a view in name only
            guard.refuse("makes a new tensor")
        takes_other_tensors = any(isinstance(each, Tensor) for each in (*args[1:], *kwargs.values()))
        if not op.is_view or takes_other_tensors:
            guard.refuse(call)

        with guard.pause():
            source = args[0]
            result = op(*args, **kwargs)
            for view in [result] if isinstance(result, Tensor) else result:
                # Some views, such as reshape and to, copy when they must.
                if view.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
                    guard.refuse(call)
                keeps_rows = view.shape[:1] == source.shape[:1] and view.stride()[:1] == source.stride()[:1]
                if guard.is_per_token(source) and not keeps_rows:
                    guard.refuse(f"{call} across tokens")
        return result


class _Reads(TorchFunctionMode):
    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        guard = self._guard
        kwargs = kwargs or {}
        if guard.paused:
            return func(*args, **kwargs)

        if func in _VALUE_READS:
            guard.refuse(f"calls torch's {func.__name__}")
        if func in _COUNT_READS and guard.is_per_token(args[0]):
            guard.refuse(_READS_COUNT)
        if func in _SHAPE_READS and guard.is_per_token(args[0]):
            shape = _Shape(args[0].shape)
            shape.guard = guard
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            return shape if dim is None else shape[dim]
        return func(*args, **kwargs)


class _Shape(tuple[int, ...]):
    """The shape of a tensor with one row for each token. All but its first size may be read."""

    guard: Guard

    def __getitem__(self, index: Any) -> Any:
        dims = range(len(self))[index]
        if dims == 0 or (isinstance(dims, range) and 0 in dims):
            self.guard.refuse(_READS_COUNT)
        return super().__getitem__(index)

    def __iter__(self) -> NoReturn:
        self.guard.refuse(_READS_COUNT)

    def numel(self) -> NoReturn:
        self.guard.refuse(_READS_COUNT)


def _caller() -> str:
    """The innermost line on the stack that is neither PyTorch's nor this package's."""
    for frame, line in traceback.walk_stack(None):
        file = Path(frame.f_code.co_filename)
        if not any(file.is_relative_to(library) for library in _LIBRARIES):
            return f"{file.name}:{line}"
    return "an unknown line"
