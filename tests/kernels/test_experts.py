"""The C++ expert layer, on each instruction set that this machine has."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from pdspec import _kernels
from pdspec.core.moe_config import Routing
from pdspec.kernels.experts import ExpertWeights, Router, Routes, SharedExpert
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.check.made_up import made_up_matrix
from tests.support.forms import FORMS

HIDDEN = 75
SIZE = 37
PAGE_SIZE = 4
ROUTINGS = {
    "softmax": Routing(experts=7, top_k=3),
    "all": Routing(experts=3, top_k=3),
    "softmax in groups": Routing(experts=160, top_k=6, normalize=False, scale=16, groups=8, top_groups=3),
    "sigmoid in groups": Routing(experts=256, top_k=8, scoring="sigmoid", scale=2.5, groups=8, top_groups=4),
    "sigmoid": Routing(experts=1024, top_k=8, scoring="sigmoid", normalize=False),
}

reference = ReferenceKernels()
routings = pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)


@pytest.fixture(params=_kernels.Cpu.instruction_sets())
def isa(request):
    torch.manual_seed(0)
    return request.param


def route(kernels, x, routing, weight, correction=None):
    """Also the loads. The first two tokens are padding."""
    router = Router(kernels.pack(weight), routing, correction, torch.zeros(routing.experts, dtype=torch.int64))
    return kernels.route(x, router, torch.arange(len(x)) + PAGE_SIZE - 2, PAGE_SIZE), router.loads


def random_experts(count, form, dtype):
    def matrix(outputs, inputs):
        if not form:
            return (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
        made_up = made_up_matrix(form, outputs, inputs, dtype).rows(torch.randperm(outputs))
        if made_up.order is None:
            return made_up
        return dataclasses.replace(made_up, order=torch.randperm(inputs).int()[made_up.order])

    return [
        ExpertWeights(matrix(2 * SIZE, HIDDEN), matrix(HIDDEN, SIZE), 5 * torch.randn(2 * SIZE), torch.randn(HIDDEN))
        for _ in range(count)
    ]


def random_routes(num_tokens, experts, top_k):
    chosen = torch.rand(num_tokens, experts).topk(top_k).indices.sort().values
    return Routes(chosen.int(), torch.rand(num_tokens, top_k))


@routings
def test_routes_are_the_references(isa, routing):
    x = torch.randn(40, HIDDEN)
    weight = torch.randn(routing.experts, HIDDEN) * HIDDEN**-0.5
    correction = 0.3 * torch.randn(routing.experts) if routing.scoring == "sigmoid" else None
    routes, loads = route(NativeKernels(2, isa), x, routing, weight, correction)
    assert_close((routes, loads), route(reference, x, routing, weight, correction))
    assert torch.equal(loads, routes.experts[2:].flatten().bincount(minlength=routing.experts))


@routings
def test_ties_go_to_the_lowest_experts_and_nan_still_gets_its_share(isa, routing):
    x = torch.zeros(3, HIDDEN)
    x[1, 0] = torch.nan
    x[2, 0] = torch.inf
    for kernels in (NativeKernels(1, isa), reference):
        routes, _ = route(kernels, x, routing, torch.randn(routing.experts, HIDDEN))
        assert routes.experts[0].tolist() == list(range(routing.top_k))
        for experts in routes.experts.tolist():
            assert len(set(experts) & set(range(routing.experts))) == routing.top_k


@pytest.mark.parametrize("form", [None, *FORMS.values()], ids=["plain", *FORMS])
def test_the_sum_is_the_references(isa, form):
    """Experts 2 to 6 of 9 are held. 300 tokens make several waves."""
    native = NativeKernels(2, isa)
    weights = random_experts(5, form, torch.float32)
    for num_tokens, gate, shared_parts in ((1, "silu", 0), (13, "clamped_swiglu", 1), (300, "silu", 2)):
        x = torch.randn(num_tokens, HIDDEN)
        routes = random_routes(num_tokens, 9, 4)
        shared = None
        if shared_parts:
            shared = SharedExpert(*[torch.randn(num_tokens, HIDDEN), torch.randn(num_tokens, 1)][:shared_parts])
        actual, expected = (
            kernels.experts(x, routes, kernels.pack_experts(weights, range(2, 7), gate), shared)
            for kernels in (native, reference)
        )
        assert_close(actual, expected, atol=2e-5 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize("form", [None, FORMS["int4"], FORMS["gptq-ordered"], FORMS["fp8"]], ids=str)
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(isa, form):
    weights = random_experts(6, form, torch.bfloat16)
    x = torch.randn(200, HIDDEN)
    routes = random_routes(len(x), 6, 4)

    def outputs(threads, batch_size):
        kernels = NativeKernels(threads, isa)
        experts = kernels.pack_experts(weights, range(6), "silu")
        batches = zip(*(tensor.split(batch_size) for tensor in (x, *routes)), strict=True)
        return torch.cat([kernels.experts(own_x, Routes(*own), experts) for own_x, *own in batches])

    expected = outputs(1, 1)
    for threads, batch_size in ((1, 200), (2, 7), (3, 200)):
        assert torch.equal(outputs(threads, batch_size), expected)


def test_only_woken_experts_are_read_each_once_and_in_tasks_for_many_threads():
    kernels = NativeKernels(2)
    weights = [ExpertWeights(torch.zeros(1024, 1024), torch.zeros(1024, 512))] * 4
    experts = kernels.pack_experts(weights, range(4), "silu")

    def tasks(chosen):
        chosen = torch.tensor(chosen, dtype=torch.int32)[:, None]
        before = kernels._cpu.tasks_run
        kernels.experts(torch.ones(len(chosen), 1024), Routes(chosen, torch.ones(chosen.shape)), experts)
        return kernels._cpu.tasks_run - before

    one, two = tasks([1]), tasks([1, 3])
    assert two - one >= 16
    assert tasks([1, 1, 1]) == one
    assert tasks([1, 3, 1, 3]) == two


def test_shapes_that_do_not_fit_are_refused():
    kernels = NativeKernels(1)
    (expert,) = random_experts(1, None, torch.float32)
    experts = kernels.pack_experts([expert], range(1), "silu")
    with pytest.raises(ValueError, match="activations must be"):
        kernels.experts(torch.ones(2, HIDDEN + 1), random_routes(2, 1, 1), experts)
    with pytest.raises(ValueError, match="routes must be"):
        kernels.experts(torch.ones(2, HIDDEN), random_routes(1, 1, 1), experts)
    with pytest.raises(ValueError, match="every expert must"):
        kernels.pack_experts([expert, expert._replace(down=expert.down[:, :5])], range(2), "silu")
