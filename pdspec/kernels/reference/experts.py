"""Routing, and the sum over a token's experts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.core.moe_config import Routing
from pdspec.kernels.experts import Experts, Router, Routes, SharedExpert
from pdspec.kernels.matrix import Matrix


@dataclass(frozen=True)
class ExpertMatrices(Experts):
    gate_up: tuple[Matrix, ...]
    down: tuple[Matrix, ...]


def route(x: Tensor, router: Router, is_counted: Tensor) -> Routes:
    routing = router.routing
    bias = router.matrix.bias
    logits = functional.linear(x.float(), router.matrix.data.float(), None if bias is None else bias.float())
    if routing.scoring == "softmax":
        scores = logits.softmax(1)
        merits = logits  # in the scores' order, without their underflow
    else:
        scores = logits.sigmoid()
        merits = scores if router.correction is None else scores + router.correction
    if routing.is_grouped:
        merits = _within_best_groups(merits, routing)

    experts = _best(merits, routing.top_k).sort(1).values  # [tokens, top_k]
    weights = scores.gather(1, experts)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    router.loads.index_add_(0, experts.flatten(), is_counted.long().repeat_interleave(routing.top_k))
    return Routes(experts.int(), weights * routing.scale)


def mix(
    x: Tensor,
    routes: Routes,
    experts: ExpertMatrices,
    shared: SharedExpert | None,
    linear: Callable[[Tensor, Matrix], Tensor],
) -> Tensor:
    """Every expert multiplies every token, so that no shape depends on the routes."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for number, gate_up, down in zip(experts.held, experts.gate_up, experts.down, strict=True):
        is_chosen = routes.experts == number
        weights = (routes.weights * is_chosen).sum(1, keepdim=True)
        output = linear(linear(x, gate_up), down)
        total += torch.where(is_chosen.any(1, keepdim=True), output * weights, 0)
    if shared:
        total += shared.output if shared.gate is None else shared.output * shared.gate.float().sigmoid()
    return total.to(x.dtype)


def _within_best_groups(merits: Tensor, routing: Routing) -> Tensor:
    """A group is judged by its best expert under softmax, and by the sum of its best two under sigmoid."""
    by_group = merits.view(len(merits), routing.groups, routing.group_size)
    group_merits = by_group.topk(1 if routing.scoring == "softmax" else 2).values.sum(2)
    is_kept = torch.zeros_like(group_merits, dtype=torch.bool)
    is_kept.scatter_(1, _best(group_merits, routing.top_groups), True)
    return by_group.masked_fill(~is_kept[:, :, None], -torch.inf).flatten(1)


def _best(merits: Tensor, count: int) -> Tensor:
    """Ties go to the lower column."""
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count]
