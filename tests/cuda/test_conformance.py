"""The conformance suite's cases and a family in plain PyTorch, on the Triton kernels and through the graph checks."""

import pytest
import torch
from torch.testing import assert_close

from pdspec.kernels.reference import ReferenceKernels
from pdspec.models import registry
from pdspec.runner import graphs
from tests.conformance import cases
from tests.plugins.plain_family import PlainArcee
from tests.support import tape
from tests.support.client import random_prompt
from tests.support.networks import logits_in_chunks
from tests.support.offline import longest_step, start, steps_of, with_device


@pytest.fixture(params=[*cases.CASES, "plain-pytorch"])
def written(request, tmp_path_factory, tmp_path, monkeypatch):
    if request.param in cases.CASES:
        return cases.write(request.param, tmp_path_factory.getbasetemp())
    monkeypatch.setitem(registry.families(), "arcee", PlainArcee)
    return cases.write_case(cases.Case("arcee"), tmp_path)


def test_logits_on_the_triton_kernels(written, triton_kernels):
    tokens = random_prompt(16)
    expected = written.oracle(torch.tensor([tokens])).logits[0]
    logits = logits_in_chunks(written.load(triton_kernels), tokens, ends=[15])
    # On a GPU, float32 attention multiplies in TF32.
    tolerance = 2e-5 if triton_kernels.device.type == "cpu" else 1e-2
    assert_close(logits.cpu(), expected, atol=tolerance * expected.abs().max().item(), rtol=0)


def test_graphs_pass_the_launch_check_and_replay_the_eager_steps(written, device, monkeypatch):
    def launch(config, check):
        if device.type == "cuda":
            from pdspec.kernels.triton import TritonKernels

            return start(config, TritonKernels(device), check=check)
        monkeypatch.setattr(graphs, "_PROMPT_TOKENS", (24,))  # the reference's attention is too slow for more
        return start(config, ReferenceKernels(), tape.record, check=check)

    config = written.config(tree=True, chunk_size=20, max_running=2)
    requests = written.requests[1:3]
    expected = steps_of(launch(with_device(config, graph_sizes=()), check=False)[0], requests)
    engine, loaded = launch(with_device(config, graph_sizes=(2,), overlap=True), check=True)
    assert not loaded.fallbacks
    assert steps_of(engine, requests) == expected
    assert longest_step(expected) > 1
    assert loaded.runner.graphs.replays > 5
