"""The tensor-parallel ranks of one worker, and the collectives between them. Each does nothing for a lone rank."""

from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from pdspec.core.layout import Rank

# Ranks load at different speeds. A dead one is noticed at once by other means, and a hung step by the watchdog.
_PATIENCE = timedelta(hours=1)


@dataclass(frozen=True)
class Group:
    rank: Rank = Rank()  # noqa: RUF009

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

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.rank.size > 1:
            distributed.all_reduce(x)
        return x

    def gather(self, x: Tensor, columns: int) -> Tensor:
        """The first `columns` of all ranks' `x` side by side."""
        if self.rank.size == 1:
            return x
        stacked = x.new_empty(self.rank.size, *x.shape)
        distributed.all_gather_into_tensor(stacked.flatten(0, 1), x)
        return stacked.transpose(0, 1).flatten(1)[:, :columns].contiguous()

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
