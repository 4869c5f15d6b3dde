"""The forms in which configs and weights are published: each is computed rightly, or refused by name."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pdspec.core.errors import ConfigError
from pdspec.loader.checkpoint import Checkpoint
from pdspec.models.registry import parse_config
from tests.support.checkpoints import random_model, save
from tests.support.client import random_prompt
from tests.support.networks import load, logits_in_chunks

TOKENS = random_prompt(100)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
GEMMA = {"num_hidden_layers": 6, "sliding_window": 9, "query_pre_attn_scalar": 20}


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def write_config(folder, raw):
    Path(folder, "config.json").write_text(json.dumps(raw))


def rewrite_tensors(folder, change):
    file = Path(folder, "model.safetensors")
    save_file(change(load_file(file)), file, metadata={"format": "pt"})


@torch.no_grad()
def assert_logits_match(folder, oracle=None):
    """By default, those of transformers reading the same folder."""
    oracle = oracle or transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = oracle(torch.tensor([TOKENS])).logits[0]
    actual = logits_in_chunks(load(folder).model, TOKENS)
    assert_close(actual, expected, atol=2e-5 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"num_key_value_heads": 4}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": None, "head_dim": 32}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5, "beta_fast": 8}}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 7, "no_rope_layer_interval": 2}),
        ("ministral", {"sliding_window": 11}),
        ("gemma3_text", GEMMA | {"head_dim": 256, "attention_bias": True, "tie_word_embeddings": False}),
    ],
)
def test_options_that_the_conformance_suite_leaves_out(tmp_path, model_type, options):
    assert_logits_match(save(tmp_path, random_model(model_type, **options), torch.float32))


@pytest.mark.parametrize("stored", ["a different head", "an equal head", "only the head"])
def test_a_tied_model_whose_head_is_stored(tmp_path, stored):
    def store_head(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        if stored == "only the head":
            del tensors["model.embed_tokens.weight"]
        head = embedding.flip(0) if stored == "a different head" else embedding.clone()
        return tensors | {"lm_head.weight": head}

    save(tmp_path, random_model(tie_word_embeddings=True), torch.float32)
    digest = load(tmp_path).digest
    rewrite_tensors(tmp_path, store_head)
    assert_logits_match(tmp_path)
    assert (load(tmp_path).digest == digest) == (stored != "a different head")


def test_yarns_attn_factor_is_multiplied_in(tmp_path):
    """transformers does not read it, so the oracle is given the product."""
    product = 0.878 * (1 + 0.1 * torch.tensor(4.0).log().item())
    oracle = random_model("qwen3", rope_parameters=YARN | {"attention_factor": product})
    save(tmp_path, oracle, torch.float32)
    older = {"rope_parameters": None, "rope_scaling": YARN | {"attn_factor": 0.878}}
    write_config(tmp_path, read_config(tmp_path) | older)
    assert_logits_match(tmp_path, oracle)


def test_ministral_under_mistrals_model_type_keeps_its_full_layers(tmp_path):
    oracle = random_model("ministral", sliding_window=9, layer_types=["full_attention", "sliding_attention"])
    save(tmp_path, oracle, torch.float32)
    write_config(tmp_path, read_config(tmp_path) | {"model_type": "mistral", "architectures": ["MistralForCausalLM"]})
    assert_logits_match(tmp_path, oracle)


def test_gemma_3_as_transformers_4_wrote_its_config(tmp_path):
    save(tmp_path, random_model("gemma3_text", **GEMMA), torch.float32)
    raw = read_config(tmp_path)
    for name in ("rope_parameters", "layer_types", "tie_word_embeddings", "_sliding_window_pattern"):
        raw.pop(name, None)
    older = {
        "rope_theta": 5e4,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 3,
        "cache_implementation": "hybrid",
    }
    write_config(tmp_path, raw | older)
    assert load(tmp_path).model.config.windows == (9, 9, 0, 9, 9, 0)
    assert_logits_match(tmp_path)


@pytest.mark.parametrize("original_names", [True, False])
def test_the_language_model_of_a_multimodal_gemma_3(tmp_path, original_names):
    text = random_model("gemma3_text", **GEMMA)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    multimodal = transformers.Gemma3ForConditionalGeneration(config)
    multimodal.model.language_model.load_state_dict(text.model.state_dict())
    save(tmp_path, multimodal, torch.float32, save_original_format=original_names)
    assert_logits_match(tmp_path, text)


def test_the_older_spelling_of_rope_settings_means_the_same(tiny):
    raw = read_config(tiny)
    newer = raw | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5} | LLAMA3}
    older = raw | {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": {"type": "llama3"} | LLAMA3}
    assert parse_config(older) == parse_config(newer) != parse_config(raw)


def test_keys_that_do_not_change_the_arithmetic_are_let_through(tiny):
    raw = read_config(tiny)
    harmless = {
        "_attn_implementation_autoset": True,
        "attention_dropout": 0.1,
        "output_attentions": True,
        "use_flash_attention": True,
        "pretraining_tp": 2,
        "unsloth_version": "2025.1",
        "transformers.js_config": {"kv_cache_dtype": "float16"},
        "max_window_layers": 28,
        "qkv_bias": True,
        "layer_norm_eps": 1e-5,
        "original_max_position_embeddings": 4096,
        "layer_types": ["full_attention"] * 2,
        "rope_interleaved": False,
        "use_mrope": False,
        "final_logit_softcapping": None,
    }
    assert parse_config(raw | harmless) == parse_config(raw)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": 3}, "architectures must be a list"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": "2"}}, "factor must be a positive number"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "attn_factor": 0.9}}, "attn_factor"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "mscale"),
        ({"rope_scaling": YARN | {"surprise": 1}}, "RoPE option surprise"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"model_type": "ministral", "layer_types": ["full_attention"]}, "layer_types"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"embedding_multiplier": 12}, "embedding_multiplier"),
        ({"scale_depth": 1.4}, "scale_depth"),
        ({"clip_qkv": 8}, "clip_qkv"),
        ({"use_qk_norm": True}, "use_qk_norm"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"rope_scaling": YARN, "original_max_position_embeddings": 64}, "original_max_position_embeddings 64"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(tiny, change, named):
    with pytest.raises(ConfigError, match=named):
        parse_config(read_config(tiny) | change)


@pytest.mark.parametrize(
    "change",
    [
        {"final_logit_softcapping": 30.0},
        {"use_bidirectional_attention": True},
        {"hidden_activation": "silu"},
        {"sliding_window": None},
    ],
    ids=str,
)
def test_gemma_3_refuses_the_options_that_it_lacks(change):
    raw = random_model("gemma3_text", **GEMMA).config.to_dict()
    with pytest.raises(ConfigError, match=next(iter(change))):
        parse_config(raw | change)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"model.norm.weight is \[3\].*\[64\]"),
        ({"model.norm.weight": torch.ones(64, dtype=torch.int8)}, "quantised"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(104)}, "up_proj.bias"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused_before_it_is_read(tmp_path, monkeypatch, change, named):
    save(tmp_path, random_model())
    rewrite_tensors(tmp_path, lambda tensors: {name: t for name, t in (tensors | change).items() if t is not None})
    monkeypatch.setattr(Checkpoint, "take", lambda *_, **__: pytest.fail("a tensor was read"))
    with pytest.raises(ConfigError, match=named):
        load(tmp_path)


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    write_config(tmp_path, read_config(tiny))
    assert load(tmp_path, dummy=True).digest == load(tmp_path, dummy=True).digest != load(tiny).digest
    with pytest.raises(ConfigError, match="--load-format dummy"):
        load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(Path(tiny, "model.safetensors").read_bytes()[:5000])
    with pytest.raises(ConfigError, match=r"cannot read .*model\.safetensors"):
        load(tmp_path)


def test_the_digest_follows_contents_and_not_sharding(tiny, tiny_draft, tmp_path):
    assert load(save(tmp_path, random_model(), max_shard_size="60KB")).digest == load(tiny).digest
    assert load(tiny_draft).digest != load(tiny).digest
