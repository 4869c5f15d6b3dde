"""The kernels of an expert layer are broken on purpose. The launch check must name them, and replace them."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from pdspec import _kernels
from pdspec.core.layout import Rank
from pdspec.core.moe_config import Routing
from pdspec.kernels.experts import Router
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.loader.checkpoint import open_weights
from pdspec.runner.check import Sizes, expert_cases, steps
from pdspec.runner.check import kernels as checked
from pdspec.runner.check.trial import Trial
from tests.conformance import cases
from tests.runner.test_launch_check import break_kernel
from tests.support.offline import start, steps_of


def with_router(**changes):
    return lambda right, x, router, *rest: right(x, dataclasses.replace(router, **changes), *rest)


def with_routing(**changes):
    def fault(right, x, router, *rest):
        return with_router(routing=dataclasses.replace(router.routing, **changes))(right, x, router, *rest)

    return fault


def repeats_an_expert_for_nan(right, x, *rest):
    routes = right(x, *rest)
    return routes._replace(experts=routes.experts * x[:, :1].isfinite())


def without_the_order(right, weights, held, gate):
    def unordered(weight):
        return dataclasses.replace(weight, order=weight.order.sort().values)

    return right((each._replace(down=unordered(each.down)) for each in weights), held, gate)


def without_weights(right, x, routes, *rest):
    return right(x, routes._replace(weights=torch.ones_like(routes.weights)), *rest)


def counts_padding(right, x, router, slots, page_size):
    return right(x, router, slots, 0)


# A case of the conformance suite, an operation, and a slip that it might make: `right` is the sound one.
FAULTS = {
    "no correction": ("glm4-moe", "route", with_router(correction=None)),
    "no groups": ("glm4-moe", "route", with_routing(groups=1, top_groups=1)),
    "no scale": ("glm4-moe", "route", with_routing(scale=1.0)),
    "always normalises": ("qwen2-moe", "route", with_routing(normalize=True)),
    "counts padding": ("mixtral", "route", counts_padding),
    "repeats an expert for NaN": ("mixtral", "route", repeats_an_expert_for_nan),
    "no weights": ("granite-moe-int4", "experts", without_weights),
    "no shared gate": (
        "qwen2-moe",
        "experts",
        lambda right, x, routes, experts, shared=None: right(x, routes, experts, shared and shared._replace(gate=None)),
    ),
    "takes other ranks' tokens": (
        "mixtral",
        "experts",
        lambda right, x, routes, experts, *rest: right(
            x, routes._replace(experts=routes.experts % len(experts.held)), experts, *rest
        ),
    ),
    "wrong experts": ("mixtral-awq", "pack_experts", lambda right, weights, *rest: right([*weights][::-1], *rest)),
    "no clamp": ("gpt-oss-mxfp4", "pack_experts", lambda right, weights, held, gate: right(weights, held, "silu")),
    "no bias": (
        "gpt-oss-mxfp4",
        "pack_experts",
        lambda right, weights, *rest: right((each._replace(down_bias=None) for each in weights), *rest),
    ),
    "no order": ("qwen2-moe-gptq", "pack_experts", without_the_order),
}


@pytest.fixture
def config_of(tmp_path_factory):
    return lambda case: cases.write(case, tmp_path_factory.getbasetemp()).config()


@pytest.fixture
def only_experts(monkeypatch):
    monkeypatch.setattr(checked, "CASES", {name: checked.CASES[name] for name in ("route", "experts")})


def failures(config, kernels, thorough=False):
    sizes = Sizes.read(config, kernels)
    sizes = sizes.checked(open_weights(config.model, sizes.dtype))  # only the tensors say what is reordered
    return [result for result in checked.check_kernels(sizes, kernels, thorough) if not result.passed]


@pytest.mark.parametrize("case", ["glm4-moe", "gpt-oss-mxfp4", "granite-moe-int4", "qwen2-moe-gptq", "qwen3-moe-fp8"])
def test_sound_kernels_pass(config_of, only_experts, case):
    for instruction_set in _kernels.Cpu.instruction_sets():
        assert not failures(config_of(case), NativeKernels(2, instruction_set), thorough=True)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(config_of, only_experts, monkeypatch, name):
    case, kernel, fault = FAULTS[name]
    kernels = NativeKernels(1)
    break_kernel(monkeypatch, kernels, kernel, fault)
    (result,) = failures(config_of(case), kernels)
    assert result.kernel == kernel.removeprefix("pack_")
    assert "Error" not in result.detail


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("route", with_routing(normalize=True)),
        ("experts", without_weights),
        ("embed", lambda right, table, tokens: right(table, tokens * 0)),  # the router's matrix is packed another way
    ],
    ids=["route", "experts", "embed"],
)
def test_a_broken_kernel_is_replaced(config_of, monkeypatch, kernel, fault):
    config = config_of("qwen2-moe")
    requests = cases.REQUESTS[:2]
    expected = steps_of(start(config, NativeKernels(1))[0], requests)
    break_kernel(monkeypatch, NativeKernels, kernel, fault)
    engine, loaded = start(config, NativeKernels(1), check=True)
    assert loaded.fallbacks == (kernel,)
    assert steps_of(engine, requests) == expected


def test_tokens_at_a_near_tie_are_left_out(config_of):
    kernels = ReferenceKernels()
    trial = Trial(Sizes.read(config_of("mixtral"), kernels), kernels, thorough=False)
    routing = Routing(experts=4, top_k=1, scoring="sigmoid", groups=2, top_groups=1)
    router = Router(kernels.pack(torch.eye(4)), routing, None, torch.zeros(4, dtype=torch.int64))
    clear = [2.0, 1.0, 0.0, 0.0]
    between_experts = [1.0, 1.00001, 0.0, 0.0]
    between_groups = [1.0, -1.0, 0.00001, 0.0]
    x = torch.tensor([between_experts, clear, between_groups])
    assert expert_cases._clear_of_ties(trial, x, router).tolist() == [clear]


@pytest.mark.parametrize(
    ("case", "ranks", "passes"), [("mixtral", 2, True), ("mixtral", 1, False), ("llama", 2, False)]
)
def test_a_graph_may_route_differently_only_after_a_collective(config_of, case, ranks, passes):
    networks = Sizes.read(config_of(case), ReferenceKernels()).networks
    allowed = steps._allowed_error(SimpleNamespace(networks=networks, rank=Rank(0, ranks)))
    kv = torch.randn(8, 16, generator=torch.Generator().manual_seed(0)).bfloat16() * 3
    eager, rerouted, stale = (
        [steps._Observed("a step", [], [], torch.zeros(1), (each,))] for each in (kv, kv * 1.15, kv.roll(1, 0))
    )
    assert (not steps._difference(rerouted, eager, allowed)) == passes
    assert "KV" in steps._difference(stale, eager, allowed)
