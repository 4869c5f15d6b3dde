import copy

import pytest
import torch
from modelopt.torch import quantization
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file

from tests.formats.compare import TOKENS, assert_loads_as, projections
from tests.support.formats import change_config


def read_back(tensors, name, shape):
    codes = tensors[f"{name}.weight"]
    scale = tensors[f"{name}.weight_scale"]
    if codes.dtype != torch.uint8:
        return FP8QTensor(shape, torch.float32, codes).dequantize(scale=scale.view(-1, 1))
    overall = tensors[f"{name}.weight_scale_2"]
    return NVFP4QTensor(shape, torch.float32, codes).dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})


@pytest.mark.parametrize("preset", ["FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "NVFP4_DEFAULT_CFG"])
def test_modelopt(model, tmp_path, preset):
    oracle = copy.deepcopy(model)
    model.config.architectures = ["LlamaForCausalLM"]
    quantization.quantize(model, getattr(quantization, preset), lambda model: model(torch.tensor([TOKENS])))
    export_hf_checkpoint(model, export_dir=tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, module in projections(oracle).items():
        module.weight.copy_(read_back(tensors, name, module.weight.shape))
    assert_loads_as(tmp_path, oracle)

    change_config(tmp_path, quantization_config=None)  # older exports have only hf_quant_config.json
    assert_loads_as(tmp_path, oracle)
