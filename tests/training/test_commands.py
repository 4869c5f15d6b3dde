"""`pdspec train-draft` and `pdspec check-draft`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from pdspec.core.model_config import parse_config
from pdspec.launch.cli import main
from pdspec.training.fit import Fit
from pdspec.training.head import TrainableHead
from pdspec.training.responses import AnswerStore
from tests.support import language
from tests.support.checkpoints import VOCAB
from tests.support.heads import LAYER, save_head
from tests.support.naive_eagle import NaiveHead, target_features

IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture
def train(learned, tmp_path):
    data = language.write_prompts(tmp_path / "data.jsonl", 24)
    command = (
        f"train-draft --model {learned} --data {data} --max-new-tokens 12 --epochs 2 --batch-tokens 40 --threads 1"
    )
    return lambda name, flags="": main(f"{command} --page-size 2 --output {tmp_path}/{name} {flags}".split())


def test_the_output_has_the_specforge_layout(learned_head):
    config, tensors = (
        json.loads(Path(learned_head, "config.json").read_text()),
        load_file(f"{learned_head}/model.safetensors"),
    )
    layer = "input_layernorm hidden_norm post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.down_proj"
    names = [f"midlayer.{name}" for name in (*layer.split(), *(f"self_attn.{x}_proj" for x in "qkvo"))]
    assert tensors.keys() == {f"{name}.weight" for name in (*names, "fc", "norm", "lm_head")} | {"d2t", "t2d"}
    assert (config[IDS], config["eagle_config"][IDS]) == ([1, 2, 3], [0, 1, 2])
    assert config["draft_vocab_size"] == len(tensors["lm_head.weight"]) == 64
    assert torch.equal(tensors["t2d"].nonzero()[:, 0], tensors["d2t"] + torch.arange(64))
    assert sorted(path.name for path in Path(learned_head).iterdir()) == ["config.json", "model.safetensors"]


def test_stored_features_and_unrolled_logits_match_the_naive_head(learned, train, tmp_path):
    assert train("head", "--keep-answers --dtype float32 --max-running-requests 2") == 0
    target = AutoModelForCausalLM.from_pretrained(learned, dtype=torch.float32).requires_grad_(False)
    store = AnswerStore(tmp_path / "head/work/answers")
    for answer in map(store.read, range(24)):
        expected = torch.cat(target_features(target, answer.tokens[:-1].tolist(), [1, 2, 3]), 1)
        assert_close(answer.features.float(), expected, atol=1e-3, rtol=1e-2)

    config, first = parse_config(target.config.to_dict()), answer.prompt_len
    head = TrainableHead(config, target.model.embed_tokens.weight, torch.randn(VOCAB, 64), torch.rand(192) + 0.5, 64)
    naive, tokens = NaiveHead(target, head.tensors(), target.config.to_dict(), [1, 2, 3]), answer.tokens.tolist()
    for step, logits in enumerate(head.unroll(answer._replace(features=expected), 3)):
        roots = range(first + 1, len(tokens) - step)
        assert_close(
            logits, torch.stack([naive.logits(tokens[:n], tokens[n : n + step]) for n in roots]), atol=1e-3, rtol=1e-3
        )


def test_an_interrupted_run_resumes_to_the_same_head(train, tmp_path, monkeypatch, capsys):
    calls = []

    def interrupt(kind, method, at):
        original = getattr(kind, method)

        def counted(*arguments):
            calls.append(method)
            if calls.count(method) == at:
                raise KeyboardInterrupt
            return original(*arguments)

        monkeypatch.setattr(kind, method, counted)

    assert train("whole") == 0
    interrupt(AnswerStore, "write", 10)
    interrupt(Fit, "_update", 8)
    assert train("resumed") == 130
    assert train("resumed", "--temperature 1") == 2
    assert "another --temperature" in capsys.readouterr().err
    assert [train("resumed") for _ in range(2)] == [130, 0]
    assert (calls.count("write"), calls.count("_update")) == (24 + 1, 12 + 2)
    assert (tmp_path / "resumed/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()
    assert "held-out acceptance" in capsys.readouterr().out


def test_nothing_is_overwritten_or_begun_on_bad_input(train, tmp_path, capsys):
    assert train(".") == 2
    assert "not an empty folder" in capsys.readouterr().err
    with (tmp_path / "data.jsonl").open("a") as file:
        file.write("oops\n")
    assert train("head") == 2
    assert "line 25" in capsys.readouterr().err
    assert not (tmp_path / "head").exists()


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
