"""What each rank of a worker would hold, in any layout, from configs alone."""

import dataclasses
from dataclasses import dataclass

from pdspec.core.config import EngineConfig
from pdspec.core.layout import Rank
from pdspec.kernels.reference import ReferenceKernels
from pdspec.layers.attention import require_heads
from pdspec.loader import hub
from pdspec.quant.skip_list import SkipList
from pdspec.runner.sizes import Sizes


@dataclass(frozen=True)
class RankPlan:
    weight_bytes: int
    page_bytes: int
    state_pages: int  # this and the next are as in PageTables
    reserve: int


class Planner:
    def __init__(self, config: EngineConfig) -> None:
        sizes = Sizes.read(config, ReferenceKernels("meta"))
        sources = [config.model]
        if draft := sizes.config.speculation.draft:
            sources.append(draft.source)
        placements = {
            network: dataclasses.replace(placement, skip_list=SkipList(hub.read_config(source)))
            for (network, placement), source in zip(sizes.placements.items(), sources, strict=True)
        }
        self.sizes = dataclasses.replace(sizes, placements=placements)

    def ranks(self, tp_size: int, ep_size: int) -> list[RankPlan]:
        """Refuses a layout that the networks cannot be cut to."""
        for network in self.sizes.networks:
            require_heads(network, tp_size)
        return [self._rank(Rank(number, tp_size), ep_size) for number in range(tp_size)]

    def prompt_pages(self, num_tokens: int) -> int:
        """How many of a prompt's pages a decode rank reads, if it has none of them cached."""
        return sum(len(kind.regions(num_tokens, self.sizes.page_size)) for kind in self.sizes.tables.kinds)

    def _rank(self, rank: Rank, ep_size: int) -> RankPlan:
        placements = {
            network: dataclasses.replace(placement, rank=rank, ep_size=ep_size)
            for network, placement in self.sizes.placements.items()
        }
        sizes = dataclasses.replace(self.sizes, placements=placements).on_rank(rank)
        return RankPlan(sizes.weight_bytes, sizes.page_bytes, sizes.tables.state_pages, sizes.tables.reserve)
