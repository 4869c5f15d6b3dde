"""The ways in which mixtures of experts are published: each is computed rightly, or refused by name."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pdspec.core.errors import ConfigError
from pdspec.kernels.native import NativeKernels
from pdspec.models.registry import parse_config
from tests.conformance.cases import CASES
from tests.support import formats
from tests.support.checkpoints import save
from tests.support.client import random_prompt
from tests.support.networks import load, logits_in_chunks
from tests.support.ranks import on_ranks

TOKENS = random_prompt(100)
EXPERTS = "model.layers.1.mlp.experts"


def assert_logits_match(folder, oracle, ranks=1, ep_size=1):
    def logits_on(group):
        return logits_in_chunks(load(folder, NativeKernels(1, group=group), ep_size=ep_size).model, TOKENS)

    expected = oracle(torch.tensor([TOKENS])).logits[0]
    for logits in on_ranks(ranks, logits_on):
        assert_close(logits, expected, atol=2e-5 * expected.abs().max().item(), rtol=0)


def tensors_of(folder):
    return load_file(Path(folder, "model.safetensors"))


def saved(name, folder, **options):
    oracle = CASES[name].oracle()
    return save(folder, oracle, torch.float32, **options), oracle


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "granite-moe", "deepseek-v3"])
def test_experts_stacked_as_transformers_holds_them(tmp_path, name):
    folder, oracle = saved(name, tmp_path, save_original_format=False)
    assert any(tensor.endswith("experts.gate_up_proj") for tensor in tensors_of(folder))
    assert_logits_match(folder, oracle)
    assert_logits_match(folder, oracle, ranks=4, ep_size=2)


@pytest.mark.parametrize("stored_as", formats.FORMATS)
def test_stacked_experts_in_every_format(tmp_path, stored_as):
    oracle = CASES["granite-moe-int4"].oracle()
    folder = formats.writer(stored_as)(tmp_path, oracle)
    assert all(len(tensor) == 7 for name, tensor in tensors_of(folder).items() if "input_linear" in name)
    assert_logits_match(folder, oracle, ranks=4, ep_size=2)


def test_stacked_fp8_under_the_names_that_transformers_writes(tmp_path):
    folder, oracle = saved("qwen3-moe-fp8", tmp_path, save_original_format=False)
    changes = {}
    for name, parameter in oracle.named_parameters():
        if parameter.ndim == 3:
            tensors, stored = formats.pack_each(formats.pack_fp8_blocks, name, parameter)
            parameter.copy_(stored)
            changes |= {name: tensors["weight"], f"{name}_scale_inv": tensors["weight_scale_inv"]}
    formats.change_tensors(folder, changes)
    formats.change_config(folder, quantization_config=formats.FORMATS["fp8-blocks"][0])
    assert_logits_match(folder, oracle)


def test_gpt_oss_with_its_experts_apart(tmp_path):
    folder, oracle = saved("gpt-oss", tmp_path)
    tensors = {}
    for name, tensor in tensors_of(folder).items():
        experts, is_expert, own = name.partition(".experts.")
        if not is_expert:
            tensors[name] = tensor
            continue
        kind = "bias" if own.endswith("bias") else "weight"
        for number, each in enumerate(tensor if kind == "bias" else tensor.mT):
            parts = {"down_proj": each} if "down" in own else {"gate_proj": each[0::2], "up_proj": each[1::2]}
            tensors |= {f"{experts}.experts.{number}.{part}.{kind}": rows.clone() for part, rows in parts.items()}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    assert_logits_match(folder, oracle, ranks=2)


def test_a_quantised_router(tmp_path):
    oracle = CASES["qwen3-moe-fp8"].oracle()
    folder = formats.writer("fp8-blocks")(tmp_path, oracle)
    router = oracle.model.layers[1].mlp.gate.weight
    tensors, stored = formats.pack_fp8_blocks("", router)
    router.copy_(stored)
    formats.change_tensors(folder, {f"model.layers.1.mlp.gate.{name}": tensor for name, tensor in tensors.items()})
    assert_logits_match(folder, oracle)


@pytest.mark.parametrize("name", ["deepseek-v3", "glm4-moe"])
def test_mtp_tensors_are_skipped_and_do_not_change_the_identity(tmp_path, name):
    folder, _ = saved(name, tmp_path)
    without = load(folder).digest
    last = {name: tensor for name, tensor in tensors_of(folder).items() if name.startswith("model.layers.1.")}
    mtp = {name.replace("layers.1.", "layers.2."): tensor for name, tensor in last.items()}
    formats.change_tensors(folder, mtp | {"model.layers.2.eh_proj.weight": torch.ones(54, 108)})
    assert load(folder).digest == without


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_the_identity_is_the_same_in_any_layout_and_covers_every_expert(tmp_path, name):
    folder, _ = saved(name, tmp_path)
    digest = load(folder).digest
    for ranks, ep_size in ((2, 1), (3, 3), (4, 2)):
        digests = on_ranks(ranks, lambda group: load(folder, NativeKernels(1, group=group), ep_size=ep_size).digest)  # noqa: B023
        assert set(digests) == {digest}
    last_name, tensor = max((item for item in tensors_of(folder).items() if ".experts." in item[0]), key=lambda x: x[0])
    tensor.view(-1)[-1] += 1
    formats.change_tensors(folder, {last_name: tensor})
    assert load(folder).digest != digest


@pytest.mark.parametrize(
    ("stacked", "changes", "message"),
    [
        (False, {f"{EXPERTS}.3.up_proj.weight": None}, rf"lacks the tensor {EXPERTS}\.3\.up_proj"),
        (False, {f"{EXPERTS}.12.up_proj.weight": torch.ones(37, 54)}, rf"does not explain: {EXPERTS}\.12"),
        (False, {"model.layers.1.mlp.gate.e_score_correction_bias": None}, "lacks the tensor .*correction_bias"),
        (False, {f"{EXPERTS}.down_proj": torch.ones(12, 54, 37)}, "both apart and in"),
        (True, {f"{EXPERTS}.down_proj": torch.ones(11, 54, 37)}, r"is \[11, 54, 37\], but must be a stack of 12"),
        (True, {f"{EXPERTS}.down_proj": torch.ones(12, 37, 54)}, r"is \[37, 54\], but must be \[54, 37\]"),
    ],
)
def test_damaged_experts_are_named(tmp_path, stacked, changes, message):
    folder, _ = saved("deepseek-v3", tmp_path, save_original_format=not stacked)
    formats.change_tensors(folder, changes)
    with pytest.raises(ConfigError, match=message):
        load(folder)


def test_experts_of_one_layer_in_two_forms_are_refused(tmp_path):
    folder = formats.writer("fp8-blocks")(tmp_path, CASES["qwen3-moe-fp8"].oracle())
    module = f"{EXPERTS}.4.down_proj"
    formats.change_tensors(folder, {f"{module}.weight": torch.ones(96, 160), f"{module}.weight_scale_inv": None})
    with pytest.raises(ConfigError, match=rf"{module} are stored differently"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("deepseek-v3", {"index_topk": 2048, "model_type": "deepseek_v32"}, "sparse indexer"),
        ("glm4-moe", {"index_topk": 2048}, "sparse indexer"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek-v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek-v3", {"n_group": 5}, "does not divide"),
        ("deepseek-v3", {"n_group": 12}, "fewer than two"),
        ("deepseek-v3", {"topk_group": 5}, "topk_group"),
        ("deepseek-v3", {"num_experts_per_tok": 7}, "6 experts to choose from"),
        ("deepseek-v3", {"qk_rope_head_dim": 9}, "qk_rope_head_dim"),
        ("deepseek-v3", {"kv_lora_rank": 1024}, "kv_lora_rank"),
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("glm4-moe", {"rope_parameters": {"partial_rotary_factor": 0.25}}, "whole pairs"),
        ("glm4-moe", {"rope_parameters": {"partial_rotary_factor": 2}}, "at most 1"),
        ("gpt-oss", {"swiglu_limit": 10}, "swiglu_limit"),
        ("gpt-oss", {"experts_per_token": 1}, "experts_per_token"),
        ("qwen3-moe", {"mlp_only_layers": "all"}, "mlp_only_layers"),
        ("qwen3-moe", {"use_qk_norm": False}, "use_qk_norm"),
        ("qwen3-moe", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        ("mixtral", {"num_local_experts": 2000}, "only up to 1024"),
        ("mixtral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(name, changes, message):
    raw = json.loads(CASES[name].oracle().config.to_json_string(use_diff=False))
    parse_config(raw)
    with pytest.raises(ConfigError, match=message):
        parse_config(raw | changes)


def test_the_further_keys_of_qwen3_coder_change_nothing():
    raw = json.loads(CASES["qwen3-moe"].oracle().config.to_json_string(use_diff=False))
    further = {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}
    assert parse_config(raw | further) == parse_config(raw)
