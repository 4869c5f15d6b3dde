"""The Triton kernels for norms, products and trees, and whole steps, against the reference."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from pdspec.device.batch import Candidates
from pdspec.kernels.interface import KvCache
from pdspec.runner.check import index_cases
from pdspec.runner.check.trial import Trial
from pdspec.runner.sizes import Sizes
from tests.cuda.compare import close, dtypes, quiet_interpreter
from tests.support.offline import longest_step, make_requests, small_config, start, steps_of
from tests.support.strided import through_every_kernel
from tests.support.tensors import make_kv

pytestmark = quiet_interpreter


@dtypes
def test_norm_and_residual(both, device, dtype):
    x, add = torch.randn(2, 5, 577).to(device, dtype)
    weight = torch.randn(577, device=device)
    residuals = [x.clone(), x.clone()]
    close(*(k.rms_norm(x, weight, 1e-5) for k in both), dtype)
    close(*(k.rms_norm(residual, weight, 1e-5, add) for k, residual in zip(both, residuals, strict=True)), dtype)
    close(*residuals, dtype)


@dtypes
@pytest.mark.parametrize("gate", ["silu", "gelu_tanh"])
def test_gated_product(both, device, dtype, gate):
    weight = (torch.randn(2600, 40) / 8).to(dtype)
    bias = torch.randn(2600).to(dtype)
    x = torch.randn(3, 40).to(dtype)
    close(*(k.linear(x.to(device, k.activation_dtype(dtype)), k.pack(weight, bias, gate)) for k in both), dtype)


def test_views_of_any_strides_are_read_and_written_through(both, device):
    actual, expected = (through_every_kernel(kernels, strided=True) for kernels in both)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("count", "num_draft_tokens"), [(5, 5), (36, 15), (300, 63)])
def test_trees_are_built_and_accepted_alike(both, device, count, num_draft_tokens):
    parents = torch.tensor([[torch.randint(0, 1 + i // 3, ()).item() for i in range(count)] for _ in range(6)])
    scores = torch.zeros(6, 1 + count)
    drops = torch.randint(0, 4, (6, count)) / 4  # with many ties
    for i in range(count):
        scores[:, 1 + i] = scores.gather(1, parents[:, i, None])[:, 0] - drops[:, i]
    scores[0, 1:] = -torch.inf
    tokens = torch.arange(1, 1 + count).repeat(6, 1)
    candidates = Candidates(*(x.contiguous().to(device) for x in (tokens, scores[:, 1:], parents)))
    assert_close(*(k.top(candidates.scores, 4) for k in both))
    built = [k.build_trees(candidates, num_draft_tokens, 20) for k in both]
    assert_close(*built)

    trees = built[1][0]
    # Each node's sample is its last child, so paths are long and take late branches.
    samples = torch.zeros_like(trees.tokens).scatter_reduce(1, trees.parents, trees.tokens, "amax")
    offered = torch.tensor([num_draft_tokens] * 3 + [num_draft_tokens // 2, 1, 0], device=device)
    actual, expected = (k.accept(trees, offered, samples) for k in both)
    assert torch.equal(actual.depth, expected.depth) and expected.depth.max() >= 1
    on_path = torch.arange(1 + num_draft_tokens, device=device) <= expected.depth[:, None]
    assert torch.equal(actual.path, expected.path * on_path)


def test_compaction_moves_paths_down_in_order(both, device):
    host = make_kv(3, 5, 96, torch.bfloat16)
    caches = [KvCache(host.data.normal_().to(device), host.page_table)]
    caches.append(KvCache(caches[0].data.clone(), host.page_table))
    source = torch.tensor([[5, 7, 8, 13], [22, 23, 26, 24]], device=device)
    destination = torch.tensor([[5, 6, 7, 8], [21, 22, 23, 24]], device=device)
    for kernels, kv in zip(both, caches, strict=True):
        kernels.copy_slots(kv, source, destination)
    assert torch.equal(caches[0].data, caches[1].data)


def test_a_model_and_its_head_generate_the_references_tokens_in_the_same_steps(both, models):
    config = small_config(models, "EAGLE3")
    actual, expected = (steps_of(start(config, kernels)[0], make_requests(3, tokens=6)) for kernels in both)
    assert actual == expected
    assert longest_step(actual) >= 3


@pytest.mark.parametrize(
    ("drafter", "tree", "max_running"),
    [("EAGLE3", (3, 3, 8), 4), ("EAGLE3", (3, 32, 64), 2), ("STANDALONE", (4, 1, 5), 3), ("EAGLE3", (1, 70, 9), 1)],
    ids=str,
)
def test_the_fused_index_arithmetic_is_the_references(both, models, monkeypatch, drafter, tree, max_running):
    from triton.language import constexpr

    from pdspec.kernels.triton import ragged

    monkeypatch.setattr(ragged, "_BLOCK", constexpr(4 if both[0].device.type == "cpu" else 256))  # so that loops repeat
    config = small_config(models, drafter, tree)
    config = dataclasses.replace(config, scheduler=dataclasses.replace(config.scheduler, max_running=max_running))
    comparisons = list(index_cases.indexing(Trial(Sizes.read(config, both[0]), both[0], thorough=True)))
    assert {"lay_out", "commit", "children", "store_trees"} <= {each.case for each in comparisons}
    assert [each for each in comparisons if each.error] == []
