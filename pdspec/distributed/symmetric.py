"""An all-reduce through PyTorch's symmetric memory, where each GPU reads its peers' buffers over NVLink.

For the small tensors of a decode step it has less latency than NCCL, and a CUDA graph can hold it.
It is used only after it has given NCCL's sums on every rank, both eagerly and from a graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from pdspec.distributed import objects

MAX_BYTES = 8 << 20  # 512 tokens of a 70B model. Larger sums are bound by bandwidth, which NCCL uses well.
# Up to here each rank sums everything. Above, it sums a share and reads the rest.
_ONE_SHOT_BYTES = 256 << 10
_ALIGNMENT = 16

# PyTorch has kernels for these alone.
_DTYPES = (torch.bfloat16, torch.float32)
_WORLD_SIZES = (2, 4, 8)

_CHECKED_BYTES = (_ALIGNMENT, _ONE_SHOT_BYTES, _ONE_SHOT_BYTES + _ALIGNMENT, MAX_BYTES)
_LARGEST_TERM = 15  # the check sums small integers, which bfloat16 adds exactly in any order

_T = TypeVar("_T")


class UnsupportedError(Exception):
    """These GPUs, or this build of PyTorch, cannot do it. Raised on every rank."""


class CheckError(Exception):
    """It should work here, but did not on some rank. Raised on every rank."""


class AllReduce:
    def __init__(self, buffer: Tensor, group_name: str) -> None:
        self._buffers = {dtype: buffer.view(dtype) for dtype in _DTYPES}
        self._group_name = group_name

    def takes(self, x: Tensor) -> bool:
        """Ranks run the same code on the same shapes, so they all decide alike."""
        aligned = x.is_contiguous() and x.storage_offset() == 0 and x.nbytes % _ALIGNMENT == 0
        return aligned and x.dtype in _DTYPES and 0 < x.nbytes <= MAX_BYTES

    def __call__(self, x: Tensor) -> None:
        """In place. Each kernel ends with a barrier among the ranks, so the next call may write the buffer."""
        flat = x.view(-1)
        staged = self._buffers[x.dtype][: len(flat)]
        if x.nbytes <= _ONE_SHOT_BYTES:
            torch.ops.symm_mem.one_shot_all_reduce_copy_out(staged, flat, "sum", self._group_name, flat)
        else:
            staged.copy_(flat)
            torch.ops.symm_mem.two_shot_all_reduce_out(staged, "sum", self._group_name, flat)


def open_all_reduce(device: torch.device) -> AllReduce:
    """All ranks call this together."""
    ranks = distributed.get_world_size()
    if ranks not in _WORLD_SIZES:
        raise UnsupportedError(f"symmetric memory has no kernel for {ranks} ranks")
    assert distributed.group.WORLD
    group_name = distributed.group.WORLD.group_name
    buffer = _on_all_ranks(partial(_allocate, device), UnsupportedError)
    _on_all_ranks(partial(_connect, buffer, group_name), UnsupportedError)
    all_reduce = AllReduce(buffer, group_name)
    for dtype in _DTYPES:
        for size in _CHECKED_BYTES:
            _check(all_reduce, torch.zeros(size // dtype.itemsize, dtype=dtype, device=device))
    return all_reduce


def _check(all_reduce: AllReduce, x: Tensor) -> None:
    """Each round has new terms, so that a stale read of a peer's buffer shows."""
    generator = torch.Generator(x.device).manual_seed(distributed.get_rank())

    def compare(how: str, run: Callable[[], None]) -> None:
        x.random_(-_LARGEST_TERM, _LARGEST_TERM + 1, generator=generator)
        expected = x.clone()
        distributed.all_reduce(expected)

        def run_and_compare() -> None:
            run()
            if not torch.equal(x, expected):
                raise ArithmeticError(f"{how}, the sum of {x.nbytes} bytes of {x.dtype} is not NCCL's")

        _on_all_ranks(run_and_compare, CheckError)

    eager = partial(all_reduce, x)
    compare("run eagerly", eager)
    replay = _on_all_ranks(partial(_capture, eager), CheckError)
    for _ in range(2):
        compare("run from a graph", replay)


def _on_all_ranks(action: Callable[[], _T], error_type: type[Exception]) -> _T:
    """If `action` fails on any rank, all raise. Otherwise the others would wait for that rank in their next step."""
    problem = None
    try:
        result = action()
    except Exception as error:  # a private part of PyTorch, over the driver: it raises many unrelated types
        first_line = str(error).partition("\n")[0]
        problem = f"on rank {distributed.get_rank()}, {first_line or type(error).__name__}"
    for reported in objects.all_gather(problem):
        if reported:
            raise error_type(reported)
    return result


def _allocate(device: torch.device) -> Tensor:
    from torch._C._autograd import DeviceType
    from torch._C._distributed_c10d import _SymmetricMemory
    from torch.distributed import _symmetric_memory

    if not _SymmetricMemory.has_multicast_support(DeviceType.CUDA, device.index):
        raise UnsupportedError("the GPU has no NVLink multicast")
    return _symmetric_memory.empty(MAX_BYTES // 2, dtype=torch.bfloat16, device=device)


def _connect(buffer: Tensor, group_name: Any) -> None:
    """Multicast is the sign of an NVLink switch. The kernels' barriers are atomics on a peer, which PCIe may lack."""
    from torch.distributed import _symmetric_memory

    if not _symmetric_memory.rendezvous(buffer, group_name).multicast_ptr:
        raise UnsupportedError("the GPUs share no NVLink switch")


def _capture(function: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    # Thread-local, since NCCL's watchdog thread polls events meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        function()
    return graph.replay
