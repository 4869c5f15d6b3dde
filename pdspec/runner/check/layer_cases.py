"""Cases for the operations that take each token alone: embedding, products and norms."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pdspec.kernels.matrix import Matrix
from pdspec.kernels.quantized import Quantized, Weight
from pdspec.layers.base import MatrixShape
from pdspec.runner.check.made_up import coarsen, made_up_matrix
from pdspec.runner.check.trial import Comparison, Trial, error_of

# A made-up matrix repeats this many rows, so the reference multiplies only those. No tile's size is a multiple of it.
_PERIOD = 61
_LIGHT_OUTPUTS = 128  # the light check keeps this many of a matrix's outputs, and its ragged edge


def quantize(trial: Trial) -> Iterator[Comparison]:
    """The bits must be equal, or workers of one model would differ."""
    for form in trial.sizes.rounded_forms():
        weight = trial.normal(_PERIOD, 3 * form.group_size + 5, scale=0.02, dtype=trial.sizes.dtype)
        actual = trial.kernels.quantize(weight, form)
        expected = trial.reference.quantize(weight, form)
        bits = [(each.codes, each.scales.view(torch.int16)) for each in (actual, expected)]
        yield Comparison(f"to {form}", error_of(*bits))


def embed(trial: Trial) -> Iterator[Comparison]:
    for shape in trial.sizes.embeddings():
        table, short, repeats = _matrices(trial, shape)
        tokens = torch.cat([trial.integers(0, table.outputs, 17), torch.tensor([0, table.outputs - 1])])
        actual = trial.kernels.embed(table, trial.on_device(tokens))
        expected = trial.reference.embed(short, repeats[tokens])
        yield Comparison(f"a table of {table.outputs} x {table.inputs}", error_of(actual, expected))


def linear(trial: Trial) -> Iterator[Comparison]:
    # Libraries choose their kernels by the number of tokens.
    counts = (1, 7, 40, 300) if trial.thorough else (1, 31)
    for shape in trial.sizes.matrices():
        matrix, short, repeats = _matrices(trial, shape)
        x = trial.normal(max(counts), shape.inputs)
        if shape.form:
            x = coarsen(x)
        expected = trial.reference.linear(x.float(), short)[:, repeats]
        kind = f"{shape.gate}-gated matrix" if shape.gate else "matrix"
        if shape.form:
            kind += f" ({shape.form})"
        for count in counts:
            actual = trial.kernels.linear(trial.on_device(x[:count]), matrix)
            case = f"{count} tokens by a {kind} of {matrix.outputs} x {matrix.inputs}"
            yield Comparison(case, error_of(actual, expected[:count]))


def rms_norm(trial: Trial) -> Iterator[Comparison]:
    eps = trial.sizes.target.eps
    for size in trial.sizes.norm_sizes:
        x = trial.normal(19, size, scale=3)
        x[0] = trial.normal(size, scale=eps**0.5)  # so small that epsilon counts
        weight = 1 + trial.normal(size, scale=0.5, dtype=torch.float32)
        yield trial.compare(f"tokens of size {size}", "rms_norm", x, weight, eps)
        yield trial.compare(
            f"tokens of size {size}, with a residual", "rms_norm", x, weight, eps, trial.normal(19, size)
        )


def join(trial: Trial) -> Iterator[Comparison]:
    size = trial.sizes.target.hidden_size
    for count in (1, 3):
        parts = [trial.normal(11, size) for _ in range(count)]
        yield trial.compare(f"{count} parts of {size}", "join", *parts)


def add(trial: Trial) -> Iterator[Comparison]:
    size = trial.sizes.networks[-1].hidden_size
    yield trial.compare(f"tokens of size {size}", "add", trial.normal(11, size), trial.normal(11, size))


def scale(trial: Trial) -> Iterator[Comparison]:
    size = trial.sizes.target.hidden_size
    for factor in (0.22, size**0.5):
        yield trial.compare(f"tokens of size {size}, by {factor:.3g}", "scale", trial.normal(11, size), factor)


def _matrices(trial: Trial, shape: MatrixShape) -> tuple[Matrix, Matrix, Tensor]:
    """A matrix packed by the kernels; its different rows, packed by the reference; and which of those each row is."""
    outputs = shape.outputs
    if not trial.thorough:
        outputs = min(outputs, _LIGHT_OUTPUTS + outputs % _LIGHT_OUTPUTS)
    halves = 2 if shape.gate else 1
    weight: Weight
    if shape.form:
        weight = made_up_matrix(shape.form, halves * _PERIOD, shape.inputs, trial.sizes.dtype)
    else:
        weight = trial.normal(halves * _PERIOD, shape.inputs, scale=shape.inputs**-0.5, dtype=trial.sizes.dtype)
    bias = trial.normal(halves * _PERIOD, dtype=trial.sizes.dtype) if shape.bias else None
    repeats = torch.arange(outputs) % _PERIOD
    rows = torch.cat([repeats + half * _PERIOD for half in range(halves)])
    repeated_weight: Weight
    if isinstance(weight, Quantized):
        repeated_weight = trial.on_device(weight).rows(trial.on_device(rows))
    else:
        repeated_weight = trial.on_device(weight)[trial.on_device(rows)]
    repeated_bias = None if bias is None else bias[rows]
    matrix = trial.kernels.pack(repeated_weight, repeated_bias, shape.gate)
    return matrix, trial.reference.pack(weight, bias, shape.gate), repeats
