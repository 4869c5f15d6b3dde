"""A model's identity lasts from release to release. If a value here changes, streams cannot fail over in an upgrade."""

import dataclasses

import pytest

from pdspec.core.identity import identify
from pdspec.core.model_config import ModelConfig
from pdspec.core.worker import TextAssets
from pdspec.models.registry import families, parse_config
from pdspec.spec.drafters.eagle.config import HeadConfig, parse_head

SIZES = {
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA = parse_config(SIZES | {"model_type": "llama"})
TEXT = TextAssets("{}", "{{ messages }}", "{}", (1, 2), "{}")

IDENTITIES = {
    "llama": "v1-bb5164780cb0b233",
    "mistral": "v1-60cc70b7b016ca00",
    "ministral": "v1-cc0cc33e4daa70b3",
    "qwen2": "v1-b329722705f2392f",
    "mimo": "v1-60550263bafabc19",
    "qwen3": "v1-c9c16f72ac4e3919",
    "smollm3": "v1-971ca92a814ce18b",
    "granite": "v1-2cf848e2e24662c3",
    "gemma3_text": "v1-2c88afff4d85028c",
    "mixtral": "v1-fa6e555b3f70a17d",
    "granitemoe": "v1-1c5b63af75c47f0c",
    "gpt_oss": "v1-fb8cec50eb4a3233",
    "qwen2_moe": "v1-a4d05c0d1e1b347f",
    "qwen3_moe": "v1-bbac23b1361d19de",
    "glm4_moe": "v1-3451d900a73622ac",
    "deepseek_v2": "v1-3a09fbf658c801cb",
    "deepseek_v3": "v1-84957d722c832b67",
    "kimi_k2": "v1-6ccc70d77d86821d",
    "qwen3_next": "v1-eb1a19066ab5c153",
    "qwen3_5_text": "v1-c4b4f3d3816f1d14",
    "qwen3_5_moe_text": "v1-462719dbf0e4c44c",
    "idefics3": "v1-ee0d6ba7bfe70503",
    "qwen2_5_vl": "v1-0b34c93c573e1179",
    "qwen3_vl": "v1-b98a9feeec1961e4",
    "qwen3_vl_moe": "v1-63f8cb7bf73ec7d6",
}
UNIFORM = {"num_local_experts": 16, "num_experts_per_tok": 2}
QWEN = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DEEPSEEK = {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = DEEPSEEK | {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
EXPERTS = {
    "mixtral": UNIFORM,
    "granitemoe": UNIFORM,
    "gpt_oss": UNIFORM,
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 48},
    "qwen3_moe": QWEN,
    "qwen3_vl_moe": QWEN,
    "qwen3_next": QWEN | {"shared_expert_intermediate_size": 48},
    "qwen3_5_moe_text": QWEN | {"shared_expert_intermediate_size": 48},
    "glm4_moe": DEEPSEEK,
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "kimi_k2": LATENT,
}


@pytest.mark.parametrize("model_type", IDENTITIES)
def test_a_familys_identity_stays_as_it_is(model_type):
    raw = SIZES | EXPERTS.get(model_type, {}) | {"model_type": model_type}
    assert identify(parse_config(raw)) == IDENTITIES[model_type]


def test_every_family_is_held_to_that():
    ours = {family for family in families().values() if family.__module__.startswith("pdspec.")}
    assert {families()[model_type] for model_type in IDENTITIES} == ours


def test_those_of_scaled_rope_a_head_and_a_tokenizer_stay_as_they_are():
    yarn = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.878}
    assert identify(parse_config(SIZES | {"model_type": "qwen3", "rope_scaling": yarn})) == "v1-97c3a4d9149cd8d3"
    head = parse_head(SIZES | {"num_hidden_layers": 1, "draft_vocab_size": 500}, set(), "EAGLE3", LLAMA)
    assert identify(head, "digest") == "v1-52599728efcd7f88"
    assert identify(TEXT) == "v1-2f8f0500dad4d597"


def test_a_new_field_changes_only_the_models_that_use_it():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(ModelConfig):
        experts: int = 0
        note: str = ""  # not listed, so it never counts

        IDENTITY = ("experts", *ModelConfig.IDENTITY)

    assert identify(Later(**vars(LLAMA), note="new")) == identify(LLAMA)
    assert identify(Later(**vars(LLAMA), experts=8)) != identify(LLAMA)


@pytest.mark.parametrize(("record", "cosmetic"), [(TextAssets, set()), (HeadConfig, {"dialect", "layer_name"})])
def test_no_field_is_left_out_by_mistake(record, cosmetic):
    assert {field.name for field in dataclasses.fields(record)} - set(record.IDENTITY) == cosmetic
