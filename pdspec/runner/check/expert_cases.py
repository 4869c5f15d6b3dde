"""Cases for an expert layer: the routes, and the sum over a token's experts."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pdspec.kernels.experts import Experts, ExpertWeights, Router, Routes, SharedExpert
from pdspec.kernels.quantized import Quantized, Weight
from pdspec.layers.base import MatrixShape
from pdspec.layers.experts import ExpertsShape
from pdspec.runner.check.made_up import coarsen, made_up_matrix
from pdspec.runner.check.trial import Comparison, Trial, error_of, largest_difference, on_host

# Made-up experts, their rows and their tokens repeat, so that the reference has little to do at any size.
_KINDS = 5
_ROWS = 61
_TOKENS = 37
_LIGHT_SIZE = 128  # the light check keeps this much of an expert's intermediate size, and its ragged edge
_TOKENS_EACH = (6, 40, 150)  # for an expert, on average. Kernels choose their tiles by it

# A token is at a near-tie if noise of this size in its logits changes its experts in any of these tries.
_NOISE = 1e-3
_TRIES = 24

# Shares of a token's largest magnitude. No input can be chosen so that eight bits hold the gate's results exactly.
_ROUNDED_TOLERANCES = {"int8": 2**-4, "fp8": 2**-3}


def route(trial: Trial) -> Iterator[Comparison]:
    page_size = trial.sizes.page_size
    dtype = trial.sizes.dtype
    for routing, shape in trial.sizes.routers():
        weight = trial.normal(routing.experts, shape.inputs, scale=shape.inputs**-0.5, dtype=dtype)
        bias = trial.normal(routing.experts, scale=0.5, dtype=dtype) if shape.bias else None
        correction = None
        if routing.scoring == "sigmoid":
            correction = trial.normal(routing.experts, scale=0.1, dtype=torch.float32)
        theirs = Router(trial.reference.pack(weight, bias), routing, correction, torch.arange(routing.experts))
        ours = Router(trial.kernels.pack(weight, bias), routing, *trial.on_device((correction, theirs.loads)))
        tokens = _clear_of_ties(trial, trial.normal(_TOKENS, shape.inputs), theirs)

        for count in (1, 31, 700) if trial.thorough else (1, 31):
            x = tokens[torch.arange(count) % len(tokens)]
            slots = trial.integers(0, 3 * page_size, count)  # a third are in the padding page
            actual = on_host(trial.kernels.route(trial.on_device(x), ours, trial.on_device(slots), page_size))
            expected = trial.reference.route(x, theirs, slots, page_size)
            largest = expected.weights.amax(1, keepdim=True)
            error = error_of(
                (actual.experts, actual.weights / largest, ours.loads),
                (expected.experts, expected.weights / largest, theirs.loads),
            )
            yield Comparison(f"{count} tokens to {routing.top_k} of {routing.experts} experts", error)

        # A padding token may hold anything, and its experts become addresses.
        x = torch.tensor([[math.nan], [math.inf]], dtype=trial.activations).repeat(1, shape.inputs)
        slots = torch.zeros(len(x), dtype=torch.int64)
        chosen = trial.kernels.route(trial.on_device(x), ours, trial.on_device(slots), page_size).experts.tolist()
        is_sound = all(len(set(own) & set(range(routing.experts))) == routing.top_k for own in chosen)
        yield Comparison("tokens that are not finite", 0.0 if is_sound else math.inf)


def _clear_of_ties(trial: Trial, x: Tensor, router: Router) -> Tensor:
    """The tokens of `x` whose experts no rounding can change."""
    logits = trial.reference.linear(x.float(), router.matrix)
    noisy = (logits + trial.normal(_TRIES, *logits.shape, scale=_NOISE, dtype=torch.float32)).flatten(0, 1)
    of_logits = dataclasses.replace(router, matrix=trial.reference.pack(torch.eye(router.routing.experts)))
    uncounted = torch.zeros(len(noisy), dtype=torch.int64)
    chosen = trial.reference.route(noisy, of_logits, uncounted, 1).experts.view(_TRIES, len(x), -1)
    return x[(chosen == chosen[0]).all(2).all(0)]


def experts(trial: Trial) -> Iterator[Comparison]:
    top_k = max((routing.top_k for routing, _ in trial.sizes.routers()), default=0)
    for shape in trial.sizes.experts():
        yield from _compare_experts(trial, shape if trial.thorough else _lightened(shape, top_k), top_k)


def _lightened(shape: ExpertsShape, top_k: int) -> ExpertsShape:
    size = min(shape.down.inputs, _LIGHT_SIZE + shape.down.inputs % _LIGHT_SIZE)
    return ExpertsShape(shape.held[: top_k + 1], shape.gate_up._replace(outputs=size), shape.down._replace(inputs=size))


def made_up_layer(trial: Trial, shape: ExpertsShape) -> tuple[Experts, list[ExpertWeights]]:
    """Experts that the kernels packed, and the few kinds that they repeat in turn, by their numbers."""
    assert shape.gate_up.gate
    kinds = [_made_up_expert(trial, shape, kind) for kind in range(min(_KINDS, len(shape.held)))]
    on_device = [trial.on_device(kind) for kind in kinds]
    weights = (_repeated(trial, on_device[number % len(kinds)], shape) for number in shape.held)
    return trial.kernels.pack_experts(weights, shape.held, shape.gate_up.gate), kinds


def _compare_experts(trial: Trial, shape: ExpertsShape, top_k: int) -> Iterator[Comparison]:
    held = shape.held
    packed, kinds = made_up_layer(trial, shape)
    hidden_size = shape.down.outputs
    x = coarsen(trial.normal(_TOKENS, hidden_size, scale=2))  # some tokens are large enough to meet a clamp
    routes = _made_up_routes(trial, held, top_k)
    routed = torch.zeros(_TOKENS, hidden_size)
    is_held = (routes.experts >= held.start) & (routes.experts < held.stop)
    for index, kind in enumerate(kinds):
        is_chosen = is_held & (routes.experts % len(kinds) == index)
        routed += _output(trial, x, kind, shape) * (routes.weights * is_chosen).sum(1, keepdim=True)

    name = f"{len(held)} experts of {shape.down.inputs} x {hidden_size}"
    if shape.down.form:
        name += f" ({shape.down.form})"
    first = Routes(routes.experts[:1], routes.weights[:1])
    actual = trial.kernels.experts(trial.on_device(x[:1]), trial.on_device(first), packed)
    yield Comparison(f"1 token by {name}", _error(trial, shape, actual, routed[:1]))

    repeats = [1, 1]
    if trial.thorough:
        repeats += [math.ceil(each * len(held) / (top_k * _TOKENS)) for each in _TOKENS_EACH]
    for case, count in enumerate(repeats):
        shared = SharedExpert(trial.normal(_TOKENS, hidden_size), trial.normal(_TOKENS, 1) if case % 2 else None)
        expected = routed + shared.output * (1 if shared.gate is None else shared.gate.float().sigmoid())
        actual = _run_copies(trial, count, x, routes, packed, shared)
        copies = actual.view(count, _TOKENS, hidden_size)
        error = max(_error(trial, shape, extreme, expected) for extreme in (copies.amin(0), copies.amax(0)))
        yield Comparison(f"{count * _TOKENS} tokens by {name}, and a shared one", error)


def _run_copies(trial: Trial, count: int, x: Tensor, routes: Routes, packed: Experts, shared: SharedExpert) -> Tensor:
    """The kernel's result for `count` copies of the tokens, on its device."""

    def copies(tensor: Tensor) -> Tensor:
        return tensor.to(trial.kernels.device).repeat(count, 1)

    shared = SharedExpert(copies(shared.output), None if shared.gate is None else copies(shared.gate))
    return trial.kernels.experts(copies(x), Routes(*map(copies, routes)), packed, shared)


