"""The native calls of an expert layer. Kernels, in interface.py, says what each does."""

import torch
from torch import Tensor

from pdspec import _kernels
from pdspec.kernels.experts import Router, Routes, SharedExpert
from pdspec.kernels.native.addresses import address, floats, longs
from pdspec.kernels.native.packing import PackedExperts
from pdspec.kernels.native.replay import Launcher


def route(launcher: Launcher, logits: Tensor, router: Router, slots: Tensor, page_size: int) -> Routes:
    routing = router.routing
    num_tokens = logits.shape[0]
    slots = launcher.per_token(slots)
    _require_shape("logits", logits, num_tokens, routing.experts)
    _require_shape("slots", slots, num_tokens)
    _require_shape("loads", router.loads, routing.experts)
    _require_shape("correction", router.correction, routing.experts)
    experts = launcher.empty(num_tokens, routing.top_k).view(torch.int32)
    weights = launcher.empty(num_tokens, routing.top_k)
    op = _kernels.route(
        floats(logits),
        floats(router.correction),
        routing.experts,
        routing.top_k,
        routing.groups,
        routing.top_groups,
        routing.scoring == "sigmoid",
        routing.normalize,
        routing.scale,
        longs(slots),
        page_size,
        longs(router.loads),
        address(experts, torch.int32),
        floats(weights),
    )
    return Routes(experts, launcher.run(op, weights))


def mix(launcher: Launcher, x: Tensor, routes: Routes, experts: PackedExperts, shared: SharedExpert | None) -> Tensor:
    num_tokens = x.shape[0]
    chosen, weights = map(launcher.activations, routes)
    top_k = chosen.shape[1]
    shared_output, shared_gate = (
        None if part is None else launcher.activations(part) for part in shared or (None, None)
    )
    _require_shape("activations", x, num_tokens, experts.hidden_size)
    _require_shape("routes", chosen, num_tokens, top_k)
    _require_shape("weights", weights, num_tokens, top_k)
    _require_shape("shared output", shared_output, num_tokens, experts.hidden_size)
    _require_shape("shared gate", shared_gate, num_tokens, 1)
    out = launcher.empty(num_tokens, experts.hidden_size)
    op = _kernels.experts(
        floats(x),
        experts.hidden_size,
        experts.native,
        experts.held.start,
        address(chosen, torch.int32),
        floats(weights),
        top_k,
        floats(shared_output),
        floats(shared_gate),
        floats(out),
    )
    return launcher.run(op, out)


def _require_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"an expert layer's {name} must be {list(shape)}, not {list(tensor.shape)}")
