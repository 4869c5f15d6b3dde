"""Puts a runner together from loaded networks and a pool. The launch check makes several from one set of weights."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from pdspec.cache.pool import views
from pdspec.device.request_states import Seats
from pdspec.kernels.interface import Kernels, KvCache
from pdspec.layers.causal_lm import Decoder
from pdspec.runner.runner import Runner
from pdspec.runner.sizes import Sizes
from pdspec.runner.step import Step
from pdspec.spec.registry import Draft


class Assembly(NamedTuple):
    runner: Runner
    step: Step
    seats: Seats


@dataclass(frozen=True)
class Networks:
    sizes: Sizes
    target: Decoder
    draft: Draft | None
    taps: tuple[int, ...]

    def assemble(self, pool: Tensor, kernels: Kernels) -> Assembly:
        """`kernels` must be able to read the matrices that the networks hold."""
        sizes = self.sizes
        seats = Seats(sizes.config.scheduler.max_running, sizes.slots, sizes.page_size, sizes.nodes, kernels.device)
        target_kv, *draft_parts = views(pool, sizes.layout, sizes.rank)
        drafter = self.draft.drafter(draft_parts, seats, kernels) if self.draft else None
        step = Step(self.target, KvCache(target_kv, seats.page_table), self.taps, drafter, seats, kernels)
        return Assembly(Runner(step, seats, drafter, kernels.group), step, seats)