def _made_up_routes(trial: Trial, held: range, top_k: int) -> Routes:
    """Among the held experts and some of other ranks, on both sides. The first token has the last that is held."""
    on_offer = torch.arange(max(held.start - 2, 0), held.stop + max(top_k - len(held), 2))
    merits = trial.normal(_TOKENS, len(on_offer), dtype=torch.float32)
    merits[0, on_offer == held[-1]] = math.inf
    chosen = on_offer[merits.topk(top_k).indices].sort(1).values
    return Routes(chosen.int(), trial.integers(8, 24, _TOKENS, top_k) / 16)


def _made_up_expert(trial: Trial, shape: ExpertsShape, kind: int) -> ExpertWeights:
    """Only its different rows."""
    gate_up, gate_up_bias = _made_up_rows(trial, shape.gate_up, 2 * _ROWS, seed=kind)
    down, down_bias = _made_up_rows(trial, shape.down, _ROWS, seed=_KINDS + kind)
    return ExpertWeights(gate_up, down, gate_up_bias, down_bias)


def _made_up_rows(trial: Trial, shape: MatrixShape, rows: int, seed: int) -> tuple[Weight, Tensor | None]:
    dtype = trial.sizes.dtype
    form = shape.form
    bias = trial.normal(rows, dtype=dtype) if shape.bias else None
    if not form:
        return trial.normal(rows, shape.inputs, scale=shape.inputs**-0.5, dtype=dtype), bias
    # Reordered experts differ in how many columns they store.
    columns = shape.inputs + form.group_size * (seed % 3) if form.reordered else shape.inputs
    weight = made_up_matrix(form, rows, columns, dtype, seed)
    if weight.order is not None:
        weight = dataclasses.replace(weight, order=weight.order % shape.inputs)
    return weight, bias


