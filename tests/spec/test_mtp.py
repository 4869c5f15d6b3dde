"""An MTP layer's logits against transformers', its number formats, when it is the default, and what is refused."""

import dataclasses
import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers.modeling_layers import MtpModel

from pdspec.core.errors import ConfigError
from pdspec.core.request import Sampling
from pdspec.core.step import NewRequest, PageGrant, SchedulerEntry, SchedulerOutput, StateGrant, Tree
from pdspec.engine.build import build_engine
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.launch.cli import main
from pdspec.launch.footprints import read_footprints
from pdspec.launch.hosts import model_files
from pdspec.loader.checkpoint import open_weights
from pdspec.runner.load import load_runner
from pdspec.runner.sizes import Sizes
from tests.conformance import cases
from tests.support import formats, mtp
from tests.support.client import random_prompt
from tests.support.cluster import PLAIN, make_config
from tests.support.offline import NO_TEXT, longest_step, steps_of
from tests.support.ranks import on_ranks

MTP = "--speculative-algorithm MTP"
DEPTH = 4
CHAIN = f"--speculative-num-steps {DEPTH} --speculative-eagle-topk 1 --dtype float32 --context-length 64"


@pytest.fixture
def write(tmp_path_factory):
    return lambda name: cases.write(name, tmp_path_factory.getbasetemp())


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder: str(shutil.copytree(folder, tmp_path / Path(folder).name))


def sizes_of(target, flags=""):
    config = make_config(target, flags)
    sizes = Sizes.read(config, ReferenceKernels("meta"))
    return sizes.checked(open_weights(config.model, sizes.dtype))


def drafter_of(target, flags=""):
    config = make_config(target, f"{flags} --no-speculative-adaptive")
    loaded = load_runner(config, NativeKernels(1), check=False)
    return build_engine(config, NO_TEXT, loaded).info.fingerprint.drafter


def greedy_text(model):
    tokens = random_prompt(21)
    for _ in range(5):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens


def drafts_along(text, config, kernels):
    """After a chunked prompt, an accepted branch and a plain step: the prefix, the chain and each depth's logits."""
    ranked = []
    topk = kernels.topk
    kernels.topk = lambda logits, *rest: ranked.append(logits[0]) or topk(logits, *rest)
    loaded = load_runner(config, kernels, check=False)
    runner = loaded.runner
    state_pages = list(range(10, 10 + loaded.sizes.tables.state_pages))

    def run(*arguments, **options):
        ranked.clear()
        outputs = runner.launch(dataclasses.replace(SchedulerOutput.of(*arguments, **options), depth=DEPTH)).wait()
        return outputs, list(ranked)

    run(
        [NewRequest(3, text[:21], 0, Sampling(99))],
        [PageGrant(3, 0, [9, 4, 7])],
        [SchedulerEntry(3, 13, samples=False)],
        states=[StateGrant(3, state_pages)] if state_pages else [],
    )
    wrong = (text[22] + 1) % 256
    branch = Tree([wrong, text[22], text[23]], [0, 0, 2], [1] * 3)
    entries = {
        22: SchedulerEntry(3, 8, next_tree_size=DEPTH),
        25: SchedulerEntry(3, 1, 3, next_tree_size=DEPTH, tree=branch),
        26: SchedulerEntry(3, 1, next_tree_size=DEPTH),
    }
    drafts = []
    for length, entry in entries.items():
        (output,), logits = run(entries=[entry])
        drafts.append((text[:length], list(output.tree.tokens), logits))
    return drafts


def assert_match(drafts, oracle, ids=range(259)):
    for prefix, chain, logits in drafts:
        assert len(chain) == len(logits) == DEPTH
        for depth in range(DEPTH):
            expected = oracle.logits(prefix, chain[:depth])[list(ids)]
            assert_close(logits[depth], expected, atol=5e-5 * expected.abs().max().item(), rtol=0)
            assert chain[depth] == ids[expected.argmax()]


@pytest.mark.parametrize(
    "name",
    [
        *("deepseek-v3", "kimi-k2", "glm4-moe", "mimo", "deepseek-v3-fp8", "glm4-moe-nvfp4"),
        *("qwen3-next", "qwen3.5", "qwen3-next-fp8", "qwen3.5-awq"),
    ],
)
def test_logits_at_every_depth_are_transformers(write, name, caplog):
    written = write(name)
    config = make_config(written.target, f"{CHAIN} {written.draft_flags}")
    text = greedy_text(written.oracle)
    for kernels in (NativeKernels(1), ReferenceKernels()):
        assert_match(drafts_along(text, config, kernels), written.mtp_oracle)
    assert "fast path" not in caplog.text


