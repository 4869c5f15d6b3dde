"""A request's top-k, top-p and min-p, while a draft model ranks its tokens."""

import pytest

from pdspec.core.request import Request, Sampling
from pdspec.kernels.native import NativeKernels
from tests.support.client import random_prompt
from tests.support.offline import joined, longest_step, small_config, start, steps_of

FILTERS = [{"top_k": 1}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.3}, {"top_k": 20, "top_p": 0.8, "min_p": 0.1}]


@pytest.mark.parametrize(("topk", "filtered"), [(1, True), (3, False)])
def test_only_a_chain_is_filtered_and_the_response_is_plain_decodings(tiny, tiny_draft, monkeypatch, topk, filtered):
    models = {"target": tiny, "STANDALONE": tiny_draft}
    requests = [
        Request(tuple(random_prompt(9, i)), 9, Sampling(30, 1.0, seed=i, **own)) for i, own in enumerate(FILTERS)
    ]
    expected = steps_of(start(small_config(models), NativeKernels(1))[0], requests)

    kernels = NativeKernels(1)
    engine, _ = start(small_config(models, "STANDALONE", (3, topk, 1 + 3 * topk)), kernels)
    find_topk = kernels.topk
    dropped = []

    def watched(logits, sampling_params, k, ids):
        _, logprobs = find_topk(logits, sampling_params, 6)
        dropped.append(logprobs.isinf().any())
        return find_topk(logits, sampling_params, k, ids)

    monkeypatch.setattr(kernels, "topk", watched)
    steps = steps_of(engine, requests)
    assert joined(steps) == joined(expected)
    assert all(longest_step([each]) > 1 for each in steps)
    assert dropped and any(dropped) == filtered
