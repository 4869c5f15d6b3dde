"""What --dry-run says of a layout, from config.json alone, is what a launch then does."""

import re

import pytest
import torch

from checks import published
from pdspec.core.layout import Rank
from pdspec.kernels.native import NativeKernels
from pdspec.launch.cli import main
from pdspec.launch.footprints import read_footprints
from pdspec.runner.load import load_runner
from pdspec.runner.plan import Planner
from tests.conformance import cases
from tests.support import formats
from tests.support.client import random_prompt
from tests.support.cluster import PLAIN, make_config, split
from tests.support.ranks import on_ranks

SHORT_QWEN = published.with_layers(published.QWEN3_235B_FP8, 2)


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, flags):
        folder = published.write_config(tmp_path, config).path
        status = main(f"serve --dry-run --model {folder} {flags}".split())
        return status, capsys.readouterr().out

    return run


def number(pattern, text):
    return float(re.search(pattern, text)[1].replace(",", ""))


def test_deepseek_v3_on_eight_gpus(plan):
    status, out = plan(published.DEEPSEEK_V3, "--tp 8 --ep 8 --device-memory 141GB --prompt-tokens 8Ki")
    assert status == 0
    weights = number(r"each rank holds ([\d.]+) GB of weights", out) * 1e9
    assert 671e9 / 8 < weights < 1.08 * 671e9 / 8  # some modules are on every rank, and some are in 16 bits
    token_bytes = 61 * (512 + 64) * 2
    assert f"{token_bytes / 1e3:.1f} kB of KV for a token" in out
    assert f"8,192 tokens moves {8 * 8192 * token_bytes / 1e9:.1f} GB" in out
    assert number(r"pool holds ([\d,]+) tokens", out) == pytest.approx((0.85 * 141e9 - weights) / token_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("config", "flags", "problem", "advice"),
    [
        (published.DEEPSEEK_V3, "--tp 8 --device-memory 80GiB", "does not fit", "--tp-size 16"),
        (SHORT_QWEN, "--tp 16 --device-memory 80GiB", "room for only 12", "--tp-size 16 --ep-size 2"),
        (SHORT_QWEN | {"num_attention_heads": 4}, "--tp 8 --device-memory 80GiB", "attention heads", "--tp-size 4"),
        (published.GPT_OSS_120B, "--device-memory 80GB --max-total-tokens 1M", "room for only", "--tp-size 2"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_one_that_can(plan, config, flags, problem, advice):
    status, out = plan(config, flags)
    assert status == 2
    assert re.search(f"refused: .*{problem}.*This works: {advice}$", out, re.MULTILINE)
    assert plan(config, f"{flags} {advice}")[0] == 0


def test_no_layout_is_made_up(plan):
    status, out = plan(published.with_layers(published.GPT_OSS_120B, 2), "--device-memory 2GB")
    assert status == 2
    assert "No layout of up to 64 ranks works" in out


def test_an_even_layout_is_pointed_out(plan):
    config = published.with_layers(published.QWEN3_235B_FP8, 20)
    assert "--ep-size 2 is more even" in plan(config, "--tp 8 --device-memory 80GiB")[1]
    assert "more even" not in plan(config, "--tp 8 --ep 2 --device-memory 80GiB")[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device-memory 80GB", "--device-memory is for --dry-run"),
        ("--prompt-tokens 5", "--prompt-tokens is for --dry-run"),
        ("--dry-run --device-memory 80", "not a size with its unit"),
        ("--dry-run --device-memory 80GB --device cpu", "--device is cpu"),
        ("--dry-run --tp 2 --ep 2", "the model has no experts"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(tiny, capsys, flags, message):
    assert main(f"serve --model {tiny} {flags}".split()) == 2
    assert message in "".join(capsys.readouterr())


def test_more_groups_than_experts_are_refused(tmp_path_factory, capsys):
    written = cases.write("qwen3-moe", tmp_path_factory.getbasetemp())
    overrides = '{"num_local_experts":2,"num_experts":2}'
    line = f"serve --dry-run --model {written.target} --device-memory 8GB --json-model-override-args {overrides}"
    assert main(f"{line} --tp 3 --ep 3".split()) == 2
    assert "only 2 experts; use --ep-size 1" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "deepseek-v3-fp8", "eagle3"])
def test_the_plan_agrees_with_real_workers(tmp_path_factory, name):
    written = cases.write(name, tmp_path_factory.getbasetemp())
    speculation = f"--speculative-draft-model-path {written.draft}" if name == "eagle3" else PLAIN
    flags = f"{written.flags} {speculation} --no-speculative-adaptive --page-size 4"
    planner = Planner(make_config(written.target, flags))
    with split(written.target, flags) as cluster:
        cluster.ids(random_prompt(70), 2)
        assert cluster.total("handoff_bytes") == planner.prompt_pages(70) * planner.sizes.layout.page_bytes(Rank())

    config = make_config(written.target, flags)
    workers = on_ranks(2, lambda group: load_runner(config, NativeKernels(1, group=group), check=False))
    for rank, loaded in zip(planner.ranks(2, 1), workers, strict=True):
        assert (rank.weight_bytes, rank.page_bytes) == (loaded.sizes.weight_bytes, loaded.pool.shape[1])


DENSE_MLP = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")]


@pytest.mark.parametrize(
    "skip_list",
    [
        {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]},
        {"quantization": {"exclude_modules": ["model.layers.0*", "*.self_attn*", "*.mlp.shared_experts.*"]}},
        {"modules_to_not_convert": ["gate", "model.layers.0.", "model.layers.*.self_attn", "shared_experts"]},
        {"ignored_layers": [*DENSE_MLP, "self_attn", "mlp.shared_experts"]},
    ],
)
def test_a_plan_counts_the_modules_that_are_left_in_16_bits(tmp_path, skip_list):
    def pack_experts_alone(name, weight):
        if ".experts." in name:
            return formats.pack_fp8_blocks(name, weight)
        return {"weight": weight}, weight

    settings, _ = formats.FORMATS["fp8-blocks"]
    oracle = cases.CASES["deepseek-v3-fp8"].oracle()
    config = make_config(formats.write(tmp_path, oracle, torch.float32, settings, pack_experts_alone), PLAIN)
    loaded = load_runner(config, NativeKernels(1), check=False).sizes.weight_bytes
    assert Planner(config).sizes.weight_bytes < 0.9 * loaded

    formats.change_config(tmp_path, quantization_config=settings | skip_list)
    assert Planner(config).sizes.weight_bytes == loaded


@pytest.mark.parametrize("entry", ["self_attn", "up_proj", "re:("])
def test_the_tensors_overrule_a_skip_list(tmp_path, entry):
    settings, pack = formats.FORMATS["fp8-blocks"]
    oracle = cases.CASES["deepseek-v3-fp8"].oracle()
    config = make_config(formats.write(tmp_path, oracle, torch.float32, settings, pack), PLAIN)
    expected = Planner(config).sizes.weight_bytes
    formats.change_config(tmp_path, quantization_config=settings | {"ignore": [entry]})
    assert load_runner(config, NativeKernels(1), check=False).sizes.weight_bytes == expected
    assert read_footprints(config)[0].weight_bytes == expected
    if entry == "up_proj":  # half of a matrix
        assert Planner(config).sizes.weight_bytes == expected


def test_a_hybrids_states_are_counted_and_qwen3_nexts_mtp_layer_needs_no_key(plan):
    config = published.with_layers(published.QWEN3_NEXT_80B, 8)
    status, out = plan(config, "--tp 4 --device-memory 80GB --speculative-algorithm NEXTN --prompt-tokens 16")
    assert status == 0 and "left out" not in out
    state_bytes = 6 * (32 * 128 * 128 + 3 * 8192) * 4
    assert state_bytes / 4 < number(r"([\d.]+) MB of recurrent state", out) * 1e6 < 1.5 * state_bytes / 4
    assert number(r"moves ([\d.]+) MB", out) * 1e6 == pytest.approx(2 * state_bytes, rel=0.03)
