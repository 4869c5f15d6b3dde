"""The Triton kernels for gated delta nets, against the reference."""

import pytest
import torch
from torch.testing import assert_close

from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.check import Sizes, delta_cases
from pdspec.runner.check.trial import Trial
from tests.conformance import cases
from tests.support.delta_nets import DeltaLayer, config_of, path_to, random_inputs
from tests.support.hybrids import request_of, responses
from tests.support.offline import start, with_device
from tests.support.tensors import random_tree


def assert_same(results, kernels):
    tolerance = 1e-4 if kernels.device.type == "cpu" else 2e-2  # on a GPU, the block products are in TF32
    assert_close(results(kernels), results(ReferenceKernels()), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("shape", "nodes"), [((2, 2, 7, 9, 2), 5), ((1, 1, 24, 40, 5), 64), ((1, 2, 128, 128), 16)])
def test_prompts_trees_paths_and_single_tokens(triton_kernels, shape, nodes):
    torch.manual_seed(0)
    config = config_of(*shape)
    parents = random_tree(nodes)
    prompt, tree, short, one = (random_inputs(config, count) for count in (41, nodes, 2, 1))

    def results(kernels):
        layer = DeltaLayer(kernels, config, nodes)
        layer.cache.snapshot_at.copy_(torch.tensor([35, 3, 1]))
        outputs = [layer((0, 0, prompt), (1, 0, short), (2, 0, one))]
        outputs.append(layer.snapshot(0))
        layer.cache.snapshot_at[0] = 43
        outputs.append(layer((1, 2, one), (0, 41, tree, parents)))
        layer.commit(0, 41, path_to(nodes - 1, parents))
        return *outputs, *map(layer.state, range(3)), *map(layer.snapshot, range(3))

    assert_same(results, triton_kernels)


def test_a_prompt_that_repeats_one_token_and_forgets_nothing(triton_kernels):
    """All keys are equal and every beta is 1, which is the worst case for inverting a block."""
    torch.manual_seed(0)
    config = config_of(1, 1, 16, 16)
    inputs = random_inputs(config, 1).repeat(70, 1)
    inputs[:, -2:] = torch.tensor([30.0, -30.0])

    def results(kernels):
        layer = DeltaLayer(kernels, config, 1)
        return layer((0, 0, inputs)), layer.state(0)

    assert_same(results, triton_kernels)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next-fp8"])
def test_the_launch_checks_cases(triton_kernels, tmp_path_factory, name):
    sizes = Sizes.read(cases.write(name, tmp_path_factory.getbasetemp()).config(tree=True), triton_kernels)
    trial = Trial(sizes, triton_kernels, thorough=triton_kernels.device.type == "cuda")
    for kernel in (delta_cases.sigmoid_gate, delta_cases.delta_net, delta_cases.commit_states):
        assert max(error for _, error in kernel(trial)) <= 1


def test_an_engines_steps_with_trees_and_a_snapshot(triton_kernels, tmp_path):
    one_head = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_hidden_layers": 2}
    one_head |= {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
    written = cases.write_case(cases.Case("qwen3_5_text", cases.HYBRID | one_head, cases.OWN_MTP), tmp_path)
    requests = [request_of(10, 9), request_of(3, 6)]
    expected = responses(start(written.config(), ReferenceKernels())[0], requests)

    engine, _ = start(with_device(written.config(tree=True), graph_sizes=()), triton_kernels)
    actual = responses(engine, requests) + responses(engine, requests[:1])
    tolerance = 1e-4 if triton_kernels.device.type == "cpu" else 5e-2
    for ours, theirs in zip(actual, [*expected, expected[0]], strict=True):
        assert_close(torch.tensor(ours), torch.tensor(theirs), atol=tolerance, rtol=0)
    assert engine.stats.cached_tokens == 8
    assert engine.stats.decode_tokens > engine.stats.decode_steps
