"""`pdspec train-draft` and `pdspec check-draft`."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from pdspec.launch.cli import main
from pdspec.training.algorithms import Algorithm
from pdspec.training.fit import Fit
from pdspec.training.responses import Response, ResponseStore
from pdspec.training.target import read_target
from pdspec.training.trainable import Setup
from tests.conformance import cases
from tests.support import blocks, formats, language
from tests.support.checkpoints import VOCAB, random_model, save
from tests.support.client import random_prompt
from tests.support.cluster import make_config
from tests.support.heads import LAYER, save_head
from tests.support.naive_eagle import NaiveHead, target_hidden_states

IDS = "eagle_aux_hidden_state_layer_ids"
BLOCK_DRAFTS = ["DFLASH", "DSPARK"]


def new_draft(algorithm, target, ids):
    """Of depth 3, for a target of four layers."""
    chosen = Algorithm.choose(algorithm, 3, None if algorithm == "EAGLE3" else 2, 4)
    target = read_target(make_config(target))
    scale = torch.rand(3 * target.config.hidden_size) + 0.5
    return chosen.build(Setup(target, chosen.aux_layers, scale, ids, VOCAB - 1, 64, chosen.depth))


@pytest.fixture
def train(learned, tmp_path):
    data = language.write_prompts(tmp_path / "data.jsonl", 24)
    command = (
        f"train-draft --model {learned} --data {data} --max-new-tokens 12 --epochs 2 --batch-tokens 40 --threads 1"
    )
    return lambda name, flags="": main(f"{command} --page-size 2 --output {tmp_path}/{name} {flags}".split())


def test_the_output_has_the_specforge_layout(learned_head):
    config = json.loads(Path(learned_head, "config.json").read_text())
    tensors = load_file(f"{learned_head}/model.safetensors")
    layer = "input_layernorm hidden_norm post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.down_proj"
    names = [f"midlayer.{name}" for name in (*layer.split(), *(f"self_attn.{x}_proj" for x in "qkvo"))]
    assert tensors.keys() == {f"{name}.weight" for name in (*names, "fc", "norm", "lm_head")} | {"d2t", "t2d"}
    assert config[IDS] == [1, 2, 3]
    assert config["eagle_config"][IDS] == [0, 1, 2]
    assert config["draft_vocab_size"] == len(tensors["lm_head.weight"]) == 64
    assert torch.equal(tensors["t2d"].nonzero()[:, 0], tensors["d2t"] + torch.arange(64))
    assert sorted(path.name for path in Path(learned_head).iterdir()) == ["config.json", "model.safetensors"]


def test_stored_hidden_states_and_unrolled_logits_match_the_naive_head(learned, train, tmp_path):
    assert train("head", "--keep-answers --dtype float32 --max-running-requests 2") == 0
    target = AutoModelForCausalLM.from_pretrained(learned, dtype=torch.float32).requires_grad_(False)
    store = ResponseStore(tmp_path / "head/work/answers")
    for response in map(store.read, range(24)):
        expected = torch.cat(target_hidden_states(target, response.tokens[:-1].tolist(), [1, 2, 3]), 1)
        assert_close(response.aux_hidden_states.float(), expected, atol=1e-3, rtol=1e-2)

    head = new_draft("EAGLE3", learned, torch.arange(VOCAB))
    head.export("float32", tmp_path)
    naive = NaiveHead(target, load_file(tmp_path / "model.safetensors"), target.config.to_dict(), [1, 2, 3])
    tokens = response.tokens.tolist()
    for step, logits in enumerate(head.unroll(response._replace(aux_hidden_states=expected)).logits):
        roots = range(response.prompt_len + 1, len(tokens) - step)
        naive_logits = [naive.logits(tokens[:root], tokens[root : root + step]) for root in roots]
        assert_close(logits, torch.stack(naive_logits), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("algorithm", BLOCK_DRAFTS)
@torch.no_grad()
def test_a_block_drafter_is_served_with_the_logits_that_it_trains_on(tmp_path, algorithm):
    oracle = random_model("granite", num_hidden_layers=4, **cases.GRANITE)
    target = save(tmp_path / "target", oracle, torch.float32)
    draft = new_draft(algorithm, target, torch.arange(3, VOCAB, 2))
    for name, parameter in draft.named_parameters():
        parameter.copy_(blocks.random_tensor(name, parameter.shape))
    draft.export("float32", tmp_path)

    for chain in blocks.drafted_chains(target, str(tmp_path), random_prompt(19), temperature=100.0):
        tokens = chain.context + chain.tokens
        *aux_hidden_states, last = target_hidden_states(oracle, tokens[:-1], [1, 2, 3, 4])
        prompt_len = len(chain.context) - 1
        response = Response(torch.tensor(tokens), torch.cat(aux_hidden_states, 1), last[prompt_len:])
        unrolled = draft.unroll(response)
        assert_close(chain.logits, torch.stack([each[0] for each in unrolled.logits]), atol=2e-4, rtol=1e-4)
        assert_close(chain.confidences, torch.tensor([each[0] for each in unrolled.confidences or []]))


@pytest.mark.parametrize("algorithm", ["EAGLE3", *BLOCK_DRAFTS])
def test_an_interrupted_run_resumes_to_the_same_draft(train, tmp_path, monkeypatch, capsys, algorithm):
    calls = []
    flag = f"--algorithm {algorithm}"

    def interrupt(kind, method, at):
        original = getattr(kind, method)

        def counted(*arguments):
            calls.append(method)
            if calls.count(method) == at:
                raise KeyboardInterrupt
            return original(*arguments)

        monkeypatch.setattr(kind, method, counted)

    assert train("uninterrupted", flag) == 0
    interrupt(ResponseStore, "write", 10)
    interrupt(Fit, "_update", 8)
    assert train("resumed", flag) == 130
    assert train("resumed", f"{flag} --temperature 1") == 2
    assert "another --temperature" in capsys.readouterr().err
    assert [train("resumed", flag) for _ in range(2)] == [130, 0]
    assert calls.count("write") == 24 + 1
    assert calls.count("_update") == 12 + 2
    expected = (tmp_path / "uninterrupted/model.safetensors").read_bytes()
    assert (tmp_path / "resumed/model.safetensors").read_bytes() == expected
    assert "held-out acceptance" in capsys.readouterr().out


def test_nothing_is_overwritten_or_begun_on_bad_input(train, tmp_path, capsys):
    assert train(".") == 2
    assert "not an empty folder" in capsys.readouterr().err
    with (tmp_path / "data.jsonl").open("a") as file:
        file.write("oops\n")
    assert train("head") == 2
    assert "line 25" in capsys.readouterr().err
    assert not (tmp_path / "head").exists()


def test_a_target_whose_lm_head_is_quantised_too_trains(train, tmp_path, capsys):
    model = random_model(**formats.SIZES | {"num_hidden_layers": 3})
    target = formats.writer("fp8-tensor")(tmp_path / "target", model)
    tensors, rounded = formats.pack_fp8_tensor("lm_head", model.lm_head.weight)
    formats.change_tensors(target, {f"lm_head.{name}": tensor for name, tensor in tensors.items()})
    assert_close(read_target(make_config(target)).lm_head, rounded)
    assert train("head", f"--model {target} --kv-cache-dtype fp8_e4m3 --keep-answers") == 0
    assert train("head", f"--model {target}") == 2
    assert "was begun with another --kv-cache-dtype" in capsys.readouterr().err


@pytest.mark.parametrize("algorithm", BLOCK_DRAFTS)
@pytest.mark.parametrize("name", ["one layer", "int4", "mixtral-awq", "gpt-oss-mxfp4", "deepseek-v3-fp8", "gemma3"])
def test_a_block_drafters_defaults_suit_any_target(train, tmp_path, tmp_path_factory, capsys, algorithm, name):
    if name in cases.CASES:
        written = cases.write(name, tmp_path_factory.getbasetemp())
        target = f"--model {written.target} {written.flags}"
    else:
        target = f"--model {save(tmp_path / 'target', random_model(num_hidden_layers=1))}"
    assert train("draft", f"{target} --algorithm {algorithm} --samples 4") == 0
    check = f"check-draft {target} --data {tmp_path}/data.jsonl --samples 2 --max-new-tokens 12 --min-acceptance 0"
    assert main(f"{check} --speculative-draft-model-path {tmp_path}/draft".split()) == 0
    assert "\n    7  " in capsys.readouterr().out


def test_layers_for_an_eagle_head_are_refused(train, tmp_path, capsys):
    assert train("draft", "--draft-layers 2") == 2
    assert "an EAGLE-3 head has 1" in capsys.readouterr().err
    assert not (tmp_path / "draft").exists()


def test_check_draft_passes_a_good_head_and_fails_a_misread_one(learned, learned_head, tmp_path, capsys):
    data = language.write_prompts(tmp_path / "data.jsonl", 8)
    command = f"check-draft --model {learned} --data {data} --max-new-tokens 32 --speculative-draft-model-path"
    assert main(f"{command} {learned_head}".split()) == 0
    report = capsys.readouterr().out
    assert all(part in report for part in ("EAGLE-3, SpecForge layout", "entering layers 1, 2, 3", "\n    3  "))

    tensors = load_file(f"{learned_head}/model.safetensors")
    config = json.loads(Path(learned_head, "config.json").read_text())
    misread = save_head(tmp_path / "misread", LAYER | config, tensors | {"d2t": tensors["d2t"] + 1})
    assert main(f"{command} {misread}".split()) == 1
    assert "acceptance is poor" in capsys.readouterr().err


def test_the_umask_decides_who_may_read_the_output(train, tmp_path):
    previous = os.umask(0o027)
    try:
        assert train("head", "--samples 3 --epochs 1 --keep-answers") == 0
    finally:
        os.umask(previous)
    written = [path for path in (tmp_path / "head").rglob("*") if path.is_file()]
    assert tmp_path / "head/model.safetensors" in written
    assert {path.stat().st_mode & 0o777 for path in written} == {0o640}


@pytest.mark.parametrize("name", ["granite", "gemma3"])
def test_a_new_head_starts_from_the_targets_own_logits(name, tmp_path_factory):
    """Granite divides its logits, and Gemma's norms multiply by 1 + weight."""
    written = cases.write(name, tmp_path_factory.getbasetemp())
    head = new_draft("EAGLE3", written.target, torch.arange(VOCAB))
    residuals = []
    with written.oracle.model.norm.register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[0])):
        expected = written.oracle(torch.tensor([[5, 6, 7]])).logits
    assert_close(head.norm(residuals[0]) @ head.output.T, expected, atol=1e-4, rtol=1e-4)
