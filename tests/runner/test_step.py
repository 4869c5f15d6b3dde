"""The C++ kernels in the whole step. tests/cuda/test_graphs.py shows that the step is fit for a graph."""

import pytest

from pdspec.core.request import Sampling
from pdspec.core.step import PageGrant, Plan, Seating, Work
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.load import load_runner
from tests.support.client import random_prompt
from tests.support.cluster import fixed_tree, make_config


def generate(runner):
    seats = range(3)
    seatings = [Seating(s, random_prompt(5 + 9 * s), 0, Sampling(99, temperature=0.2 * s, seed=s)) for s in seats]
    grants = [PageGrant(s, 0, range(1 + 5 * s, 6 + 5 * s)) for s in seats]
    prompts = Plan.of(seatings, grants, [Work(s, 5 + 9 * s, drafts=7, lag=1) for s in seats], depth=3)
    outcomes = list(runner.launch(prompts).land())
    for _ in range(6):
        outcomes += runner.launch(Plan.of(work=[Work(s, 1, 7 - 3 * s, drafts=7) for s in seats], depth=3)).land()
    return [(outcome.tokens, outcome.tree.tokens) for outcome in outcomes]


@pytest.fixture
def config(tiny, tiny_draft):
    return make_config(tiny, f"{fixed_tree(tiny_draft)} --dtype float32")


def test_the_reference_kernels_give_the_same_tokens_and_trees(config):
    expected = generate(load_runner(config, ReferenceKernels()).runner)
    assert any(len(tokens) > 2 for tokens, _ in expected)
    assert generate(load_runner(config, NativeKernels(2)).runner) == expected


def test_padding_rows_change_nothing(config):
    exact, padded = (load_runner(config, NativeKernels(2)) for _ in range(2))
    shape = padded.runner._shape
    padded.runner._shape = lambda plan: shape(plan)._replace(rows=64, nodes=32, width=8, draft_rows=70)
    assert generate(padded.runner) == generate(exact.runner)
    assert not padded.pool[16:].any()
