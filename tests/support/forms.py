"""Stored forms that between them take every path of the kernels."""

import torch

from pdspec.kernels.quantized import FP8, Form
from pdspec.quant.unquantized import FORMS as _AT_LOAD

AT_LOAD = {name: projections for name, (projections, _) in _AT_LOAD.items()}
FORMS = AT_LOAD | {
    "awq": Form("int4", 128, torch.float16, zeros=True),
    "gptq-ordered": Form("int8", 32, torch.float16, zeros=True, reordered=True),
    "w8a8": Form("int8", 0, torch.float32, activations="int8"),
    "odd-groups": Form("int4", 48, torch.float32, zeros=True),
    "nvfp4": Form("fp4", 16, FP8, row_scales=True, activations="fp4"),
    "mxfp4": Form("fp4", 32, torch.bfloat16),
    "fp8-channel": Form("fp8", 0, torch.float32, activations="fp8"),
    "mxfp8": Form("fp8", 32, torch.bfloat16, activations="fp8"),
}