@pytest.mark.parametrize("name", ["deepseek-v3", "glm4-moe"])
def test_transformers_reads_the_same_layer_from_the_checkpoint(write, name):
    written = write(name)
    target = transformers.AutoModelForCausalLM.from_pretrained(written.target, experts_implementation="eager")
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    oracle = mtp.Oracle(target, MtpModel.from_pretrained(target))
    drafts = drafts_along(greedy_text(written.oracle), make_config(written.target, CHAIN), NativeKernels(1))
    assert_match(drafts, oracle)


@pytest.mark.parametrize(("name", "size", "ep_size"), [("deepseek-v3", 4, 2), ("glm4-moe", 3, 3), ("mimo", 2, 1)])
def test_logits_on_several_ranks_with_a_reduced_vocabulary(write, tmp_path, name, size, ep_size):
    written = write(name)
    ids = list(range(250, 3, -3))
    (tmp_path / "map.json").write_text(json.dumps(ids))
    config = make_config(
        written.target, f"{CHAIN} --tp {size} --ep {ep_size} --speculative-token-map {tmp_path}/map.json"
    )
    text = greedy_text(written.oracle)
    for drafts in on_ranks(size, lambda group: drafts_along(text, config, NativeKernels(1, group=group))):
        assert_match(drafts, written.mtp_oracle, ids)


def test_the_comparison_would_show_an_embedding_that_is_zeroed_at_position_0(write):
    written = write("deepseek-v3")
    drafts = drafts_along(greedy_text(written.oracle), make_config(written.target, CHAIN), NativeKernels(1))

    def zero_first(module, inputs):
        return inputs[0].index_fill(1, torch.tensor([0]), 0)

    with written.mtp_oracle.layer.enorm.register_forward_pre_hook(zero_first), pytest.raises(AssertionError):
        assert_match(drafts, written.mtp_oracle)


def test_stacked_experts_in_the_layer(write, copy_of):
    written = write("glm4-moe")
    folder = copy_of(written.target)
    prefix = "model.layers.2.mlp.experts"
    apart = [name for name in load_file(Path(folder, "model.safetensors")) if name.startswith(prefix)]
    stacked = {
        f"{prefix}.{name}": each for name, each in written.mtp_oracle.layer.mtp_block.mlp.experts.named_parameters()
    }
    formats.change_tensors(folder, dict.fromkeys(apart) | stacked)
    drafts = drafts_along(greedy_text(written.oracle), make_config(folder, CHAIN), NativeKernels(1))
    assert_match(drafts, written.mtp_oracle)


def test_only_the_layer_is_read_for_the_draft(write):
    written = write("deepseek-v3")
    loaded = load_runner(make_config(written.target), NativeKernels(1), check=False)
    layer_bytes = sum(tensor.nbytes for tensor in written.mtp_oracle.layer.state_dict().values())
    assert loaded.sizes.draft_weights.bytes_read == layer_bytes
    assert loaded.digest == load_runner(make_config(written.target, PLAIN), NativeKernels(1), check=False).digest
    assert model_files(make_config(written.target, MTP)) == model_files(make_config(written.target, PLAIN))


@pytest.mark.parametrize("name", ["deepseek-v3", "kimi-k2"])
@pytest.mark.parametrize(
    ("flags", "of_target", "of_draft"),
    [
        ("--quantization int8", {"int8"}, {"int8"}),
        ("--speculative-draft-model-quantization int4", set(), {"int4"}),
        ("--quantization int8 --speculative-draft-model-quantization fp8", {"int8"}, {"fp8"}),
        ("--quantization int8 --speculative-draft-model-quantization unquant", {"int8"}, set()),
    ],
)
def test_the_layer_is_quantised_as_the_target_is_unless_told_otherwise(write, name, flags, of_target, of_draft):
    written = write(name)
    sizes = sizes_of(written.target, f"{written.draft_flags} {MTP} {flags}")
    assert {form.codes for form in sizes.forms(sizes.model)} == of_target
    assert {form.codes for form in sizes.forms(sizes.draft.network)} == of_draft
    assert bool(sizes.draft_quantization) == bool(of_draft)
    assert read_footprints(sizes.config)[0].weight_bytes == sizes.weight_bytes


@pytest.mark.parametrize(
    ("flags", "drafter"),
    [
        ("", "MTP"),
        ("--speculative-num-draft-tokens 4", "MTP"),
        ("--speculative-algorithm nextn", "MTP"),
        ("--speculative-algorithm EAGLE", "MTP"),
        ("--speculative-algorithm EAGLE --speculative-draft-model-path {target}", "MTP"),
        ("--speculative-algorithm MTP,NGRAM", "MTP,NGRAM"),
        ("--speculative-algorithm NGRAM", "NGRAM"),
        (PLAIN, "NONE"),
        ("--load-format dummy", "NGRAM"),
        (f"--load-format dummy {MTP}", "MTP"),
        # These meant the same before there was MTP.
        ("--speculative-num-draft-tokens 0-1|10,2-3|6", "NGRAM"),
        ("--speculative-ngram-max-bfs-breadth 4", "NGRAM"),
        ("--speculative-draft-model-path {target}", "STANDALONE"),
        ("--speculative-draft-model-quantization int8", "STANDALONE,NGRAM"),
    ],
)
def test_what_the_flags_choose_for_a_checkpoint_with_the_layer(write, flags, drafter):
    target = write("mimo").target
    assert drafter_of(target, flags.format(target=target)) == drafter


