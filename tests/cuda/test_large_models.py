"""The models of checks/published.py, as a rank of eight on the meta device."""

from collections import Counter

import pytest
import torch

from checks.published import MODELS, with_layers
from pdspec.core.step import Phase
from pdspec.layers.experts import RoutedExperts
from pdspec.loader.checkpoint import Weights
from pdspec.runner.step import Shape
from tests.cuda.large_models import load_rank, take_step
from tests.cuda.test_launches import TorchLaunches
from tests.support.meta import read_on_meta

DECODE = Shape(Phase.DECODE, requests=8, num_tokens=64, nodes=64, width=8, num_extend_tokens=0, drafting=0)
PROMPT = Shape(Phase.PROMPT, requests=1, num_tokens=8192, nodes=1, width=1, num_extend_tokens=0, drafting=0)
EXPERT_KERNELS = {
    "_router_logits": 1,
    "_choose_experts": 1,
    "_group_pairs": 1,
    "_multiply_experts": 2,
    "_add_experts": 1,
}
DELTA_KERNELS = ("_convolve", "_step", "run_prompt", "run_tree", "_gated_norm")
COMMIT_KERNELS = ("_commit_matrices", "_commit_windows")


@pytest.fixture
def launches(monkeypatch):
    """Triton's kernels are counted, and not run."""
    pytest.importorskip("triton")
    from pdspec.kernels.triton import tree

    counts = Counter()
    monkeypatch.setattr(Weights, "_read", read_on_meta)
    monkeypatch.setattr(type(tree._accept), "run", lambda kernel, *_, **__: counts.update([kernel.fn.__name__]))
    return counts


def assert_steps(loaded, launches, expert_layers):
    """The meta device has no values, so a step that read one on the host would raise."""
    for shape in (DECODE, PROMPT):
        take_step(loaded, shape)  # the first one compiles every tiling
        launches.clear()
        with TorchLaunches() as theirs:
            assert len(take_step(loaded, shape)) == shape.requests
        assert {name: launches[name] / expert_layers for name in EXPERT_KERNELS} == EXPERT_KERNELS
        assert theirs.counts.total() < 10 * loaded.sizes.target.layers + 40, theirs.counts  # so none for each expert


def stacked_bytes(loaded):
    layers = [module.packed for module in loaded.target.modules() if isinstance(module, RoutedExperts)]
    parts = [part for layer in layers for stack in (layer.gate_up, layer.down) for part in vars(stack).values()]
    return sum(part.nbytes for part in parts if torch.is_tensor(part))


@pytest.mark.parametrize(
    ("name", "expert_layers", "experts", "codes", "expert_gb"),
    [
        ("DeepSeek-V3", 58, 256, "fp8", 84.3),
        ("Qwen3-235B-A22B", 94, 128, None, 56.8),
        ("Qwen3-235B-A22B-FP8", 94, 128, "fp8", 29.3),
        ("gpt-oss-120b", 36, 128, "fp4", 8.2),
    ],
)
def test_the_full_model_with_whole_experts(launches, tmp_path, name, expert_layers, experts, codes, expert_gb):
    loaded = load_rank(tmp_path, MODELS[name], ep_size=8)
    (shape,) = loaded.sizes.experts()
    assert loaded.sizes.dtype == torch.bfloat16
    assert shape.held == range(experts * 7 // 8, experts)
    assert [each.form and each.form.codes for each in (shape.gate_up, shape.down)] == [codes, codes]
    assert stacked_bytes(loaded) / 1e9 == pytest.approx(expert_gb, abs=0.1)
    assert_steps(loaded, launches, expert_layers)


@pytest.mark.parametrize(
    ("name", "expert_layers", "size"),
    [("DeepSeek-V3", 1, 256), ("Qwen3-235B-A22B", 4, 192), ("Qwen3-235B-A22B-FP8", 4, 256), ("gpt-oss-120b", 4, 384)],
)
def test_four_layers_with_a_part_of_every_expert(launches, tmp_path, name, expert_layers, size):
    """The last rank has the larger share, where blocks do not divide evenly."""
    loaded = load_rank(tmp_path, with_layers(MODELS[name], 4), ep_size=1)
    (shape,) = loaded.sizes.experts()
    assert (len(shape.held), shape.down.inputs) == (loaded.sizes.target.moe.routing.experts, size)
    assert_steps(loaded, launches, expert_layers)


def test_all_of_qwen3_next_with_trees_of_16(launches, tmp_path):
    loaded = load_rank(tmp_path, MODELS["Qwen3-Next-80B-A3B"], ep_size=8)
    assert loaded.sizes.nodes == 16
    assert stacked_bytes(loaded) / 1e9 == pytest.approx(19.3, abs=0.1)
    # A rank has a copy of one of the two KV heads, but only its own eighth of the state.
    snapshot_bytes = loaded.sizes.tables.snapshot_pages * loaded.sizes.page_bytes
    assert snapshot_bytes == pytest.approx(loaded.sizes.state.state_bytes / 8, rel=0.03)
    assert_steps(loaded, launches, 48)

    launches.clear()
    take_step(loaded, DECODE)
    assert [launches[name] for name in (*DELTA_KERNELS, *COMMIT_KERNELS)] == [36] * 5 + [1] * 2
    launches.clear()
    take_step(loaded, DECODE._replace(num_tokens=8, nodes=8, width=1))
    assert {name for name in (*DELTA_KERNELS, *COMMIT_KERNELS) if launches[name]} == {
        "_convolve",
        "_step",
        "_gated_norm",
    }
