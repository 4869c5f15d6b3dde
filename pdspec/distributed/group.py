"""The tensor-parallel ranks of one worker, and the collectives between them. Each does nothing for a lone rank."""

import logging
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from pdspec.core.layout import Rank
from pdspec.distributed import symmetric

log = logging.getLogger(__name__)

_T = TypeVar("_T")

# Ranks load at different speeds. A dead one is noticed at once by other means, and a hung step by the watchdog.
_PATIENCE = timedelta(hours=1)


@dataclass(frozen=True)
class Group:
    rank: Rank = Rank()  # noqa: RUF009
    all_reduce: symmetric.AllReduce | None = None  # for the tensors that it takes; the process group sums the rest
    fallbacks: tuple[str, ...] = ()  # the names of what failed its check, and runs another way

    @classmethod
    def join(cls, rank: Rank, device: torch.device, meeting_file: str) -> "Group":
        if rank.size > 1:
            distributed.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=distributed.FileStore(meeting_file, rank.size),  # type: ignore[attr-defined]
                rank=rank.number,
                world_size=rank.size,
                timeout=_PATIENCE,
                device_id=device if device.type == "cuda" else None,
            )
        return cls(rank)

    def with_symmetric_memory(self, device: torch.device) -> "Group":
        """Adds the symmetric-memory all-reduce, if it passes its check on all ranks. All call this together."""
        if self.rank.size == 1:
            return self
        try:
            all_reduce = symmetric.open_all_reduce(device)
        except symmetric.UnsupportedError as reason:
            log.info("All-reduces use NCCL, as %s", reason)
            return self
        except symmetric.CheckError as reason:
            log.warning("All-reduces fall back to NCCL, as symmetric memory failed its check: %s", reason)
            return Group(self.rank, fallbacks=("all_reduce",))
        log.info("All-reduces of up to %d MiB use symmetric memory", symmetric.MAX_BYTES >> 20)
        return Group(self.rank, all_reduce)

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.all_reduce and self.all_reduce.takes(x):
            self.all_reduce(x)
        elif self.rank.size > 1:
            distributed.all_reduce(x)
        return x

    def gather(self, x: Tensor, columns: int) -> Tensor:
        """The first `columns` of all ranks' `x` side by side."""
        if self.rank.size == 1:
            return x
        stacked = x.new_empty(self.rank.size, *x.shape)
        distributed.all_gather_into_tensor(stacked.flatten(0, 1), x)
        return stacked.transpose(0, 1).flatten(1)[:, :columns].contiguous()

    def gather_objects(self, own: _T) -> list[_T]:
        """Each rank's `own`, in rank order. It waits for the device, so it is for start-up."""
        if self.rank.size == 1:
            return [own]
        gathered: list[Any] = [None] * self.rank.size
        distributed.all_gather_object(gathered, own)
        return gathered

    def agree(self, x: Tensor) -> Tensor:
        """Rank 0's `x`. Ranks that chose different tokens, even once, would go on to mix different sequences."""
        if self.rank.size > 1:
            distributed.broadcast(x := x.contiguous(), 0)
        return x

    def fence(self, device: torch.device) -> None:
        """What follows on this rank's device comes after all that went before on every rank's."""
        if self.rank.size > 1:
            distributed.all_reduce(torch.zeros(1, device=device))

    def least(self, value: int, device: torch.device) -> int:
        if self.rank.size == 1:
            return value
        distributed.all_reduce(held := torch.tensor([value], device=device), distributed.ReduceOp.MIN)
        return int(held)


ALONE = Group()
