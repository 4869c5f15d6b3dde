import pytest
import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from transformers import AutoModelForCausalLM

from tests.formats.compare import assert_loads_as, projections
from tests.support.checkpoints import save
from tests.support.client import random_prompt


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 4, "group_size": 128, "sym": True, "desc_act": False, "format": "gptq"},
        {"bits": 4, "group_size": 32, "sym": False, "desc_act": True, "format": "gptq_v2"},
        {"bits": 8, "group_size": 64, "sym": False, "desc_act": True, "format": "gptq"},
        {"bits": 8, "group_size": -1, "sym": True, "desc_act": False, "format": "gptq_v2"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_gptqmodel(model, tmp_path, monkeypatch, settings):
    monkeypatch.chdir(tmp_path)  # it writes logs there
    source = save(tmp_path / "source", model, torch.float16)
    oracle = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    folder = str(tmp_path / "quantised")
    config = QuantizeConfig(**settings, act_group_aware=False, device="cpu", offload_to_disk=False)
    writer = GPTQModel.load(source, config, dtype=torch.float16)
    samples = [{"input_ids": random_prompt(256, seed), "attention_mask": [1] * 256} for seed in range(3)]
    writer.quantize(samples, backend=BACKEND.GPTQ_TORCH)
    writer.save(folder)

    reader = GPTQModel.load(folder, device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.float16)
    for name, module in projections(oracle).items():
        packed = reader.model.get_submodule(name)
        packed.scales = packed.scales.float()  # or it rounds the weights to fp16
        module.weight.copy_(packed.dequantize_weight().T)
    assert_loads_as(folder, oracle)
