"""Puts a runner together from loaded networks and a pool. The launch check makes several from one set of weights."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from pdspec.cache.caches import Caches, GroupedCaches
from pdspec.cache.pool import views
from pdspec.cache.recurrent import HybridCaches, state_cache
from pdspec.core.model_config import ModelConfig
from pdspec.device.mrope import Mrope, Positions
from pdspec.device.request_states import RequestStates
from pdspec.kernels.interface import Kernels, KvCache
from pdspec.layers.attention import Attention
from pdspec.layers.base import Network
from pdspec.layers.delta_net import GatedDeltaNet
from pdspec.runner.images import ImageUploader
from pdspec.runner.runner import Runner
from pdspec.runner.sizes import Sizes
from pdspec.runner.step import Step


class Assembly(NamedTuple):
    runner: Runner
    step: Step
    states: RequestStates


@dataclass(frozen=True)
class Networks:
    sizes: Sizes
    aux_layers: tuple[int, ...]

    def assemble(self, pool: Tensor, kernels: Kernels) -> Assembly:
        """`kernels` must be able to read the matrices that the networks hold."""
        sizes = self.sizes
        max_running = sizes.config.scheduler.max_running
        states = RequestStates(
            max_running, sizes.slots, sizes.page_size, sizes.nodes, kernels.device, sizes.tables.count, len(pool)
        )
        names = [part.name for part in sizes.layout.parts]
        parts = dict(zip(names, views(pool, sizes.layout, sizes.rank), strict=True))

        tower = sizes.tower
        positions = Positions(len(states.lengths), kernels.device) if tower and tower.has_mrope else None

        drafter = None
        if draft := sizes.draft:
            draft_mrope = _mrope(positions, draft.network, draft.config)
            draft_caches = Caches(KvCache(parts["draft"], states.page_table), kernels, draft_mrope)
            stored = parts["last_hidden"][:, 0] if draft.stored_size else None
            drafter = draft.drafter(draft_caches, stored, states, kernels)

        caches = self._target_caches(
            pool, parts["target"], states, kernels, _mrope(positions, sizes.model, sizes.target)
        )
        step = Step(sizes.model, caches, self.aux_layers, drafter, states, kernels)
        images = ImageUploader(tower.feature_size if tower else 0, kernels.activation_dtype(sizes.dtype), kernels)
        return Assembly(Runner(step, states, drafter, kernels.group, images, positions), step, states)

    def _target_caches(
        self, pool: Tensor, kv: Tensor, states: RequestStates, kernels: Kernels, mrope: Mrope | None
    ) -> Caches:
        sizes = self.sizes
        if not sizes.state:
            return GroupedCaches(kv, sizes.tables, states, kernels, mrope)
        cache = state_cache(pool, sizes.state, sizes.rank, len(states.lengths))
        weights = [module.weights for module in sizes.model.modules() if isinstance(module, GatedDeltaNet)]
        return HybridCaches(kv, sizes.tables, states, kernels, cache, weights, mrope)


def _mrope(positions: Positions | None, network: Network, config: ModelConfig) -> Mrope | None:
    if not positions:
        return None
    tables = {module.rope_table for module in network.modules() if isinstance(module, Attention)}
    if config.rope.mrope_section and len(tables) == 1:
        return Mrope(positions, tables.pop(), config.rope.axes(config.head_dim))
    return Mrope(positions)
