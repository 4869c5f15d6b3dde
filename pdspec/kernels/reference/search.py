"""Rounds a matrix to codes, with the best of several scales for each group.

Plain rounding maps a group's largest weight to the largest code. Here several values near that one are tried. Each
gives codes, and the codes give their least-squares scale. The try with the least squared error wins.

Each weight's error counts in proportion to its size. With equal shares the search clips the largest weights, and
four-bit models then lose more than they do to plain rounding.

Every worker must get the same bits. So each step is one IEEE operation on each element, and sums run in input order.
csrc/kernels/isa/search.h does the same.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from pdspec.kernels.quantized import FP8, FP8_MAX, Codes, Form, Quantized

SCALE_DTYPE = torch.bfloat16  # it has float32's range, and the codes are chosen after it is rounded
# The values to try for a group's largest weight. Integers reach further below 0, and a scale may be negative.
PEAKS: dict[Codes, tuple[float, ...]] = {
    "int4": (-8.0, -8.25, -8.5, -8.75, -9.0, -9.25, -7.75, -7.5, -7.25, -7.0, -6.75, -6.5),
    "int8": (-127.0, -126.0, -125.0, -124.0),
    "fp8": (448.0, 416.0, 384.0, 352.0, 320.0, 288.0),
}

_WEIGHTS_AT_ONCE = 1 << 24
_TINY = 1e-30


def search_scales(weight: Tensor, form: Form) -> Quantized:
    rows_at_once = max(_WEIGHTS_AT_ONCE // weight.shape[1], 1)
    codes, scales = zip(*(_search(rows, form) for rows in weight.split(rows_at_once)), strict=True)
    return Quantized(form, weight.dtype, torch.cat(codes), torch.cat(scales))


def _search(weight: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    outputs, inputs = weight.shape
    groups = form.groups(inputs)
    padded = functional.pad(weight.float(), (0, groups * form.group_size - inputs))
    x = padded.view(outputs, groups, form.group_size).permute(2, 0, 1).contiguous()  # [group_size, outputs, groups]

    highest = x.amax(0)
    lowest = x.amin(0)
    inverse = _inverse_or_zero(torch.where(highest > -lowest, highest, lowest))
    importance = (x * inverse).abs()
    first_peak, *other_peaks = PEAKS[form.codes]
    best, best_gain = _fit(x, importance, inverse * first_peak, form)
    for peak in other_peaks:
        scale, gain = _fit(x, importance, inverse * peak, form)
        better = gain > best_gain
        best = torch.where(better, scale, best)
        best_gain = torch.where(better, gain, best_gain)

    scales = best.to(SCALE_DTYPE)
    values = _nearest_value(x * _inverse_or_zero(scales.float()), form)
    values = values.permute(1, 2, 0).flatten(1)[:, :inputs]
    if form.codes == "fp8":
        return (values + 0.0).to(FP8).view(torch.uint8), scales  # the sum turns -0 into 0
    return (values + form.middle).to(torch.uint8), scales


def _fit(x: Tensor, importance: Tensor, factor: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    """The best scale for the codes of x * factor, and how much it takes off the squared error."""
    values = _nearest_value(x * factor, form)
    weighted = values * importance
    products = _sum_in_order(x * weighted)
    scale = products / _sum_in_order(values * weighted).clamp(min=1)
    return scale, scale * products


def _nearest_value(x: Tensor, form: Form) -> Tensor:
    if form.codes == "fp8":
        return x.clamp(-FP8_MAX, FP8_MAX).to(FP8).float()
    return x.clamp(-form.middle, form.middle - 1).round()


def _sum_in_order(terms: Tensor) -> Tensor:
    return functools.reduce(torch.Tensor.add_, terms.unbind(), torch.zeros_like(terms[0]))


def _inverse_or_zero(x: Tensor) -> Tensor:
    return torch.where(x.abs() > _TINY, x.reciprocal(), 0)
