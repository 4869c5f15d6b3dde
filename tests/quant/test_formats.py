"""Checkpoints that are written from their formats' descriptions: sound ones load exactly, and bad ones are refused."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from pdspec.core.errors import ConfigError
from pdspec.kernels.native import NativeKernels
from pdspec.launch.cli import main
from pdspec.runner.load import load_runner
from tests.support import formats
from tests.support.checkpoints import random_model, save
from tests.support.client import random_prompt
from tests.support.cluster import PLAIN, make_config
from tests.support.formats import FORMATS, FP8, change_config, change_tensors
from tests.support.networks import load, logits_in_chunks
from tests.support.ranks import on_ranks

TOKENS = random_prompt(100)
DOWN = "model.layers.1.mlp.down_proj"
UP = "model.layers.1.mlp.up_proj"
REMEDY = "(Use a checkpoint|[Qq]uantise (it|the checkpoint) again|Check that the files|config.json)"


def write(folder, name, **sizes):
    model = random_model(**formats.SIZES | sizes)
    formats.writer(name)(folder, model)
    return model


def stored(folder, name):
    return load_file(folder / "model.safetensors")[name]


def assert_loads_as(folder, oracle, size=1):
    expected = oracle(torch.tensor([TOKENS])).logits[0]
    for logits in on_ranks(size, lambda g: logits_in_chunks(load(folder, NativeKernels(1, group=g)).model, TOKENS)):
        assert_close(logits, expected, atol=2e-5 * expected.abs().max().item(), rtol=0)


def launch(folder, flags=""):
    return load_runner(make_config(folder, f"{PLAIN} {flags}"), NativeKernels(1), check=False)


@pytest.mark.parametrize("name", FORMATS)
def test_each_loads_with_no_flag_on_one_rank_and_on_two(tmp_path, name):
    oracle = write(tmp_path, name)
    assert_loads_as(tmp_path, oracle)
    assert_loads_as(tmp_path, oracle, size=2)


def test_a_module_that_is_stored_in_16_bits_loads_whatever_the_skip_list_says(tmp_path):
    oracle = write(tmp_path, "awq")
    gone = dict.fromkeys(f"{DOWN}.{name}" for name in ("qweight", "qzeros", "scales"))
    change_tensors(tmp_path, gone | {f"{DOWN}.weight": oracle.get_submodule(DOWN).weight})
    assert_loads_as(tmp_path, oracle)


def test_gptqs_overrides_for_a_module_and_its_empty_biases(tmp_path):
    def pack(name, weight):
        tensors, weight = formats.pack_gptq(name, weight, 8 if "down" in name else 4, formats.in_order, symmetric=True)
        return tensors | {"bias": torch.zeros(len(weight))}, weight

    oracle = random_model(**formats.SIZES)
    settings = formats.GPTQ | {"bits": 4, "dynamic": {r"+:.*\.down_proj": {"bits": 8}}}
    formats.write(tmp_path, oracle, torch.float32, settings, pack)
    assert_loads_as(tmp_path, oracle)
    change_tensors(tmp_path, {f"{DOWN}.bias": torch.ones(96)})
    with pytest.raises(ConfigError, match=f"{DOWN}.bias is not zero"):
        load(tmp_path)


def test_modelopts_settings_may_be_in_a_file_of_their_own(tmp_path):
    oracle = write(tmp_path, "nvfp4")
    change_config(tmp_path, quantization_config=None)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_loads_as(tmp_path, oracle)


@pytest.mark.parametrize("name", FORMATS)
def test_made_up_weights_have_the_formats_size(tmp_path, name):
    write(tmp_path, name)
    real = launch(tmp_path).sizes.weight_bytes
    (tmp_path / "model.safetensors").unlink()
    loaded = launch(tmp_path, "--load-format dummy")
    assert loaded.sizes.weight_bytes == pytest.approx(real, rel=0.05)
    assert logits_in_chunks(loaded.target, TOKENS).isfinite().all()


def with_weights(**changes):
    return formats.compressed("pack-quantized", {"targets": ["Linear"], "weights": formats.W8A8["weights"] | changes})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method bitsandbytes.* only one of awq"),
        ("awq", {"version": "gemv"}, "AWQ's version gemv"),
        ("awq", {"bits": 3}, "AWQ with 3 bits"),
        ("awq", {"group_size": 24}, "model.layers.0.*: a group size of 24"),
        ("awq", {"group_size": 16}, r"model.layers.0.*qzeros is \[3, 16\], but must be \[6, 16\]"),
        ("awq", {"group_size": "32"}, "group_size must be"),
        ("gptq", {"bits": 3}, "model.layers.0.*: GPTQ with 3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ's format marlin"),
        ("gptq", {"desc_act": False}, "model.layers.0.*g_idx is in activation order"),
        ("gptq", {"dynamic": {"(": {}}}, "not a regular expression"),
        ("gptq-symmetric", {"checkpoint_format": "gptq_v2"}, "model.layers.0.*qzeros is not symmetric"),
        ("fp8-blocks", {"fmt": "e5m2"}, "FP8 in the format e5m2"),
        ("fp8-blocks", {"weight_block_size": [128]}, "weight_block_size must be two positive integers"),
        ("nvfp4", {"quant_algo": "W4A8_AWQ"}, "quant_algo W4A8_AWQ"),
        ("w4a16-ordered", with_weights(num_bits=3), "model.layers.0.*: a weight of type int3"),
        ("w4a16-ordered", with_weights(strategy="attn_head"), "model.layers.0.*: the strategy attn_head"),
        ("w4a16-ordered", {"format": "marlin-24"}, "model.layers.0.*: the format marlin-24"),
        ("w4a16-ordered", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("w4a16-ordered", {"transform_config": {"config_groups": {"v": {}}}}, "transform_config"),
    ],
)
def test_a_scheme_that_is_unsupported_or_misdescribed_is_refused(tmp_path, name, change, message):
    write(tmp_path, name)
    change_config(tmp_path, quantization_config=FORMATS[name][0] | change)
    with pytest.raises(ConfigError, match=message) as refusal:
        launch(tmp_path)
    refusal.match(REMEDY)


SCALES = [
    ("awq", "scales", torch.inf),
    ("gptq", "scales", torch.nan),
    ("fp8-blocks", "weight_scale_inv", torch.nan),
    ("fp8-tensor", "weight_scale", torch.inf),
    ("w4a16-ordered", "weight_scale", -torch.inf),
    ("w8a8-mxfp4", "weight_scale", 255),
    ("nvfp4", "weight_scale", torch.nan),
    ("nvfp4", "weight_scale_2", torch.inf),
]


@pytest.mark.parametrize(("name", "tensor", "value"), [*SCALES, ("fp8-tensor", "weight", torch.nan)])
def test_a_value_that_is_not_finite_is_refused(tmp_path, name, tensor, value):
    write(tmp_path, name)
    damaged = stored(tmp_path, f"{DOWN}.{tensor}")
    damaged.view(-1)[-1] = value
    change_tensors(tmp_path, {f"{DOWN}.{tensor}": damaged})
    with pytest.raises(ConfigError, match=f"{DOWN}.{tensor} has a value that is not finite.*{REMEDY}"):
        launch(tmp_path)


@pytest.mark.parametrize(("name", "tensor"), [*(scale[:2] for scale in SCALES), ("awq", "qzeros"), ("gptq", "g_idx")])
def test_a_missing_tensor_is_refused_even_by_a_dry_run(tmp_path, name, tensor, capsys):
    write(tmp_path, name)
    change_tensors(tmp_path, {f"{DOWN}.{tensor}": None})
    message = f"lacks the tensor {DOWN}.{tensor}. Check that the files"
    with pytest.raises(ConfigError, match=message):
        launch(tmp_path)
    assert main(["serve", "--dry-run", "--model", str(tmp_path)]) == 2
    assert message in capsys.readouterr().out


def test_an_activation_order_that_is_out_of_range_or_differs_between_stacked_modules_is_refused(tmp_path):
    write(tmp_path, "gptq")
    groups = stored(tmp_path, f"{UP}.g_idx")
    for damaged, message in ((groups + 1, "g_idx must hold groups from 0 to 2"), (groups.flip(0), "have different")):
        change_tensors(tmp_path, {f"{UP}.g_idx": damaged})
        with pytest.raises(ConfigError, match=f"{UP}.{message}.*{REMEDY}"):
            launch(tmp_path)


def test_stacked_modules_in_different_forms_are_refused(tmp_path):
    oracle = write(tmp_path, "fp8-tensor")
    change_tensors(tmp_path, {f"{UP}.weight": oracle.get_submodule(UP).weight, f"{UP}.weight_scale": None})
    with pytest.raises(ConfigError, match=f"gate_proj and {UP} are stored differently.*{REMEDY}"):
        launch(tmp_path)


def test_quantised_tensors_with_no_settings_are_refused(tmp_path):
    write(tmp_path, "fp8-tensor")
    change_config(tmp_path, quantization_config=None)
    with pytest.raises(ConfigError, match=f"model.layers.0.* is {FP8}, and config.json does not say how"):
        launch(tmp_path)


@pytest.mark.parametrize("flags", ["", "--quantization int4"])
def test_a_group_that_a_rank_would_cut_is_refused(tmp_path, flags, capsys):
    if flags:
        save(tmp_path, random_model(**formats.SIZES | {"head_dim": 24}))
    else:
        write(tmp_path, "awq", head_dim=24)
    assert main(f"serve --dry-run --model {tmp_path} {flags}".split()) == 0
    assert main(f"serve --dry-run --model {tmp_path} {flags} --tp-size 2".split()) == 2
    message = "--tp-size 2 would cut model.layers.0.self_attn.o_proj at input 48 of 96, inside a group of 32"
    assert message in capsys.readouterr().out

    def refusal(group):
        with pytest.raises(ConfigError, match=f"{message}.*use a --tp-size"):
            load_runner(make_config(tmp_path, flags), NativeKernels(1, group=group), check=False)

    on_ranks(2, refusal)


@pytest.mark.parametrize(
    ("name", "agree", "disagree"),
    [
        ("awq", "awq awq_marlin unquant", "gptq int4"),
        ("gptq", "gptq gptq_marlin", "awq int8"),
        ("fp8-blocks", "fp8 w8a8_fp8", "modelopt_fp8"),
        ("nvfp4", "modelopt modelopt_fp4", "modelopt_fp8 fp8"),
        ("w8a8-mxfp4", "compressed-tensors w8a8_int8", "w8a8_fp8"),
    ],
)
def test_sglangs_names_must_agree_with_the_checkpoint(tmp_path, name, agree, disagree):
    write(tmp_path, name)
    precision = launch(tmp_path).dtype
    assert {launch(tmp_path, f"--quantization {value}").dtype for value in agree.split()} == {precision}
    for value in disagree.split():
        with pytest.raises(ConfigError, match=f"--quantization is {value}, but the checkpoint is already quantised"):
            launch(tmp_path, f"--quantization {value}")


@pytest.mark.parametrize(
    ("name", "dtype", "said"),
    [
        ("awq", "float16", "int4 in groups of 32 with zero points; their activations are int8, which is narrower"),
        ("awq", "float32", "their activations are float32"),
        ("nvfp4", "bfloat16", "their activations are int8, which is wider than the format's fp4"),
        ("fp8-tensor", "bfloat16", "which is wider than the format's fp8"),
        ("w8a8-mxfp4", "float32", "float32, which is wider than the format's int8"),
    ],
)
def test_the_log_says_where_activations_differ_from_the_formats(tmp_path, name, dtype, said, caplog):
    write(tmp_path, name)
    with caplog.at_level(logging.INFO, "pdspec"):
        launch(tmp_path, f"--dtype {dtype}")
    assert said in caplog.text


def test_modelopt_may_mix_its_algorithms(tmp_path):
    def pack(name, weight):
        return formats.pack_nvfp4(name, weight) if "mlp" in name else formats.pack_fp8_tensor(name, weight)

    oracle = random_model(**formats.SIZES)
    names = [name for name, _ in oracle.named_modules() if name.endswith("_proj")]
    layers = {name: {"quant_algo": "W4A16_NVFP4" if "mlp" in name else "FP8"} for name in names}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    formats.write(tmp_path, oracle, torch.float32, settings, pack)
    assert_loads_as(tmp_path, oracle)
