"""Qwen3-Next and Qwen3.5 as they are published, in each weight format, and the recurrent families that are refused."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from checks import published
from pdspec.core.errors import ConfigError
from pdspec.core.layout import Rank
from pdspec.core.model_config import resolve_dtype
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.models.registry import parse_config
from pdspec.quant.interface import Module, Shard
from pdspec.quant.registry import read_format
from pdspec.quant.skip_list import SkipList
from pdspec.runner.footprint import read_footprint
from pdspec.runner.sizes import Sizes
from tests.conformance import cases
from tests.conformance.test_conformance import TOKENS, assert_near
from tests.support import formats, networks
from tests.support.checkpoints import save
from tests.support.cluster import colocated, make_config
from tests.support.ranks import on_ranks

# Each of two ranks has whole groups of 128.
WIDE_GROUPS = {"linear_value_head_dim": 64, "head_dim": 64, "shared_expert_intermediate_size": 256}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 54}


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_checkpoint_with_a_vision_tower_loads_for_text(tmp_path, name, tied):
    case = cases.CASES[name]
    text = case.oracle()
    text.config.tie_word_embeddings = tied
    text.config.rope_parameters |= {"mrope_section": [1, 1, 1], "mrope_interleaved": True}
    family = case.model_type.removesuffix("_text")
    config = transformers.AutoConfig.for_model(
        family, text_config=text.config.to_dict(), vision_config=VISION, tie_word_embeddings=tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
    model.requires_grad_(False).lm_head.load_state_dict(text.lm_head.state_dict())
    model.model.language_model.load_state_dict(text.model.state_dict())
    folder = save(tmp_path, model, torch.float32)
    assert any(".visual." in name for name in load_file(tmp_path / "model.safetensors"))
    actual = networks.logits_in_chunks(networks.load(folder).model, TOKENS)
    assert_near(actual, model(torch.tensor([TOKENS])).logits[0])


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_the_mtp_layer_of_a_checkpoint_with_a_vision_tower_is_the_default_draft(tmp_path, name):
    case = dataclasses.replace(cases.CASES[name], write_draft=cases.OWN_MTP)
    target = cases.write_case(case, tmp_path).target
    with colocated(target, "--no-speculative-adaptive") as server:
        expected = server.generate(TOKENS[:20], 40, temperature=100, sampling_seed=0)

    tensors = load_file(Path(target, "model.safetensors"))
    moved = {name.replace("model.", "model.language_model."): each for name, each in tensors.items()}
    formats.change_tensors(target, dict.fromkeys(tensors) | moved | {"model.visual.pos_embed.weight": torch.ones(3)})
    file = Path(target, "config.json")
    text = json.loads(file.read_text()) | {"architectures": None}
    file.write_text(json.dumps({"model_type": case.model_type.removesuffix("_text"), "text_config": text}))
    for flags in ("", "--speculative-algorithm NEXTN"):
        with colocated(target, f"--no-speculative-adaptive {flags}") as server:
            assert server.engines[0].info.fingerprint.drafter.startswith("MTP")
            actual = server.generate(TOKENS[:20], 40, temperature=100, sampling_seed=0)
        assert actual["output_ids"] == expected["output_ids"]
        assert actual["meta_info"]["spec_verify_ct"] < 30


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe_text"])
@pytest.mark.parametrize("weights", [*formats.FORMATS, "int4", "int8", "fp8"])
def test_every_weight_format_on_one_rank_and_on_two(tmp_path, family, weights):
    options = {"quantization": weights}
    if weights in formats.FORMATS:
        options = {"write_target": formats.writer(weights)}
    case = cases.Case(family, cases.HYBRID_MOE_BLOCKS | WIDE_GROUPS, lambda case, folder: "", **options)
    written = cases.write_case(case, tmp_path)
    expected = written.oracle(torch.tensor([TOKENS])).logits[0]

    def logits_on(group):
        model = written.load(NativeKernels(1, group=group))
        return networks.logits_in_chunks(model, TOKENS)

    for size in (1, 2):
        assert_near(on_ranks(size, logits_on)[0], expected, 1e-4)


def test_a_formats_config_may_name_modules_as_a_checkpoint_with_a_vision_tower_does():
    group = formats.W8A8 | {"targets": [r"re:model\.language_model\.layers\.\d+\.linear_attn"]}
    settings = formats.compressed("int-quantized", group) | {"ignore": ["model.language_model.layers.1.mlp"]}
    raw = {"quantization_config": settings}
    module = Module("model.layers.0.linear_attn.in_proj_z", {})
    assert read_format(raw).scheme(module).form(Shard(module.name, 32, 32, range(32), range(32))).codes == "int8"
    assert "model.layers.1.mlp.up_proj" in SkipList(raw) and "model.layers.0.mlp.up_proj" not in SkipList(raw)


def test_the_published_configs(tmp_path):
    small = parse_config(published.QWEN35_SMALL)
    assert (len(small.delta_net.layers), small.rope.rotated(small.head_dim), small.tied_head) == (18, 64, True)
    assert resolve_dtype(published.QWEN35_SMALL, "auto") == "bfloat16"
    config = make_config(published.write_config(tmp_path, published.QWEN3_NEXT_80B).path, "--load-format dummy")
    footprint = read_footprint(config, Rank())
    assert footprint.weight_bytes / 2e9 == pytest.approx(79.7, abs=0.1)
    assert footprint.token_bytes == 12 * 2 * 2 * 256 * 2
    assert footprint.reserve_bytes == 3 * 36 * (32 * 128 * 128 + 3 * 8192) * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_num_value_heads": 24}, "linear_num_value_heads .24. is not a multiple"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is 1"),
        ({"linear_key_head_dim": 512}, "linear_key_head_dim is 512"),
        ({"layer_types": ["linear_attention"] * 48}, "needs layers of both"),
        ({"full_attention_interval": 1}, "needs layers of both"),
        ({"layer_types": ["sliding_attention"] * 48}, "layer_types must be"),
        ({"attn_output_gate": False}, "attn_output_gate False is not supported"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid' is not supported"),
        ({"mamba_ssm_dtype": "bfloat16"}, "mamba_ssm_dtype 'bfloat16' is not supported"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(published.QWEN3_NEXT_80B | changes)


@pytest.mark.parametrize(
    "model_type",
    [
        *("mamba", "mamba2", "falcon_mamba", "jamba", "bamba", "zamba2", "falcon_h1", "nemotron_h"),
        *("granitemoehybrid", "lfm2", "minimax", "rwkv", "recurrent_gemma", "olmo_hybrid", "kimi_linear"),
    ],
)
def test_another_recurrent_family_is_refused_by_name(model_type):
    with pytest.raises(ConfigError, match=f"model_type {model_type}. has recurrent layers"):
        parse_config(transformers.AutoConfig.for_model(model_type).to_dict())


def test_a_hybrid_draft_and_too_many_ranks_are_refused(tmp_path_factory):
    target = cases.write("qwen3.5", tmp_path_factory.getbasetemp()).target
    config = make_config(target, f"--speculative-algorithm STANDALONE --speculative-draft-model-path {target}")
    with pytest.raises(ConfigError, match="a standalone draft cannot be a hybrid model"):
        Sizes.read(config, ReferenceKernels())
    with pytest.raises(ConfigError, match="--tp-size 6 leaves a rank with none of a delta net's 5 key heads"):
        on_ranks(6, lambda group: Sizes.read(make_config(target), ReferenceKernels(group=group)))
