"""How many kernels a step launches. They are counted on the meta device, where none runs."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.llama import llama_8b
from pdspec.core.step import Phase
from pdspec.loader.checkpoint import Weights
from pdspec.runner.load import load_runner
from pdspec.runner.step import ScheduledBatch, Shape
from tests.support.meta import read_on_meta

PRODUCTS = {"mm", "addmm"}
NO_KERNEL = {"empty", "empty_like", "new_empty", "_unsafe_view"}


class TorchLaunches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not op.is_view and name not in NO_KERNEL:
            self.counts[name] += 1
        return op(*args, **kwargs or {})


def test_an_eagle3_step_of_llama_8b_launches_little_beside_its_networks(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    from pdspec.kernels.triton import TritonKernels, tree

    ours = Counter()
    monkeypatch.setattr(Weights, "_read", read_on_meta)
    monkeypatch.setattr(type(tree._accept), "run", lambda kernel, *_, **__: ours.update([kernel.fn.__name__]))
    step = load_runner(llama_8b(tmp_path, graph_sizes=(), tokens=1024), TritonKernels("meta")).step
    batch = ScheduledBatch(*torch.zeros(len(ScheduledBatch._fields), 8, dtype=torch.int64, device="meta"))
    shape = Shape(
        Phase.DECODE, requests=8, num_tokens=128, nodes=128, width=16, num_extend_tokens=32, drafting=8, depth=3
    )
    step(batch, shape)  # the first one compiles every tiling
    ours.clear()
    with TorchLaunches() as theirs:
        step(batch, shape)

    assert ours["_attend"] == 32 + 3
    assert ours["_share_out"] == 1 + 3  # once for a forward pass
    small = Counter({name: count for name, count in theirs.counts.items() if name not in PRODUCTS})
    assert small.total() <= 36, small
    assert ours.total() + theirs.counts.total() <= 435