def _repeated(trial: Trial, expert: ExpertWeights, shape: ExpertsShape) -> ExpertWeights:
    """At its full size."""

    def rows_of(weight: Weight, rows: Tensor) -> Weight:
        return weight.rows(rows) if isinstance(weight, Quantized) else weight[rows]

    gate_rows = trial.on_device(_repeats(shape.gate_up))
    gate_up_rows = torch.cat([gate_rows, _ROWS + gate_rows])
    down_rows = trial.on_device(_repeats(shape.down))
    return ExpertWeights(
        rows_of(expert.gate_up, gate_up_rows),
        rows_of(expert.down, down_rows),
        None if expert.gate_up_bias is None else expert.gate_up_bias[gate_up_rows],
        None if expert.down_bias is None else expert.down_bias[down_rows],
    )


def _output(trial: Trial, x: Tensor, expert: ExpertWeights, shape: ExpertsShape) -> Tensor:
    """[tokens, hidden_size]: what the reference gives for the expert at its full size."""
    reference = trial.reference
    gated = reference.linear(x.float(), reference.pack(expert.gate_up, expert.gate_up_bias, shape.gate_up.gate))
    output = reference.linear(gated[:, _repeats(shape.gate_up)], reference.pack(expert.down, expert.down_bias))
    return output[:, _repeats(shape.down)]


def _repeats(shape: MatrixShape) -> Tensor:
    """Which of the different rows each output has."""
    return torch.arange(shape.outputs) % _ROWS


def _error(trial: Trial, shape: ExpertsShape, actual: Tensor, expected: Tensor) -> float:
    form = shape.down.form
    rounded_to = trial.kernels.activation_format(form, trial.sizes.dtype) if form else ""
    if not rounded_to or actual.shape != expected.shape:
        return error_of(actual, expected)
    scale = expected.abs().amax(1, keepdim=True).clamp(min=1)
    return largest_difference(actual.cpu() / scale, expected / scale) / _ROUNDED_TOLERANCES[rounded_to]
