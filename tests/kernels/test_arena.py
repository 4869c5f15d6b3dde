"""Where packed weights lie in memory."""

import itertools

import torch

from pdspec.device.memory import Arena
from pdspec.kernels.native import NativeKernels

MIB = 1 << 20


def test_buffers_are_aligned_and_never_overlap():
    """The sizes fill a region, pass its end and exceed a whole one. Nothing is touched, so they take no memory."""
    arena = Arena(streams=4)
    sizes = [1, 65, 200 * MIB, 100 * MIB + 1, 300 * MIB + 7, 64]
    buffers = [arena.take(size) for size in sizes]
    assert [buffer.shape for buffer in buffers] == [(4, size) for size in sizes]
    spans = sorted((stream.data_ptr(), len(stream)) for buffer in buffers for stream in buffer)
    assert all(start % 64 == 0 for start, _ in spans)
    assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))


def test_even_a_small_matrix_has_its_streams_far_apart_and_in_different_cache_sets():
    streams = NativeKernels(1).pack(torch.randn(64, 64)).data
    assert streams.stride(0) > 4 * MIB
    assert len({stream.data_ptr() % 4096 for stream in streams}) == len(streams) == 4
