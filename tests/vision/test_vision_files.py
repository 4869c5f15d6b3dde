"""Multimodal checkpoints as they are published, and their flags."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from checks import published
from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError
from pdspec.core.request import Sampling
from pdspec.engine.build import build_engine
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.launch.cli import main
from pdspec.launch.serve import preflight
from pdspec.runner.load import load_runner
from pdspec.runner.sizes import Sizes
from tests.conformance import cases
from tests.support import formats, vision
from tests.support.cluster import PLAIN, make_config
from tests.support.offline import joined, steps_of
from tests.support.pictures import noise


def engine_of(folder, flags=""):
    config = make_config(folder, f"{PLAIN} {flags}")
    text = preflight(config)
    return build_engine(config, text, load_runner(config, NativeKernels(1), check=False))


def tokens_of(folder, written):
    return joined(steps_of(engine_of(folder), written.requests[3:4]))


def copy_of(written, tmp_path):
    return shutil.copytree(written.target, tmp_path / "copy")


def change_file(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize("name", ["idefics3", "qwen2.5-vl", "qwen3-vl", "qwen3-vl-moe", "qwen3.5-vl"])
def test_as_transformers_saves_it(case, name, tmp_path):
    written = case(name)
    written.oracle.save_pretrained(tmp_path)
    vision.save_processor(tmp_path, written.case.tower)
    assert tokens_of(tmp_path, written) == tokens_of(written.target, written)


def test_qwen35_with_experts_has_transformers_tokens(tmp_path):
    written = cases.write_case(cases.Case("qwen3_5_moe_text", cases.HYBRID_MOE, tower="qwen3_5_moe"), tmp_path)
    prompts = vision.Prompts(written.target)
    request = prompts.request([[1, 2], noise(20, 12), [3]], Sampling(10))
    expected = prompts.greedy_tokens(written.oracle, request, 10)
    assert joined(steps_of(engine_of(written.target), [request])) == [expected]


def test_qwen25_vl_with_its_first_names_and_a_flat_config(case, tmp_path):
    written = case("qwen2.5-vl")
    folder = copy_of(written, tmp_path)
    tensors = load_file(folder / "model.safetensors")
    renamed = {
        name.replace("language_model.", "").replace("model.visual", "visual"): each for name, each in tensors.items()
    }
    formats.change_tensors(folder, dict.fromkeys(tensors) | renamed)

    def flatten(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        return text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}

    change_file(folder / "config.json", flatten)
    assert tokens_of(folder, written) == tokens_of(written.target, written)


@pytest.mark.parametrize("expert_size", [37, 27, 54])  # with the last two, one of the stacks is square
@pytest.mark.parametrize("transposed", [False, True])
def test_qwen3_vl_with_stacked_experts_either_way_round(tmp_path, expert_size, transposed):
    options = cases.CASES["qwen3-vl-moe"].options | {"moe_intermediate_size": expert_size}
    written = cases.write_case(cases.Case("qwen3_moe", options, tower="qwen3_vl_moe"), tmp_path)
    folder = copy_of(written, tmp_path)
    stacks = {name: each for name, each in written.oracle.state_dict().items() if ".experts." in name}
    apart = [name for name in load_file(folder / "model.safetensors") if ".experts." in name]
    formats.change_tensors(
        folder, dict.fromkeys(apart) | {name: each.mT if transposed else each for name, each in stacks.items()}
    )
    assert tokens_of(folder, written) == tokens_of(written.target, written)


@pytest.mark.parametrize(
    ("config", "parameters"), [(published.QWEN3_VL_MOE, 31_070_754_032), (published.QWEN25_VL, 3_754_622_976)]
)
def test_published_configs_build_with_their_makers_number_of_weights(config, parameters, tmp_path):
    source = published.write_config(tmp_path, config)
    sizes = Sizes.read(EngineConfig(source, dtype="float32"), ReferenceKernels("meta"))
    assert sizes.weight_bytes / 4 == pytest.approx(parameters, rel=1e-4)  # some biases are not counted
    assert len(sizes.target.rope.axes(sizes.target.head_dim)) == 64


def test_the_processors_settings_and_template_are_found_in_each_of_their_files(case, tmp_path):
    written = case("qwen3-vl")
    folder = copy_of(written, tmp_path)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}), encoding="utf-8-sig")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    change_file(folder / "tokenizer_config.json", lambda config: config | {"chat_template": "for text alone"})
    assert engine_of(folder).info.fingerprint == engine_of(written.target).info.fingerprint


def test_the_tower_and_its_settings_are_part_of_the_model(case, tmp_path):
    written = case("qwen3-vl")
    folder = copy_of(written, tmp_path)
    name = "model.visual.merger.norm.bias"
    formats.change_tensors(folder, {name: load_file(folder / "model.safetensors")[name] + 1})
    engines = [engine_of(folder), *(engine_of(written.target, flags) for flags in FLAGS)]
    assert len({engine.info.fingerprint.model for engine in engines}) == 4


FLAGS = ("", "--language-model-only", '--mm-process-config {"image":{"max_pixels":64}}')


def in_file(name, **changes):
    return lambda folder: change_file(folder / name, lambda content: content | changes)


def quantise_the_tower(folder):
    formats.change_tensors(
        folder, {"model.visual.blocks.0.attn.proj.weight": torch.zeros(24, 24).to(torch.float8_e4m3fn)}
    )


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "but no preprocessor_config.json"),
        (in_file("preprocessor_config.json", patch_size=14), "patch_size is 14, but the tower's is 2"),
        (
            in_file("preprocessor_config.json", image_mean="grey"),
            "cannot build the vision tower or its image processor",
        ),
        (in_file("preprocessor_config.json", image_mean=["0.5"] * 3, image_std=["x"] * 3), "its image processor"),
        (in_file("preprocessor_config.json", image_mean=[float("nan"), 0, 0]), "pixels that are not finite"),
        (in_file("config.json", image_token_id=5), "is 258, but image_token_id is 5"),
        (lambda folder: formats.change_tensors(folder, {"model.visual.pos_embed.weight": None}), "lacks the tensor"),
        (quantise_the_tower, "cannot load the vision tower.*float8"),
    ],
)
def test_a_tower_that_cannot_be_served_is_refused_with_a_way_to_serve_text(case, tmp_path, damage, problem):
    folder = copy_of(case("qwen3-vl"), tmp_path)
    damage(Path(folder))
    with pytest.raises(ConfigError, match=f"{problem}.*--language-model-only"):
        engine_of(folder)
    assert not engine_of(folder, "--language-model-only").info.takes_images


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ('--mm-process-config {"video":{"fps":1}}', 'must have only "image"'),
        ('--mm-process-config {"image":{"max_pixel":64}}', "has no max_pixel, only min_pixels and max_pixels"),
        ('--mm-process-config {"image":{"max_pixels":"many"}}', "its image processor"),
        ('--mm-process-config {"image":{"max_pixels":64}} --language-model-only', "this worker takes no images"),
        ('--json-model-override-args {"rope_parameters":{"mrope_section":[1,2]}}', "must be three numbers"),
        ('--json-model-override-args {"rope_parameters":{"mrope_section":[1,2,3]}}', "must add up to 9 pairs"),
        ('--json-model-override-args {"rope_parameters":{"mrope_interleaved":true}}', "mrope_interleaved True is not"),
    ],
)
def test_a_setting_is_honoured_or_refused(case, flags, problem, capsys):
    assert main(f"serve --model {case('qwen2.5-vl').target} {flags} --dry-run".split()) == 2
    assert problem in capsys.readouterr().out
