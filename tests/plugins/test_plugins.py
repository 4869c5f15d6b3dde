"""A family or a weight format that is added from outside the package."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pdspec.core import plugins
from pdspec.core.errors import ConfigError
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.models import registry
from tests.plugins import toy_plugin
from tests.plugins.plain_family import PlainArcee
from tests.support.checkpoints import random_model, save
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import fixed_tree
from tests.support.networks import load, logits_in_chunks
from tests.support.processes import Process
from tests.support.ranks import on_ranks

TOKENS = random_prompt(100)


def install(folder, module):
    """What pip would leave in site-packages for a distribution with one entry point."""
    metadata = folder / "toy_plugin-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[pdspec.plugins]\ntoy = {module}\n")
    shutil.copy(toy_plugin.__file__, folder)
    return str(folder)


def assert_logits_match(model, oracle):
    expected = oracle(torch.tensor([TOKENS])).logits[0]
    assert_close(logits_in_chunks(model, TOKENS), expected, atol=2e-5 * expected.abs().max().item(), rtol=0)


def test_a_family_with_an_operation_that_has_no_kernel_is_served_split_and_speculating(tmp_path):
    oracle = random_model("arcee")
    target = save(tmp_path / "target", oracle, torch.float32)
    draft = save(tmp_path / "draft", random_model("arcee", noise=0.05), torch.float32)
    env = {"PYTHONPATH": install(tmp_path / "site", "toy_plugin")}
    worker = f"pdspec serve --model {target} {fixed_tree(draft)} --max-total-tokens 1024 --threads 1"
    prompts = [random_prompt(length) for length in (3, 20, 45)]

    with contextlib.ExitStack() as stack:
        prefill = stack.enter_context(Process(f"{worker} --disaggregation-mode prefill", env=env))
        decode = stack.enter_context(Process(f"{worker} --disaggregation-mode decode", env=env))
        urls = f"--prefill {prefill.wait_ready().url} --decode {decode.wait_ready().url}"
        balancer = stack.enter_context(Process(f"pdspec lb {urls} --local-prefill-tokens 0")).wait_ready()
        responses = balancer.all_at_once([generate_body(prompt, 25) for prompt in prompts])
        assert balancer.total("handoff_bytes") > 0 == balancer.total("handoff_failures")
        assert len(re.findall(r"misses the fast path.*relu.*toy_plugin\.py", decode.log())) == 1
        assert "failed the launch check" not in decode.log()

    for prompt, response in zip(prompts, responses, strict=True):
        logits = oracle(torch.tensor([prompt + response["output_ids"][:-1]])).logits[0]
        assert logits[-25:].argmax(1).tolist() == response["output_ids"]
        assert response["meta_info"]["spec_verify_ct"] <= 12


@pytest.mark.parametrize("kernels", [NativeKernels(1), ReferenceKernels()], ids=["native", "reference"])
def test_plain_torch_modules_are_loaded_by_name(tmp_path, monkeypatch, kernels):
    monkeypatch.setitem(registry.families(), "arcee", PlainArcee)
    oracle = random_model("arcee")
    save(tmp_path, oracle, torch.float32)
    unloaded = registry.build_model(registry.parse_config(oracle.config.to_dict()))
    assert {parameter.device.type for parameter in unloaded.parameters()} == {"meta"}
    assert_logits_match(load(tmp_path, kernels).model, oracle)


def test_a_weight_format_is_read_in_slices_on_each_rank(tmp_path):
    oracle = random_model("qwen2")
    save(tmp_path, oracle, torch.float32)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, module in oracle.named_modules():
        if name.endswith("_proj"):
            weight = tensors.pop(f"{name}.weight")
            scales = tensors[f"{name}.scales"] = weight.abs().amax(1, keepdim=True) / 127
            values = (weight / scales).round()
            tensors[f"{name}.codes"] = (values + 128).to(torch.uint8)
            module.weight.copy_(values * scales)
    save_file(tensors, tmp_path / "model.safetensors")
    raw = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(raw | {"quantization_config": {"quant_method": "toy-int8"}}))

    for size in (1, 2):
        on_ranks(size, lambda group: assert_logits_match(load(tmp_path, NativeKernels(1, group=group)).model, oracle))


def test_a_plugin_that_cannot_be_imported_is_named(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path, "missing_module"))
    with pytest.raises(ConfigError, match=r"the plugin toy \(missing_module\).*No module named"):
        plugins.discover.__wrapped__("pdspec.models")


def test_the_manuals_examples_are_this_plugin():
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    source = Path(toy_plugin.__file__).read_text()
    examples = re.findall(r"```python\n(class Squared.*?|@register_format.*?)```", manual, re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        assert example in source
