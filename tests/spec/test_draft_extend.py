"""The shortcuts of draft extend, for an idle draft and for a plain step, change no bit of KV."""

import dataclasses

import pytest
import torch

from pdspec.kernels.native import NativeKernels
from pdspec.spec.block.drafter import BlockDrafter
from pdspec.spec.head_drafter import HeadDrafter
from tests.conformance import cases
from tests.support.offline import start, steps_of


def pool_after(config, requests, monkeypatch, shortcuts):
    """Also the kinds of extend that there were."""
    kinds = set()

    def watched(extend):
        def run(self, verified, num_tokens):
            kinds.add((verified.kv_only, len(verified.outputs[0]) == len(verified.req_indices)))
            if verified.plain_batch:
                kinds.add("plain")
            return extend(
                self, verified if shortcuts else verified._replace(kv_only=False, plain_batch=None), num_tokens
            )

        return run

    with monkeypatch.context() as patch:
        for drafter in (HeadDrafter, BlockDrafter):
            patch.setattr(drafter, "extend", watched(drafter.extend))
        engine, loaded = start(config, NativeKernels(1))
        loaded.pool.zero_()
        steps_of(engine, requests)
    return loaded.pool[1:], kinds  # without the padding page


@pytest.mark.parametrize("name", ["eagle", "eagle3", "deepseek-v3-fp8", "glm4-moe", "mimo", "dflash", "dspark"])
def test_the_shortcuts_write_the_same_kv(name, tmp_path_factory, monkeypatch):
    config = cases.write(name, tmp_path_factory.getbasetemp()).config(tree=True, chunk_size=7)
    idle = [
        dataclasses.replace(request, sampling=dataclasses.replace(request.sampling, max_draft_tokens=0))
        for request in cases.REQUESTS
    ]
    seen = set()
    for requests in (idle, cases.REQUESTS):
        expected, _ = pool_after(config, requests, monkeypatch, shortcuts=False)
        pool, kinds = pool_after(config, requests, monkeypatch, shortcuts=True)
        assert torch.equal(pool, expected)
        seen |= kinds
    assert seen >= {(True, True), (False, True), (False, False), "plain"}