@pytest.mark.parametrize("flags", ["", MTP, "--speculative-algorithm EAGLE", "--load-format dummy"])
def test_an_exported_layer_is_recognised(write, flags):
    written = write("kimi-k2")
    assert drafter_of(written.target, f"--speculative-draft-model-path {written.draft} {flags}") == "MTP"


def test_the_default_drafts_under_the_budget(write):
    config = make_config(write("mimo").target, "--max-running-requests 4")
    assert build_engine(config, NO_TEXT).speculation.needs.tree.steps == 3
    fixed = dataclasses.replace(config, speculation=dataclasses.replace(config.speculation, adaptive=False))
    assert longest_step(steps_of(build_engine(fixed, NO_TEXT), cases.REQUESTS)) == 4


def test_a_layer_that_only_the_config_names_leaves_ngrams_the_default(write, caplog):
    target = write("kimi-k2").target
    with caplog.at_level(logging.INFO, "pdspec"):
        assert drafter_of(target) == "NGRAM"
    assert caplog.text.count("config.json names an MTP layer") == 1
    with pytest.raises(ConfigError, match=r"has no MTP layer: it lacks the tensor model\.layers\.2\.eh_proj\.weight"):
        sizes_of(target, MTP)


def test_a_decoder_layer_past_the_last_is_not_taken_for_one(write):
    assert drafter_of(write("deepseek-v3").target, '--json-model-override-args {"num_hidden_layers":1}') == "NGRAM"


@pytest.mark.parametrize("algorithm", ["MTP", "EAGLE"])
def test_a_family_without_the_layer_is_refused(tiny, algorithm):
    with pytest.raises(ConfigError, match=r"a llama model has no MTP layer.*--speculative-draft-model-path"):
        sizes_of(tiny, f"--speculative-algorithm {algorithm}")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"model.layers.2.eh_proj.weight": None}, "lacks the tensor model.layers.2.eh_proj.weight"),
        (
            {"model.layers.2.mlp.experts.5.up_proj.weight": None},
            "lacks the tensor model.layers.2.mlp.experts.5.up_proj",
        ),
        ({"model.layers.2.hnorm.weight": torch.ones(9)}, r"model.layers.2.hnorm.weight is \[9\]"),
        ({"model.layers.2.surprise.weight": torch.ones(9)}, "does not explain: model.layers.2.surprise.weight"),
    ],
)
def test_a_damaged_layer_is_refused_by_name(write, copy_of, tensors, message):
    target = copy_of(write("deepseek-v3").target)
    formats.change_tensors(target, tensors)
    with pytest.raises(ConfigError, match=f"{message}.*--speculative-algorithm NGRAM"):
        sizes_of(target)
    line = f"serve --dry-run --model {target}"
    assert main(line.split()) == 2
    assert main(f"{line} --speculative-algorithm NGRAM".split()) == 0


@pytest.mark.parametrize(
    ("target", "flags", "message"),
    [
        ("glm4-moe", "", "model_type is kimi_k2, but the target's is glm4_moe"),
        ("llama", "", "a llama model has no MTP layer"),
        ("deepseek-v3-fp8", "", "hidden_size is 54, but the target's is 96"),
        ("deepseek-v3", '--json-model-override-args {"vocab_size":300}', "vocab_size is 259, but the target's is 300"),
        ("deepseek-v3", "--speculative-algorithm STANDALONE", "STANDALONE, but .* MTP's"),
    ],
)
def test_a_layer_for_another_target_is_refused(write, target, flags, message):
    with pytest.raises(ConfigError, match=message):
        sizes_of(write(target).target, f"--speculative-draft-model-path {write('kimi-k2').draft} {flags}")


def test_a_plan_and_a_footprint_count_the_default_layer_only_if_it_is_there(write, copy_of, capsys):
    target = copy_of(write("deepseek-v3").target)

    def figures(flags):
        assert main(f"serve --dry-run --model {target} --device-memory 8GB {flags}".split()) == 0
        lines = capsys.readouterr().out.splitlines()
        return [line for line in lines if "of weights" in line], read_footprints(make_config(target, flags))

    with_layer = figures(MTP)
    without = figures(PLAIN)
    assert figures("") == with_layer
    assert all(one != other for one, other in zip(with_layer, without, strict=True))

    Path(target, "model.safetensors").unlink()
    assert figures(MTP) == with_layer
    assert figures("") == without
    assert main(f"serve --dry-run --model {target} --device-memory 8GB".split()) == 0
    assert "--speculative-algorithm MTP counts it" in capsys.readouterr().out
