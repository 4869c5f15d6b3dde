"""A smaller model of the same vocabulary, with its own KV in the target's pages."""

from functools import partial

import torch
from torch import Tensor

from pdspec.core.config import TreeShape
from pdspec.device.request_states import Seats
from pdspec.kernels.interface import Draws, Kernels, KvCache, Rows
from pdspec.layers.causal_lm import Decoder
from pdspec.spec.tree_drafter import ModelDrafter, Verified


class StandaloneDrafter(ModelDrafter):
    lead = 1  # it reads the newest token at once, which the target does only in its next step

    def __init__(
        self, network: Decoder, kv: KvCache, target_vocab: int, shape: TreeShape, seats: Seats, kernels: Kernels
    ) -> None:
        super().__init__(shape, seats, kernels)
        self._network = network
        self._forward = kernels.record(partial(network.forward, kv=kv))
        self._absorbed = torch.zeros_like(seats.lengths)
        # Models of one family often pad one vocabulary to different sizes.
        self._vocab = min(target_vocab, network.config.vocab_size)

    def seat(self, seat: int, absorbed: int) -> None:
        self._absorbed[seat].fill_(absorbed)

    def absorb(self, verified: Verified, rows: int) -> Tensor:
        return self._catch_up(verified.seats, verified.absorbs, rows)

    def resume(self, seats: Tensor, rows: int) -> Tensor:
        return self._catch_up(seats, seats != self._seats.sink, rows)

    def _catch_up(self, seats: Tensor, wanted: Tensor, rows: int) -> Tensor:
        """It needs nothing of the target but tokens, so it can lag for as long as its guesses would not pay."""
        state, absorbed = self._seats, self._absorbed[seats]
        counts = (state.lengths[seats] + self.lead - absorbed) * wanted
        run = state.spread(seats, counts, rows)
        positions = self._absorbed[run.seats] + run.offsets
        self._absorbed[seats] = absorbed + counts
        hidden = self._run(state.causal_rows(run, state.tokens[run.seats, positions], positions))
        return hidden[(run.starts + counts - 1).clamp(min=0)]

    def _advance(self, rows: Rows, parents: Tensor) -> Tensor:
        return self._run(rows)

    def _rank(self, hidden: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        logits = self._network.logits(hidden)[:, : self._vocab].contiguous()
        return self._kernels.rank(logits, draws, self.shape.topk)

    def _run(self, rows: Rows) -> Tensor:
        hidden: Tensor = self._forward(rows._replace(tokens=rows.tokens.clamp(max=self._vocab - 1)))[0]
        return hidden
