"""--json-model-override-args."""

import json
import shutil
from pathlib import Path

import pytest

from pdspec.launch.config_file import expand_config
from pdspec.launch.flags import serve_parser
from pdspec.launch.footprints import read_footprints
from pdspec.loader.overrides import override_config
from pdspec.models.registry import parse_config
from tests.support.cluster import PLAIN, colocated, make_config

SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 4, "num_hidden_layers": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 64,
}
OLDER = SIZES | {"model_type": "llama", "rope_theta": 500, "rope_scaling": LLAMA3}
NEWER = SIZES | {"model_type": "llama", "rope_parameters": LLAMA3 | {"rope_theta": 500}}
BY_LAYER_TYPE = {"full_attention": LLAMA3 | {"rope_theta": 500}, "sliding_attention": {"rope_theta": 7}}
MULTIMODAL = {"model_type": "gemma3", "text_config": SIZES | {"rope_parameters": BY_LAYER_TYPE}}


@pytest.mark.parametrize("config", [OLDER, NEWER, MULTIMODAL], ids=["older", "newer", "multimodal"])
@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
def test_rope_is_overridden_whichever_names_are_used(config, section):
    def rope(overrides):
        found = parse_config(override_config(config, overrides)).rope
        return found.kind, found.theta, found.factor

    assert rope({}) == ("llama3", 500, 8)
    assert rope({"rope_theta": 9}) == ("llama3", 9, 8)
    assert rope({section: {"factor": 2}}) == ("llama3", 500, 2)
    assert rope({section: {"type": "yarn", "factor": 4}}) == ("yarn", 500, 4)
    assert rope({section: None})[:2] == ("default", 500)


def test_a_language_models_settings_are_reached_from_either_level():
    for overrides in ({"max_position_embeddings": 99}, {"text_config": {"max_position_embeddings": 99}}):
        config = parse_config(override_config(MULTIMODAL, overrides))
        assert (config.max_positions, config.local_rope.theta) == (99, 7)


def test_a_mapping_in_a_config_file_keeps_its_types(tmp_path):
    (tmp_path / "c.yaml").write_text("json-model-override-args: {a: 1e6, b: {c: [2, True]}, d: null, e: yarn}")
    parser = serve_parser()
    args = parser.parse_args(expand_config(parser, ["--model=m", f"--config={tmp_path}/c.yaml"], []))
    assert json.loads(args.json_model_override_args) == {"a": 1e6, "b": {"c": [2, True]}, "d": None, "e": "yarn"}


def test_an_override_serves_as_the_edited_checkpoint_does(tiny, tmp_path):
    changes = {"rms_norm_eps": 0.5, "max_position_embeddings": 600, "eos_token_id": 77}
    file = Path(shutil.copytree(tiny, tmp_path / "edited"), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    flag = "--json-model-override-args " + json.dumps(changes, separators=(",", ":"))

    def observe(model, flags=""):
        with colocated(model, f"{PLAIN} {flags}") as server:
            info = server.engines[0].info
            return server.ids("Hello", 16), info.fingerprint, info.context_length, server.texts[0].eos_token_ids

    overridden = observe(tiny, flag)
    assert overridden == observe(file.parent)
    assert all(ours != original for ours, original in zip(overridden, observe(tiny), strict=True))
    assert read_footprints(make_config(tiny, flag)) == read_footprints(make_config(file.parent))
