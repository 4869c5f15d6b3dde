"""Gated delta nets in C++, on each instruction set that this machine has."""

import pytest
import torch
from torch.testing import assert_close

from pdspec import _kernels
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from tests.support.delta_nets import DeltaLayer, config_of, path_to, random_inputs
from tests.support.tensors import random_tree

shapes = pytest.mark.parametrize("shape", [(3, 2, 7, 9, 2), (1, 3, 24, 150, 5), (2, 1, 128, 128)], ids=str)


@pytest.fixture(params=_kernels.Cpu.instruction_sets())
def isa(request):
    torch.manual_seed(0)
    return request.param


@shapes
def test_prompts_trees_and_paths_are_the_references(isa, shape):
    config = config_of(*shape)
    parents = random_tree(12)
    prompt, tree, other = (random_inputs(config, count) for count in (20, 12, 2))

    def results(kernels):
        layer = DeltaLayer(kernels, config, 12)
        layer.cache.snapshot_at[:2] = torch.tensor([22, 1])
        first = layer((0, 0, prompt))
        second = layer((1, 0, other), (0, 20, tree, parents))
        layer.commit(0, 20, path_to(11, parents))
        return first, second, layer.state(0), layer.state(1), layer.snapshot(0), layer.snapshot(1)

    assert_close(results(NativeKernels(2, isa)), results(ReferenceKernels()), atol=5e-5, rtol=1e-4)


@shapes
@pytest.mark.parametrize("parents", [random_tree(64), [0] * 64, [node // 2 for node in range(64)]], ids=range(3))
def test_each_node_and_each_accepted_path_has_the_bits_of_a_plain_sequence(isa, shape, parents):
    config = config_of(*shape)
    prompt, tree = random_inputs(config, 2), random_inputs(config, 64)
    for node in (0, 1, 30, 62, 63):
        path = path_to(node, parents)
        plain = DeltaLayer(NativeKernels(1, isa), config, 64)
        expected = plain((2, 0, torch.cat([prompt, tree[path]])))[2:]

        poisoned = torch.full_like(tree, torch.nan)
        poisoned[path] = tree[path]
        for inputs in (tree, poisoned):
            layer = DeltaLayer(NativeKernels(3, isa), config, 64)
            layer.cache.snapshot_at[0] = 2 + len(path)
            layer((0, 0, prompt))
            before = layer.state(0)
            assert torch.equal(layer((1, 0, prompt), (0, 2, inputs, parents))[2:][path], expected)
            assert torch.equal(layer.state(0), before)
            layer.commit(0, 2, path)
            assert torch.equal(layer.state(0), plain.state(2))
            assert torch.equal(layer.snapshot(0), plain.state(2))


def test_projections_of_another_size_are_refused():
    layer = DeltaLayer(NativeKernels(1), config_of(2, 1, 8, 8), 1)
    with pytest.raises(ValueError, match="do not match a state"):
        layer((0, 0, torch.zeros(1, 30)))
