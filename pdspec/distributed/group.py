"""The tensor-parallel ranks of one worker, and their collectives, which do nothing for a lone rank."""

import logging
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import Store

from pdspec.core.layout import Rank
from pdspec.distributed import objects, symmetric

log = logging.getLogger(__name__)

_T = TypeVar("_T")

# Ranks load at different speeds. Rank 0 notices a dead one at once, and the watchdog a hung step.
_TIMEOUT = timedelta(hours=1)

# Where a process group finds itself: a file on one host, and a store over several.
Meeting = str | Store


@dataclass(frozen=True)
class Group:
    rank: Rank = Rank()  # noqa: RUF009
    custom_all_reduce: symmetric.AllReduce | None = None  # for the tensors that it takes
    fallbacks: tuple[str, ...] = ()  # the names of what failed its check, and runs another way

    @classmethod
    def join(cls, rank: Rank, device: torch.device, meeting: Meeting) -> "Group":
        if rank.size > 1:
            on_gpu = device.type == "cuda"
            distributed.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=_open_store(rank, meeting),
                rank=rank.number,
                world_size=rank.size,
                timeout=_TIMEOUT,
                device_id=device if on_gpu else None,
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

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks, in place. On CPU an element's sum does not depend on the batch around it."""
        if self.custom_all_reduce and self.custom_all_reduce.takes(x):
            self.custom_all_reduce(x)
        elif self.rank.size > 2 and x.is_cpu:
            self._add_in_rank_order(x)
        elif self.rank.size > 1:
            distributed.all_reduce(x)
        return x

    def _add_in_rank_order(self, x: Tensor) -> None:
        """gloo orders an element's terms by its place in the buffer, and the order changes the rounding.

        Two ranks need none of this, since a + b is b + a exactly.
        """
        terms = x.new_empty(self.rank.size, *x.shape)
        distributed.all_gather_into_tensor(terms.view(-1), x.flatten())
        torch.add(terms[0], terms[1], out=x)
        for term in terms[2:]:
            x.add_(term)

    def all_gather(self, x: Tensor, columns: int) -> Tensor:
        """All ranks' `x`, each [tokens, shard], side by side and cut to [tokens, columns]."""
        if self.rank.size == 1:
            return x
        stacked = x.new_empty(self.rank.size, *x.shape)  # [ranks, tokens, shard]
        distributed.all_gather_into_tensor(stacked.flatten(0, 1), x)
        side_by_side = stacked.transpose(0, 1).flatten(1)  # [tokens, ranks * shard]
        return side_by_side[:, :columns].contiguous()

    def gather_objects(self, own: _T) -> list[_T]:
        """Each rank's `own`, in rank order. It waits for the device, so it is for start-up.

        `objects.dumps` lists the types that it takes.
        """
        if self.rank.size == 1:
            return [own]
        return objects.all_gather(own)

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's `x`. Ranks that chose different tokens, even once, would go on to mix different sequences."""
        if self.rank.size > 1:
            x = x.contiguous()
            distributed.broadcast(x, 0)
        return x

    def barrier(self, device: torch.device) -> None:
        """What follows on this rank's device comes after all that went before on every rank's."""
        if self.rank.size > 1:
            distributed.all_reduce(torch.zeros(1, device=device))

    def least(self, value: int, device: torch.device) -> int:
        """The minimum of all ranks' `value`."""
        if self.rank.size == 1:
            return value
        minimum = torch.tensor([value], device=device)
        distributed.all_reduce(minimum, distributed.ReduceOp.MIN)
        return int(minimum)


ALONE = Group()


def _open_store(rank: Rank, meeting: Meeting) -> Store:
    if isinstance(meeting, str):
        return distributed.FileStore(meeting, rank.size)  # type: ignore[attr-defined]
    # Until gloo has connected, it takes whoever reaches its port for a rank. So none listens until all are here.
    meeting.set(f"present/{rank.number}", "")
    meeting.wait([f"present/{number}" for number in range(rank.size)], _TIMEOUT)
    return meeting
