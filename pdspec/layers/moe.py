"""A mixture of experts, in an MLP's place: a router, routed experts, and perhaps a shared one."""

from typing import NamedTuple

import torch
from torch import Tensor

from pdspec.cache.caches import LayerCache
from pdspec.core.model_config import ModelConfig
from pdspec.core.moe_config import MoeConfig, Routing
from pdspec.kernels.experts import Router, SharedExpert
from pdspec.layers.base import Borrowed, Layer, Placement, Source
from pdspec.layers.experts import ExpertStyle, RoutedExperts
from pdspec.layers.linear import ReplicatedLinear
from pdspec.layers.mlp import GatedMLP
from pdspec.quant.interface import StoredTensor

_CORRECTION = "e_score_correction_bias"


class MoeStyle(NamedTuple):
    """What differs between families: the checkpoint's names for the modules, and a few parts."""

    name: str = "mlp"
    router: str = "gate"
    router_bias: bool = False
    experts: ExpertStyle = ExpertStyle()
    shared: str = "shared_experts"
    shared_gate: str | None = None


class RouterLayer(ReplicatedLinear):
    """Every rank has all of it, and so makes the same choices."""

    router: Router
    role = "plain"

    def __init__(self, hidden_size: int, routing: Routing, bias: bool) -> None:
        super().__init__(hidden_size, routing.experts, bias)
        self.routing = routing

    def tensors(self, path: str, placement: Placement) -> dict[str, StoredTensor]:
        tensors = super().tensors(path, placement)
        if self.routing.scoring == "sigmoid":
            tensors[f"{path}.{_CORRECTION}"] = StoredTensor((self.routing.experts,))
        return tensors

    def load(self, path: str, source: Source) -> None:
        super().load(path, source)
        device = self.kernels.device
        experts = self.routing.experts
        correction = None
        if self.routing.scoring == "sigmoid":
            correction = source.checkpoint.take(f"{path}.{_CORRECTION}", experts, dtype=torch.float32).to(device)
        loads = torch.zeros(experts, dtype=torch.int64, device=device)
        self.router = Router(self.matrix, self.routing, correction, loads)


class SparseMoe(Layer):
    def __init__(self, config: ModelConfig, moe: MoeConfig, style: MoeStyle) -> None:
        super().__init__()
        self._router = self.adopt(style.router, RouterLayer(config.hidden_size, moe.routing, style.router_bias))
        self.experts = RoutedExperts(config, moe, style.experts)
        self._shared: Borrowed[GatedMLP] | None = None
        self._shared_gate: Borrowed[ReplicatedLinear] | None = None
        if moe.shared_size:
            self._shared = self.adopt(style.shared, GatedMLP(config, size=moe.shared_size, reduce=False))
        if moe.shared_size and style.shared_gate:
            gate = ReplicatedLinear(config.hidden_size, 1)
            gate.role = "plain"
            self._shared_gate = self.adopt(style.shared_gate, gate)

    def forward(self, x: Tensor, cache: LayerCache) -> Tensor:
        """One all-reduce adds up the ranks' experts, their parts of each, and their parts of the shared one."""
        routes = self.kernels.route(x, self._router.module.router, cache.batch.slots, cache.kv.page_size)
        shared = None
        if self._shared:
            gate = self._shared_gate.module(x) if self._shared_gate else None
            shared = SharedExpert(self._shared.module(x), gate)
        return self.kernels.group.all_reduce(self.kernels.experts(x, routes, self.experts.packed, shared))
