from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.formats.compare import assert_loads_as, projections


@pytest.mark.parametrize(("block", "scale_fmt"), [((128, 128), "float"), ((128, 128), "ue8m0"), (None, "float")])
def test_transformers_blocks_and_tensors(model, tmp_path, block, scale_fmt):
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt, modules_to_not_convert=["lm_head"])
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = model.state_dict()
    for name, module in projections(model).items():
        tensors |= quantize.convert({f"{name}.weight": [module.weight]})
    model.config.quantization_config = config.to_dict()
    model.save_pretrained(tmp_path, state_dict=tensors)

    reading = FineGrainedFP8Config(weight_block_size=block, dequantize=True)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, quantization_config=reading)
    assert_loads_as(tmp_path, oracle)
