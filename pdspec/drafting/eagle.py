"""An EAGLE head, which drafts from the target's own features."""

from functools import partial

from torch import Tensor

from pdspec.core.config import TreeShape
from pdspec.drafting.model import ModelDrafter, Verified
from pdspec.kernels.interface import Kernels, KvCache, Rows
from pdspec.kernels.seats import Seats
from pdspec.models.eagle import Head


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
        state, (path, depth) = self._seats, verified.accepted
        counts = verified.known + depth
        run = state.spread(verified.seats, counts, rows)
        positions = (state.lengths[run.seats] - counts[run.owners] + run.offsets).clamp(min=0)
        # Counted from the root: known rows lie before it in order, and accepted guesses wherever their nodes were.
        past_root = run.offsets + 1 - verified.known[run.owners]
        target_rows = verified.root_rows[run.owners] + past_root.clamp(max=0) + path[run.owners, past_root.clamp(min=0)]
        features = [output[target_rows] for output in verified.outputs[1:] or verified.outputs]
        draft_rows = state.causal_rows(run, state.tokens[run.seats, positions + 1], positions)
        return self._absorb_rows(draft_rows, *features)[0][run.starts + counts - 1]

    def park(self, seats: Tensor, frontier: Tensor) -> None:
        self._frontiers[self._last_pages(seats)] = frontier

    def resume(self, seats: Tensor, rows: int) -> Tensor:
        return self._frontiers[self._last_pages(seats)]

    def _advance(self, rows: Rows, parents: Tensor) -> Tensor:
        return self._advance_rows(rows, parents)[0]

    def _rank(self, hidden: Tensor, seats: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        draws = self._seats.draws(seats, positions)
        return self._kernels.rank(self._head.logits(hidden), draws, self.shape.topk, self._head.ids)

    def _last_pages(self, seats: Tensor) -> Tensor:
        # A request's last computed page is never one from the cache, on either worker, so it is its own and it moves.
        state = self._seats
        return state.page_table[seats, (state.lengths[seats] - 1).clamp(min=0) // state.page_size]
