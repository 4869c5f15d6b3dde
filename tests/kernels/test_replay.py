"""The native replay repeats a function that it can, and runs any other eagerly, saying so once."""

import contextlib

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from tests.support.tensors import make_forward_batch, make_kv

SIZE = 64  # also the number of rows in a first recording, so that shapes alone do not tell rows from columns
WEIGHT = torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(0)) / 8
LENGTHS = (3, 1, 64, 90, 5)  # the fourth outgrows the first recording


@pytest.fixture(params=[torch.inference_mode, contextlib.nullcontext], ids=["inference", "autograd"], autouse=True)
def mode(request):
    """Inference mode shows the dispatcher other operations, such as `reshape` for `view` or `clone`."""
    with request.param():
        yield


def network(kernels, middle):
    """Kernels on both sides of `middle(kernels, x, batch)`."""
    matrix = kernels.pack(WEIGHT)

    def forward(batch):
        x = middle(kernels, kernels.embed(matrix, batch.tokens), batch)
        return (kernels.linear(x, matrix),)

    return forward


def batch_of(length):
    tokens = [(length + 7 * i) % SIZE for i in range(length)]
    return make_forward_batch(make_kv(1, 1, 2, torch.float32), (0, 0, tokens))


def expect_the_references_results(kernels, middle):
    recorded = kernels.record(network(kernels, middle))
    reference = network(ReferenceKernels(), middle)
    for length in LENGTHS:
        assert_close(recorded(batch_of(length)), reference(batch_of(length)), atol=1e-4, rtol=1e-4)


def swallows_errors(k, x, batch):
    with contextlib.suppress(Exception):
        x = x * 2
    return x


# What the log must name, and the operation.
NOT_REPLAYABLE = {
    "arithmetic": ("torch's tanh", lambda k, x, batch: x.tanh()),
    "in place": ("torch's mul_", lambda k, x, batch: x.mul_(2)),
    "indexing by garbage": ("torch's index", lambda k, x, batch: WEIGHT[batch.tokens]),
    "a view that copies": ("torch's", lambda k, x, batch: x.view(-1, 8, 8).transpose(1, 2).reshape(-1, SIZE)),
    "a cast": ("torch's", lambda k, x, batch: x.half().float()),
    "a computed weight": ("torch's add", lambda k, x, batch: k.rms_norm(x, WEIGHT[0] + 1, 1e-5)),
    "a new constant": ("new tensor", lambda k, x, batch: k.rms_norm(x, torch.tensor([2.0] * SIZE), 1e-5)),
    "item": ("torch's", lambda k, x, batch: k.scale(x, batch.tokens[-1].item())),
    "tolist": ("torch's tolist", lambda k, x, batch: k.scale(x, batch.tokens.tolist()[0])),
    "numpy": ("torch's numpy", lambda k, x, batch: k.scale(x, float(batch.tokens.numpy().max()))),
    "asarray": ("torch's __array__", lambda k, x, batch: k.scale(x, float(np.asarray(batch.tokens).max()))),
    "len": ("number of tokens", lambda k, x, batch: k.scale(x, 2.0) if len(x) == 1 else x),
    "shape": ("number of tokens", lambda k, x, batch: k.scale(x, x.shape[0])),
    "unpacked shape": ("number of tokens", lambda k, x, batch: k.scale(x, min(*x.shape))),
    "size": ("number of tokens", lambda k, x, batch: k.scale(x, x.size(-2))),
    "numel": ("number of tokens", lambda k, x, batch: k.scale(x, batch.tokens.numel())),
    "the last token": ("slice across tokens", lambda k, x, batch: (k.scale(x[-1:], 2.0), x)[1]),
    "a slice that only long batches feel": ("slice across tokens", lambda k, x, batch: (k.scale(x[:70], 2.0), x)[1]),
    "a row for each head": (
        "view across tokens",
        lambda k, x, batch: k.rms_norm(x.view(-1, 8), WEIGHT[0, :8], 1e-5).view(-1, SIZE),
    ),
    "some columns": ("not contiguous", lambda k, x, batch: k.join(x[:, 9:], x[:, :9])),
    "a strided weight": ("not contiguous", lambda k, x, batch: k.rms_norm(x, WEIGHT[:, 0], 1e-5)),
    "a bias": ("does not come from the batch", lambda k, x, batch: k.add(x, WEIGHT[0])),
    "a caught refusal": ("torch's mul", swallows_errors),
}


@pytest.mark.parametrize("name", NOT_REPLAYABLE)
def test_what_a_replay_cannot_repeat_runs_eagerly_and_is_logged_once(caplog, name):
    named, middle = NOT_REPLAYABLE[name]
    kernels = NativeKernels(1)
    for _ in range(2):  # as the launch check and the engine each record a model
        expect_the_references_results(kernels, middle)
    (line,) = caplog.messages
    assert "misses the fast path" in line
    assert named in line
    assert "test_replay.py:" in line


def test_a_result_that_is_not_by_token_is_returned_in_full(caplog):
    recorded = NativeKernels(1).record(lambda batch: (WEIGHT,))
    assert torch.equal(recorded(batch_of(3))[0], WEIGHT)
    assert "returns a tensor that does not come from the batch" in caplog.text


def test_recording_leaves_a_modules_tensors_alone():
    tokens_seen = torch.zeros(SIZE)

    def count(k, x, batch):
        tokens_seen.index_add_(0, batch.tokens, torch.ones(len(x)))
        return x

    kernels = NativeKernels(1)
    recorded = kernels.record(network(kernels, count))
    for length in LENGTHS:
        recorded(batch_of(length))
    assert tokens_seen.sum() == sum(LENGTHS)


def test_kernels_and_views_that_keep_the_rows_are_replayed(caplog):
    recordings = []

    def middle(k, x, batch):
        recordings.append(isinstance(k, NativeKernels))
        x = x.view(-1, 8, 8).flatten(1).contiguous().float()
        normed = k.rms_norm(x, WEIGHT[len(WEIGHT) - 1], 1e-5)
        return k.add(k.scale(x, x.shape[1] ** 0.5 / x.size(-1)), normed)

    expect_the_references_results(NativeKernels(1), middle)
    assert sum(recordings) == 2
    assert not caplog.messages


def test_an_error_in_a_recording_is_raised_and_leaves_the_kernels_usable():
    kernels = NativeKernels(1)
    with pytest.raises(ZeroDivisionError):
        kernels.record(network(kernels, lambda *_: 1 / 0))(batch_of(3))
    assert kernels.scale(torch.ones(1, 1), 2.0).item() == 2
