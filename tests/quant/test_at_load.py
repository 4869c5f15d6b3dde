"""`--quantization` for a 16-bit checkpoint, and a model as its own draft."""

import pytest
import torch
from torch.testing import assert_close

from pdspec.core.errors import ConfigError
from pdspec.kernels.native import NativeKernels
from pdspec.kernels.reference import ReferenceKernels
from pdspec.quant.unquantized import FORMS
from pdspec.runner.load import load_runner
from tests.support import language
from tests.support.checkpoints import random_model, save
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import PLAIN, colocated, fixed_tree, make_config, split
from tests.support.formats import change_tensors
from tests.support.networks import load, logits_in_chunks, round_as_at_load
from tests.support.ranks import on_ranks

TOKENS = random_prompt(100)
SELF_DRAFT = "--speculative-draft-model-quantization int4"
WHOLE_GROUPS = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}


@pytest.mark.parametrize("quantization", FORMS)
@pytest.mark.parametrize("tied", [False, True])
def test_every_rank_and_kernel_set_makes_the_same_weights(tmp_path, quantization, tied):
    oracle = random_model(**WHOLE_GROUPS, tie_word_embeddings=tied)
    save(tmp_path, oracle, torch.float32)
    round_as_at_load(oracle, quantization)
    expected = oracle(torch.tensor([TOKENS])).logits[0]

    def logits(kernels):
        return logits_in_chunks(load(tmp_path, kernels, quantization=quantization).model, TOKENS)

    for actual in (logits(ReferenceKernels()), *on_ranks(2, lambda group: logits(NativeKernels(1, group=group)))):
        assert_close(actual, expected, atol=2e-5 * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize(("quantization", "most"), [("int4", 1 / 3), ("int8", 0.55), ("fp8", 0.6)])
def test_the_packed_weights_are_as_small_as_the_estimate_says(tmp_path, quantization, most):
    save(tmp_path, random_model(hidden_size=512, intermediate_size=1024, head_dim=128))

    def sizes(flags):
        loaded = load_runner(make_config(tmp_path, f"{PLAIN} {flags}"), NativeKernels(1), check=False)
        matrices = [module.matrix for module in loaded.target.modules() if hasattr(module, "matrix")]
        tensors = [tensor for each in matrices for tensor in (each.data, *each.scaling) if tensor is not None]
        return sum(tensor.nbytes for tensor in tensors), loaded.sizes.weight_bytes

    held, estimate = sizes(f"--quantization {quantization}")
    plain_held, plain_estimate = sizes("")
    assert estimate < most * plain_estimate
    assert held < most * plain_held


def test_a_weight_that_is_not_finite_is_refused(tmp_path):
    save(tmp_path, random_model())
    name = "model.layers.1.mlp.up_proj.weight"
    for value in (torch.nan, torch.inf):
        weight = torch.ones(104, 64)
        weight[50, 40] = value
        change_tensors(tmp_path, {name: weight})
        for quantization in FORMS:
            for kernels in (NativeKernels(1), ReferenceKernels()):
                with pytest.raises(ConfigError, match=f"{name} has a value that is not finite"):
                    load(tmp_path, kernels, quantization=quantization)


@pytest.mark.parametrize("flag", ["--quantization", "--speculative-draft-model-quantization"])
def test_the_name_of_a_checkpoints_format_does_not_quantise(tiny, flag):
    with pytest.raises(ConfigError, match=f"{flag} awq names a checkpoint's format.*int8, int4, fp8"):
        load_runner(make_config(tiny, f"{flag} awq"), NativeKernels(1), check=False)


def test_a_four_bit_copy_drafts_for_its_target_and_changes_no_token(tiny):
    bodies = [generate_body(random_prompt(20, i), 40, temperature=i % 2, sampling_seed=i) for i in range(4)]
    with colocated(tiny, PLAIN) as server:
        expected = [response["output_ids"] for response in server.all_at_once(bodies)]
    with split(tiny, f"{SELF_DRAFT} --no-speculative-adaptive") as cluster:
        responses = cluster.all_at_once(bodies)
        assert cluster.engines[1].info.fingerprint.drafter == "STANDALONE,NGRAM"
        assert cluster.engines[1].info.fingerprint.dtype == "bfloat16"
    assert [response["output_ids"] for response in responses] == expected
    assert sum(response["meta_info"]["spec_verify_ct"] for response in responses) < 4 * 40 / 2.5


def test_a_head_that_was_trained_on_the_16_bit_target_drafts_for_the_quantised_one(learned, learned_head):
    bodies = [generate_body(prompt, 40) for prompt in language.prompts(8, seed=5)]

    def run(flags):
        with colocated(learned, f"--dtype bfloat16 {flags}") as server:
            responses = server.all_at_once(bodies)
        steps = sum(response["meta_info"]["spec_verify_ct"] for response in responses)
        return [response["output_ids"] for response in responses], steps

    tokens, steps = run(f"--quantization int4 {fixed_tree(learned_head)}")
    assert tokens == run(f"--quantization int4 {PLAIN}")[0]
    assert steps < min(1.2 * run(fixed_tree(learned_head))[1], 8 * 40 / 2)
