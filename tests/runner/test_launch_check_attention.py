"""The launch check of latent attention, delta nets, sinks and partial RoPE, with kernels that are broken on purpose."""

import dataclasses

import pytest
import torch

from pdspec.kernels.native import NativeKernels
from pdspec.runner.check import Sizes, check_kernels
from pdspec.runner.check.fallback import prove_kernels
from tests.conformance import cases
from tests.runner.test_launch_check import break_kernel, failed
from tests.support.offline import make_requests, start, steps_of

LATENT_FAULTS = {
    "store_latent": lambda right, x, batch, *rest: right(x, batch._replace(slots=batch.slots ^ 1), *rest),
    "latent_attention": lambda right, q, batch, *rest: right(q, batch._replace(masks=batch.masks >> 1 | 1), *rest),
}


@pytest.fixture
def config_of(tmp_path_factory):
    return lambda name: cases.write(name, tmp_path_factory.getbasetemp()).config(tree=True)


def with_rotary(**changes):
    """The fault of a kernel that misreads its Rotary."""
    return lambda right, x, batch, rotary, *rest: right(x, batch, dataclasses.replace(rotary, **changes), *rest)


def test_each_network_is_tried_with_its_own_kind_of_attention(config_of):
    kernels = NativeKernels(1)
    on_kv = {"rope_and_store", "attention", *LATENT_FAULTS}

    def tried(name):
        results = check_kernels(Sizes.read(config_of(name), kernels), kernels, thorough=True)
        assert all(result.passed for result in results)
        return on_kv & {result.kernel for result in results}

    assert tried("deepseek-v3") == set(LATENT_FAULTS)
    assert tried("deepseek-v2") == on_kv  # its EAGLE head has keys and values
    assert tried("gpt-oss") == {"rope_and_store", "attention"}


@pytest.mark.parametrize("kernel", LATENT_FAULTS)
def test_a_broken_latent_kernel_is_named_and_replaced(config_of, monkeypatch, kernel):
    config = config_of("deepseek-v3")
    requests = make_requests(3, tokens=8)
    expected = steps_of(start(config, NativeKernels(1))[0], requests)
    break_kernel(monkeypatch, NativeKernels, kernel, LATENT_FAULTS[kernel])
    engine, loaded = start(config, NativeKernels(1), check=True)
    assert loaded.fallbacks == (kernel,)
    assert steps_of(engine, requests) == expected

    proven = prove_kernels(Sizes.read(config, NativeKernels(1)), NativeKernels(1))
    assert proven.capturable == (kernel == "store_latent")


@pytest.mark.parametrize(
    ("name", "kernel", "fault"),
    [
        ("deepseek-v3", "store_latent", with_rotary(interleaved=False)),
        ("deepseek-v3", "store_latent", with_rotary(eps=0.0)),
        ("deepseek-v3-fp8", "store_latent", with_rotary(key_scale=1.0)),
        ("kimi-k2", "latent_attention", with_rotary(interleaved=True)),
        ("deepseek-v3-fp8", "latent_attention", with_rotary(key_scale=1.0)),
        ("gpt-oss", "attention", lambda right, *args: right(*args[:-1])),
        ("gpt-oss", "attention", lambda right, *args: right(*args[:-1], args[-1].flip(0))),
    ],
    ids=["key's pairs", "epsilon", "stored scale", "query's pairs", "read scale", "no sinks", "other heads' sinks"],
)
def test_the_models_own_options_are_tried(config_of, monkeypatch, name, kernel, fault):
    kernels = NativeKernels(1)
    break_kernel(monkeypatch, kernels, kernel, fault)
    assert failed(config_of(name), kernels) == [kernel]


def test_a_kernel_that_rotates_all_of_a_head_fails_only_with_partial_rope(config_of, monkeypatch):
    def rotating_all(right, qkv, batch, rotary, kv, layer):
        half = kv.data.shape[-1] // 2
        widened = [angles.repeat(1, 2)[:, :half] for angles in rotary.table.chunk(2, 1)]
        return right(qkv, batch, dataclasses.replace(rotary, table=torch.cat(widened, 1)), kv, layer)

    kernels = NativeKernels(1)
    break_kernel(monkeypatch, kernels, "rope_and_store", rotating_all)
    assert not failed(config_of("gpt-oss"), kernels)
    assert failed(config_of("glm4-moe"), kernels) == ["rope_and_store"]


def without(field):
    """The fault of a delta net that overlooks a table of its StateCache."""

    def fault(right, qkvz, ba, batch, weights, cache, layer):
        blind = dataclasses.replace(cache, **{field: torch.zeros_like(getattr(cache, field))})
        return right(qkvz, ba, batch, weights, blind, layer)

    return fault


def commits_in_order(right, cache, weights, batch, accepted, roots):
    in_order = torch.arange(accepted.path.shape[1]).expand_as(accepted.path)
    right(cache, weights, batch, accepted._replace(path=in_order), roots)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("sigmoid_gate", lambda right, x, gate: right(x, -gate)),
        (
            "delta_net",
            lambda right, x, ba, batch, *rest: right(
                x, ba, batch._replace(masks=batch.masks | batch.masks >> 1), *rest
            ),
        ),
        ("delta_net", without("snapshot_at")),
        ("delta_net", without("tentative")),
        ("commit_states", commits_in_order),
        (
            "commit_states",
            lambda right, cache, weights, batch, path, roots: right(cache, weights, batch, path, roots + 1),
        ),
    ],
)
def test_a_broken_kernel_of_a_hybrid_is_named_and_replaced(config_of, monkeypatch, kernel, fault):
    config = config_of("qwen3.5")
    requests = make_requests(3, tokens=8)
    expected = steps_of(start(config, NativeKernels(1))[0], requests)
    break_kernel(monkeypatch, NativeKernels, kernel, fault)
    engine, loaded = start(config, NativeKernels(1), check=True)
    assert loaded.fallbacks == (kernel,)
    assert steps_of(engine, requests) == expected
