import copy

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.formats.compare import BF16_WEIGHTS, EXACT, assert_loads_as

SCHEMES = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W4A8", "W4AFP8"]
SCHEMES += ["NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16", "MXFP8"]


def calibrate(module):
    """The library's own scales, from the range of each block of weights."""
    weight = module.weight
    rows, groups = torch.atleast_2d(module.weight_scale).shape
    blocks = weight.view(rows, len(weight) // rows, groups, -1)
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    settings = module.quantization_scheme.weights
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, global_scale)
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
    module.weight_zero_point.copy_(zero.view_as(module.weight_zero_point))


def write_and_read_back(folder, model, oracle, groups, ignore=("lm_head",)):
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    quantised = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in quantised.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for name, module in quantised.items():
        oracle.get_submodule(name).weight.copy_(module.weight)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_preset(model, tmp_path, scheme):
    oracle = copy.deepcopy(model)
    write_and_read_back(tmp_path, model, oracle, {scheme: ["Linear"]})
    assert_loads_as(tmp_path, oracle, BF16_WEIGHTS if "NVFP4" in scheme else EXACT)


def test_mixed_schemes_with_a_quantised_head_and_a_plain_module(model, tmp_path):
    oracle = copy.deepcopy(model)
    groups = {"FP8_DYNAMIC": ["re:.*self_attn.*proj$"], "W4A16": ["re:.*mlp.*proj$"], "W8A16": ["lm_head"]}
    write_and_read_back(tmp_path, model, oracle, groups, ignore=["model.layers.1.mlp.down_proj"])
    assert_loads_as(tmp_path, oracle)
