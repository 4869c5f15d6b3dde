"""An EAGLE head, which drafts from the target's own features."""

from functools import partial

from torch import Tensor

from pdspec.core.config import TreeShape
from pdspec.device.request_states import Seats
from pdspec.kernels.interface import Draws, Kernels, KvCache, Rows
from pdspec.spec.drafters.eagle.heads import Head
from pdspec.spec.tree_drafter import ModelDrafter, Verified


class EagleDrafter(ModelDrafter):
    """It absorbs after every step, whether or not it goes on to guess, since the features are gone afterwards."""

    lead = 0

    def __init__(
        self, head: Head, kv: KvCache, frontiers: Tensor, shape: TreeShape, seats: Seats, kernels: Kernels
    ) -> None:
        """`frontiers` is [pages, width]: each page's room for a hidden state, so that one crosses with the KV."""
        super().__init__(shape, seats, kernels)
        self._head = head
        self._frontiers = frontiers
        self._absorb_rows = kernels.record(partial(head.absorb, kv=kv))
        self._advance_rows = kernels.record(partial(head.advance, kv=kv))

    def absorb(self, verified: Verified, rows: int) -> Tensor:
        absorbed = self._indexing.lay_out_absorbed(
            verified.seats, verified.known, verified.accepted, verified.root_rows, rows
        )
        features = [output[absorbed.target_rows] for output in verified.outputs[1:] or verified.outputs]
        return self._absorb_rows(absorbed.rows, *features)[0][absorbed.last_rows]

    def park(self, seats: Tensor, frontier: Tensor) -> None:
        # A request's last computed page is never one from the cache, on either worker, so it is its own and it moves.
        self._frontiers[self._indexing.last_pages(seats)] = frontier

    def resume(self, seats: Tensor, rows: int) -> Tensor:
        return self._frontiers[self._indexing.last_pages(seats)]

    def _advance(self, rows: Rows, parents: Tensor) -> Tensor:
        return self._advance_rows(rows, parents)[0]

    def _rank(self, hidden: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        return self._kernels.rank(self._head.logits(hidden), draws, self.shape.topk, self._head.ids)
