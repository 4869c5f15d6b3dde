"""The C++ kernels in a complete step. tests/cuda/test_graphs.py shows that the step is fit for a graph."""

import pytest

from pdspec.core.request import Sampling
from pdspec.core.step import NewRequest, PageGrant, SchedulerEntry, SchedulerOutput
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.load import load_runner
from tests.support.client import random_prompt
from tests.support.cluster import fixed_tree, make_config


def generate(runner):
    req_indices = range(3)
    new_requests = [
        NewRequest(s, random_prompt(5 + 9 * s), 0, Sampling(99, temperature=0.2 * s, seed=s)) for s in req_indices
    ]
    grants = [PageGrant(s, 0, range(1 + 5 * s, 6 + 5 * s)) for s in req_indices]
    prompts = SchedulerOutput.of(
        new_requests,
        grants,
        [SchedulerEntry(s, 5 + 9 * s, next_tree_size=7, draft_backlog=1) for s in req_indices],
        depth=3,
    )
    step_output = list(runner.launch(prompts).wait())
    for _ in range(6):
        step_output += runner.launch(
            SchedulerOutput.of(
                entries=[SchedulerEntry(s, 1, 7 - 3 * s, next_tree_size=7) for s in req_indices], depth=3
            )
        ).wait()
    return [(output.tokens, output.tree.tokens) for output in step_output]


@pytest.fixture
def config(tiny, tiny_draft):
    return make_config(tiny, f"{fixed_tree(tiny_draft)} --dtype float32")


def test_the_reference_kernels_give_the_same_tokens_and_trees(config):
    expected = generate(load_runner(config, ReferenceKernels()).runner)
    assert any(len(tokens) > 2 for tokens, _ in expected)
    assert generate(load_runner(config, NativeKernels(2)).runner) == expected


def test_padding_tokens_change_nothing(config):
    exact, padded = (load_runner(config, NativeKernels(2)) for _ in range(2))
    shape = padded.runner._shape
    padded.runner._shape = lambda scheduler_output: shape(scheduler_output)._replace(
        num_tokens=64, nodes=32, width=8, num_extend_tokens=70
    )
    assert generate(padded.runner) == generate(exact.runner)
    assert not padded.pool[16:].any()
