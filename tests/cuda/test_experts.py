"""Routing and experts in the Triton kernels, against the reference."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from pdspec.core.moe_config import Routing
from pdspec.kernels.experts import ExpertWeights, Router, Routes, SharedExpert
from pdspec.kernels.reference import ReferenceKernels
from pdspec.loader.checkpoint import open_weights
from pdspec.runner.check import Sizes, check_kernels
from pdspec.runner.check import kernels as checked
from pdspec.runner.check.made_up import coarsen, made_up_matrix
from tests.conformance import cases
from tests.cuda.compare import quiet_interpreter
from tests.support.forms import FORMS

pytestmark = quiet_interpreter

reference = ReferenceKernels()
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 3e-3, torch.float32: 2e-5}  # of the largest result
PAGE_SIZE = 4
ROUTINGS = {
    "softmax": Routing(experts=70, top_k=4),
    "unnormalised": Routing(experts=7, top_k=7, normalize=False, scale=1.5),
    "softmax-groups": Routing(experts=15, top_k=3, groups=5, top_groups=2, normalize=False),
    "sigmoid": Routing(experts=12, top_k=3, scoring="sigmoid", groups=3, top_groups=3),
    "sigmoid-groups": Routing(experts=72, top_k=8, scoring="sigmoid", groups=6, top_groups=3, scale=2.5),
}


def make_router(kernels, routing, weight, bias=None, correction=None):
    correction = None if correction is None else correction.to(kernels.device)
    return Router(kernels.pack(weight, bias), routing, correction, torch.arange(routing.experts, device=kernels.device))


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
@pytest.mark.parametrize(
    ("dtype", "num_tokens", "inputs"), [(torch.bfloat16, 5, 600), (torch.float32, 18, 54)], ids=str
)
def test_route(triton_kernels, device, routing, dtype, num_tokens, inputs):
    torch.manual_seed(0)
    weight = (torch.randn(routing.experts, inputs) * inputs**-0.5).to(dtype)
    bias = torch.randn(routing.experts).to(dtype) if routing.normalize else None
    correction = torch.randn(routing.experts) / 4 - 1 if routing.scoring == "sigmoid" else None  # merits under zero
    x = torch.randn(inputs, num_tokens).to(dtype).T
    slots = torch.arange(num_tokens) + PAGE_SIZE - 2
    ours, theirs = (make_router(each, routing, weight, bias, correction) for each in (triton_kernels, reference))
    actual = triton_kernels.route(x.to(device), ours, slots.to(device), PAGE_SIZE)
    expected = reference.route(x, theirs, slots, PAGE_SIZE)
    assert torch.equal(actual.experts.cpu(), expected.experts)
    assert_close(actual.weights.cpu(), expected.weights, rtol=1e-4, atol=0)  # too tight for 16-bit logits
    assert torch.equal(ours.loads.cpu(), theirs.loads)


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_ties_go_to_the_lower_expert_and_no_token_goes_without(triton_kernels, device, routing):
    router = make_router(triton_kernels, routing, torch.ones(routing.experts, 16))
    x = torch.tensor([[1.0], [torch.nan], [-torch.nan], [torch.inf], [-torch.inf]], device=device).repeat(1, 16)
    routes = triton_kernels.route(x, router, torch.zeros(5, dtype=torch.int64, device=device), PAGE_SIZE)
    assert routes.experts.tolist() == [list(range(routing.top_k))] * 5


def make_matrix(form, outputs, inputs, dtype, seed):
    if not form:
        return (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
    if not form.reordered:
        return made_up_matrix(form, outputs, inputs, dtype, seed)
    # Some experts store more columns than the first, and some fewer.
    weight = made_up_matrix(form, outputs, inputs + (40, 130, 0)[seed % 3], dtype, seed)
    return dataclasses.replace(weight, order=weight.order % inputs)


def make_experts(count, hidden, size, dtype, form=None, down_form=None, bias=False):
    return [
        ExpertWeights(
            make_matrix(form, 2 * size, hidden, dtype, seed),
            make_matrix(down_form or form, hidden, size, dtype, count + seed),
            torch.randn(2 * size).to(dtype) if bias else None,
            torch.randn(hidden).to(dtype) if bias else None,
        )
        for seed in range(count)
    ]


def make_routes(num_tokens, num_experts, top_k):
    chosen = torch.rand(num_tokens, num_experts).topk(top_k).indices.sort(1).values
    return Routes(chosen.int(), torch.rand(num_tokens, top_k) + 0.5)


def run(kernels, x, routes, weights, held, gate="silu", shared=None):
    def moved(parts):
        return parts and parts._make(None if part is None else part.to(kernels.device) for part in parts)

    packed = kernels.pack_experts(iter(weights), held, gate)
    return kernels.experts(x.to(kernels.device), moved(routes), packed, moved(shared)).cpu()


def assert_as_the_reference(kernels, x, *arguments, tolerance=None):
    expected = run(reference, x.float(), *arguments)
    atol = (tolerance or TOLERANCE[x.dtype]) * expected.abs().max().item()
    assert_close(run(kernels, x, *arguments).float(), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("form", [None, *FORMS.values()], ids=["plain", *FORMS])
@pytest.mark.parametrize(("dtype", "hidden", "size"), [(torch.float16, 150, 133), (torch.float32, 54, 37)], ids=str)
def test_every_form(triton_kernels, form, dtype, hidden, size):
    torch.manual_seed(0)
    weights = make_experts(3, hidden, size, dtype, form, bias=True)
    x = coarsen(torch.randn(5, hidden).to(dtype))
    rounds = form and triton_kernels.activation_format(form, dtype)
    assert_as_the_reference(triton_kernels, x, make_routes(5, 6, 3), weights, range(2, 5), tolerance=rounds and 4e-2)


@pytest.mark.parametrize(
    ("num_tokens", "gate", "form", "down_form"),
    [
        (1, "silu", None, None),
        (22, "gelu_tanh", None, None),  # some experts need two tiles of 16
        (85, "clamped_swiglu", FORMS["mxfp4"], None),
        (175, "silu", None, FORMS["fp8"]),  # the forms prefer different tiles
    ],
    ids=str,
)
def test_each_tiling_and_gate(triton_kernels, num_tokens, gate, form, down_form):
    torch.manual_seed(0)
    weights = make_experts(3, 70, 40, torch.bfloat16, form, down_form)
    x = (torch.randn(70, num_tokens) * 5).bfloat16().T
    routes = make_routes(num_tokens, 3, 2)
    assert_as_the_reference(triton_kernels, x, routes, weights, range(3), gate, tolerance=down_form and 6e-2)


@pytest.mark.parametrize("gated", [False, True])
def test_the_shared_expert_is_added_even_where_no_routed_one_is_held(triton_kernels, gated):
    torch.manual_seed(0)
    routes = Routes(torch.tensor([[0, 2], [1, 3]], dtype=torch.int32), torch.rand(2, 2))
    shared = SharedExpert(torch.randn(2, 1100).half(), torch.randn(2, 1).half() if gated else None)
    weights = make_experts(1, 1100, 8, torch.float16)
    assert_as_the_reference(triton_kernels, torch.randn(2, 1100).half(), routes, weights, range(1, 2), "silu", shared)


def test_a_token_owes_nothing_to_its_neighbours_or_to_idle_experts(triton_kernels):
    torch.manual_seed(0)
    weights = make_experts(4, 40, 24, torch.float16)
    x = torch.randn(6, 40).half()
    routes = make_routes(6, 3, 2)
    expected = run(triton_kernels, x, routes, weights, range(4))
    weights[3].gate_up.fill_(torch.nan)
    x[::2] = torch.nan
    routes.experts[::2] = torch.tensor([0, 1])
    assert torch.equal(run(triton_kernels, x, routes, weights, range(4))[1::2], expected[1::2])


@pytest.mark.parametrize(("num_pairs", "tile_size"), [(1, 16), (9, 16), (300, 16), (4500, 4)])
@pytest.mark.parametrize("experts", [[4], [0, 9], [3, 7], range(10)], ids=str)
def test_tiles_hold_each_pair_of_a_held_expert_once_and_are_full(triton_kernels, device, num_pairs, tile_size, experts):
    from pdspec.kernels.triton.expert_groups import group_pairs

    torch.manual_seed(0)
    held = range(3, 8)
    chosen = torch.tensor(experts, dtype=torch.int32)[torch.randint(len(experts), (num_pairs,))]
    pairs, tiles = (part.tolist() for part in group_pairs(chosen.to(device), held, tile_size))
    expected = [
        (index, part.tolist())
        for index, expert in enumerate(held)
        for part in (chosen == expert).nonzero().flatten().split(tile_size)
        if len(part)
    ]
    assert [(index, pairs[start:end]) for index, start, end in tiles if start < end] == expected


def test_unlike_experts_and_misshapen_routes_are_refused(triton_kernels):
    weights = make_experts(2, 40, 24, torch.float16)
    x = torch.randn(3, 40).half()
    with pytest.raises(ValueError, match="same sizes"):
        run(triton_kernels, x, make_routes(3, 2, 2), [weights[0], *make_experts(1, 40, 16, torch.float16)], range(2))
    with pytest.raises(ValueError, match=r"routes must be \[3, 2\]"):
        run(triton_kernels, x, make_routes(2, 2, 2), weights, range(2))


def test_the_dense_gate_clamps(triton_kernels, device):
    torch.manual_seed(0)
    weight = torch.randn(2 * 37, 20)
    x = torch.randn(3, 20) * 2
    actual = triton_kernels.linear(x.to(device), triton_kernels.pack(weight, gate="clamped_swiglu"))
    assert_close(actual.cpu(), reference.linear(x, reference.pack(weight, gate="clamped_swiglu")), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("case", ["gpt-oss-mxfp4", "qwen2-moe-gptq"])
def test_the_launch_check_passes_in_16_bits(case, triton_kernels, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(checked, "CASES", {name: checked.CASES[name] for name in ("route", "experts")})
    config = cases.write(case, tmp_path_factory.getbasetemp()).config()
    sizes = Sizes.read(config, triton_kernels)
    results = check_kernels(sizes.checked(open_weights(config.model, sizes.dtype)), triton_kernels)
    assert [result.passed for result in results] == [True, True], list(map(str, results))
