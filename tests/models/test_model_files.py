"""Logits against transformers, on small random checkpoints of every family."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.core.model_config import parse_config
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.layers.causal_lm import Decoder
from pdspec.loader import hub
from pdspec.loader.checkpoint import open_weights
from tests.support.checkpoints import random_model, save
from tests.support.client import random_prompt
from tests.support.tensors import make_kv, make_rows

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": (
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5} | LLAMA3},
    ),
    "llama-linear-biased": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        },
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral-windowed": ("mistral", {"sliding_window": 24}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-windowed": ("qwen2", {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3-yarn": (
        "qwen3",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 128,
                "rope_theta": 1e4,
            }
        },
    ),
}


def load(folder, kernels=None, dtype=torch.float32, dummy=False):
    source = ModelSource(str(folder), dummy=dummy)
    return Decoder(parse_config(hub.read_config(source)), open_weights(source, dtype), kernels or NativeKernels(2), 200)


def logits_in_chunks(decoder, kernels, tokens, dtype):
    config = decoder.config
    kv = make_kv(config.kv_heads, config.layers, config.head_dim, dtype)
    forward = kernels.record(lambda rows: decoder.forward(rows, kv))
    chunks = [(0, 5), (5, 90), (90, 91), (91, len(tokens))]  # the second outgrows the first recording
    return torch.cat([decoder.logits(forward(make_rows(kv, (1, a, tokens[a:b])))[0]) for a, b in chunks])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 2e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)], ids=str
)
def test_logits_match_transformers(tmp_path, name, dtype, error):
    family, overrides = FAMILIES[name]
    oracle, tokens = random_model(family, **overrides), random_prompt(100)
    for parameter in oracle.parameters():
        parameter.copy_(parameter.to(dtype))
    expected = oracle(torch.tensor([tokens])).logits[0]
    save(tmp_path, oracle, dtype, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    for kernels in (NativeKernels(2), ReferenceKernels()):
        logits = logits_in_chunks(load(tmp_path, kernels, dtype), kernels, tokens, dtype)
        assert_close(logits, expected, atol=error * expected.abs().max().item(), rtol=0)


def test_the_older_spelling_of_rope_settings_means_the_same(tiny):
    raw = hub.read_config(ModelSource(tiny))
    newer = raw | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5} | LLAMA3}
    older = raw | {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": {"type": "llama3"} | LLAMA3}
    assert parse_config(older) == parse_config(newer) != parse_config(raw)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(tiny, change, named):
    with pytest.raises(ConfigError, match=named):
        parse_config(hub.read_config(ModelSource(tiny)) | change)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight is \[3\].*\[64\]"),
        ({"model.norm.weight": torch.ones(64, dtype=torch.int8)}, "quantised"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(104)}, "up_proj.bias"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(tiny, tmp_path, change, named):
    tensors = load_file(Path(tiny, "model.safetensors")) | change
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(hub.read_config(ModelSource(tiny))))
    with pytest.raises(ConfigError, match=named):
        load(tmp_path)


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    (tmp_path / "config.json").write_text(Path(tiny, "config.json").read_text())
    assert load(tmp_path, dummy=True).digest == load(tmp_path, dummy=True).digest != load(tiny).digest
    with pytest.raises(ConfigError, match="--load-format dummy"):
        load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(Path(tiny, "model.safetensors").read_bytes()[:5000])
    with pytest.raises(ConfigError, match=r"cannot read .*model\.safetensors"):
        load(tmp_path)


def test_the_digest_follows_contents_and_not_sharding(tiny, tiny_draft, tmp_path):
    assert load(save(tmp_path, random_model(), max_shard_size="60KB")).digest == load(tiny).digest
    assert load(tiny_draft).digest != load(tiny).digest
