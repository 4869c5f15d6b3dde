"""Made-up operands for products with quantised matrices."""

import dataclasses

import torch
from torch import Tensor

from pdspec.kernels.quantized import FP8, Form, Quantized


def made_up_matrix(form: Form, outputs: int, inputs: int, dtype: torch.dtype, seed: int = 0) -> Quantized:
    """Random in every part that `form` has. Its product with inputs of unit size has about unit size."""
    generator = torch.Generator().manual_seed(seed)

    def codes(*shape: int) -> Tensor:
        if form.codes == "fp8":
            return torch.randn(shape, generator=generator).to(FP8).view(torch.uint8)
        return torch.randint(1 << form.bits, shape, generator=generator, dtype=torch.uint8)

    def factors(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator) + 0.5

    groups = form.groups(inputs)
    scales = factors(outputs, groups)
    matrix = Quantized(
        form,
        dtype,
        codes(outputs, inputs),
        scales.to(form.scale_dtype),
        zeros=codes(outputs, groups) if form.zeros else None,
        row_scales=factors(outputs) if form.row_scales else None,
        order=torch.randperm(inputs, generator=generator).int() if form.reordered else None,
    )
    size = matrix.dequantize().square().mean().sqrt() * inputs**0.5
    if matrix.row_scales is not None:
        return dataclasses.replace(matrix, row_scales=matrix.row_scales / size)
    return dataclasses.replace(matrix, scales=(scales / size).to(form.scale_dtype))


def coarsen(x: Tensor) -> Tensor:
    """Activations that int8 and FP8 hold exactly in blocks of any size, so that rounding them hides no fault.

    A token's values are 0 or one magnitude, which differs between tokens.
    """
    return x.round().clamp(-1, 1) * (1 + x[:, :1].abs()).bfloat16().to(x.dtype)
