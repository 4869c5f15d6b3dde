"""A checksum of a tensor that adds up over its slices, so that no rank has to read more than it keeps.

A tensor is seen as a matrix whose columns are its last dimension. Each row and each column has a fixed, odd,
pseudo-random key, and the checksum is the sum of `row key * column key * the element's bits`, modulo 2**64. As the keys
are odd, a change to one element always changes it. It tells checkpoints apart, and is no defence against a forger.

It is part of a model's identity: if its values change, workers of two releases stop failing over to each other.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Region = tuple[range, ...]  # a part of a tensor: a run of indices in each dimension

_MODULUS = 2**64


def checksum(values: Tensor, region: Region, shape: tuple[int, ...]) -> int:
    """The checksum of `values`, which are the contiguous copy of `region` of a tensor of `shape`."""
    if not values.numel():
        return 0
    if not shape:
        return checksum(values.reshape(1), (range(1),), (1,))
    rows = np.zeros(1, np.uint64)  # the region's rows, numbered as in the full tensor
    for run, size in zip(region[:-1], shape[:-1], strict=True):
        rows = np.add.outer(rows * np.uint64(size), _indices(run)).ravel()
    row_keys = _keys(rows * np.uint64(2))
    column_keys = _keys(_indices(region[-1]) * np.uint64(2) + np.uint64(1))
    raw = values.reshape(-1).view(torch.uint8).numpy()
    bits = raw.view(f"<u{values.itemsize}").reshape(len(rows), -1)  # [rows, columns]
    row_sums = np.einsum("ij,j->i", bits, column_keys)  # unsigned sums wrap
    return int(np.dot(row_sums, row_keys))


def combine(parts: Mapping[Region, int], shape: tuple[int, ...]) -> int | None:
    """A full tensor's checksum from those of its regions, which may repeat each other. None if they do not tile it."""
    chosen: list[Region] = []
    for region in sorted(parts, key=_largest_first):
        if not any(_overlap(region, other) for other in chosen):
            chosen.append(region)
    if sum(map(num_elements, chosen)) != math.prod(shape):
        return None
    return sum(parts[region] for region in chosen) % _MODULUS


def num_elements(region: Region) -> int:
    return math.prod(map(len, region))


def _largest_first(region: Region) -> tuple[int, list[int]]:
    return -num_elements(region), [run.start for run in region]


def _overlap(first: Region, second: Region) -> bool:
    return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(first, second, strict=True))


def _indices(run: range) -> NDArray[np.uint64]:
    return np.arange(run.start, run.stop, dtype=np.uint64)


def _keys(positions: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output at each position, made odd."""
    keys: NDArray[np.uint64] = (positions + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys ^= keys >> np.uint64(31)
    keys |= np.uint64(1)
    return keys
