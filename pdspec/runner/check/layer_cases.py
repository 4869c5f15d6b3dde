"""Cases for the operations on rows: embedding, products and norms."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pdspec.kernels.interface import Matrix
from pdspec.runner.check.trial import Comparison, Trial, error_of
from pdspec.runner.sizes import MatrixShape

# A made-up matrix repeats this many rows, so the reference multiplies only those. No tile's size is a multiple of it.
_PERIOD = 61
_LIGHT_OUTPUTS = 128  # the light check keeps this many of a matrix's outputs, and its ragged edge


def embed(trial: Trial) -> Iterator[Comparison]:
    for network in trial.sizes.networks:
        table, short, repeats = _matrices(trial, MatrixShape(network.vocab_size, network.width))
        tokens = torch.cat([trial.integers(0, table.outputs, 17), torch.tensor([0, table.outputs - 1])])
        actual = trial.kernels.embed(table, trial.on_device(tokens))
        expected = trial.reference.embed(short, repeats[tokens])
        yield Comparison(f"a table of {table.outputs} x {table.inputs}", error_of(actual, expected))


def linear(trial: Trial) -> Iterator[Comparison]:
    counts = (1, 7, 40, 300) if trial.thorough else (1, 31)  # of rows, by which libraries choose their kernels
    for shape in trial.sizes.matrices():
        matrix, short, repeats = _matrices(trial, shape)
        x = trial.normal(max(counts), shape.inputs)
        expected = trial.reference.linear(x.float(), short)[:, repeats]
        for count in counts:
            actual = trial.kernels.linear(trial.on_device(x[:count]), matrix)
            case = f"{count} rows by a {'gated ' * shape.gated}matrix of {matrix.outputs} x {matrix.inputs}"
            yield Comparison(case, error_of(actual, expected[:count]))


def rms_norm(trial: Trial) -> Iterator[Comparison]:
    eps = trial.sizes.target.eps
    for width in trial.sizes.widths:
        x = trial.normal(19, width, scale=3)
        x[0] = trial.normal(width, scale=eps**0.5)  # so small that epsilon counts
        weight = 1 + trial.normal(width, scale=0.5, dtype=torch.float32)
        yield trial.compare(f"rows of {width}", "rms_norm", x, weight, eps)
        yield trial.compare(f"rows of {width}, with a residual", "rms_norm", x, weight, eps, trial.normal(19, width))


def join(trial: Trial) -> Iterator[Comparison]:
    width = trial.sizes.target.width
    for count in (1, 3):
        parts = [trial.normal(11, width) for _ in range(count)]
        yield trial.compare(f"{count} parts of {width}", "join", *parts)


def add(trial: Trial) -> Iterator[Comparison]:
    width = trial.sizes.networks[-1].width
    yield trial.compare(f"rows of {width}", "add", trial.normal(11, width), trial.normal(11, width))


def _matrices(trial: Trial, shape: MatrixShape) -> tuple[Matrix, Matrix, Tensor]:
    """A matrix packed by the kernels; its different rows, packed by the reference; and which of those each row is."""
    outputs = shape.outputs
    if not trial.thorough:
        outputs = min(outputs, _LIGHT_OUTPUTS + outputs % _LIGHT_OUTPUTS)
    halves = 2 if shape.gated else 1
    weight = trial.normal(halves * _PERIOD, shape.inputs, scale=shape.inputs**-0.5, dtype=trial.sizes.dtype)
    bias = trial.normal(halves * _PERIOD, dtype=trial.sizes.dtype) if shape.bias else None
    repeats = torch.arange(outputs) % _PERIOD
    rows = torch.cat([repeats + half * _PERIOD for half in range(halves)])
    whole = trial.on_device(weight)[trial.on_device(rows)]
    matrix = trial.kernels.pack(whole, None if bias is None else bias[rows], shape.gated)
    return matrix, trial.reference.pack(weight, bias, shape.gated), repeats
