"""MTP layers and block drafters that predict a toy target. Faults here leave the text right, so these count steps."""

import dataclasses
import functools
from typing import NamedTuple

import pytest

from pdspec.core.request import Request, Sampling
from pdspec.engine import offline
from pdspec.kernels.native import NativeKernels
from pdspec.launch.cli import main
from pdspec.models.registry import families
from pdspec.scheduling.scheduler import Scheduler
from pdspec.spec.block.drafter import BlockDrafter
from pdspec.spec.head_drafter import HeadDrafter
from tests.support import blocks, language, mtp
from tests.support.client import generate_body
from tests.support.cluster import PLAIN, colocated, make_config, split
from tests.support.offline import start, steps_of

PROMPTS = language.prompts(12, seed=1, longest=34)
TOKENS = 21
TREE = "--speculative-num-steps 3 --speculative-eagle-topk 2 --speculative-num-draft-tokens 6 --no-speculative-adaptive"
FAMILIES = ["glm4_moe", "mimo"]  # whose MTP layers read opposite sides of the final norm
GOOD = 3.75  # acceptance lengths. Three draft steps allow 4
POOR = 3


class Toy(NamedTuple):
    name: str
    algorithm: str
    target: str
    draft: str = ""  # its flag

    @property
    def tree(self):
        return f"{TREE} {self.draft}"


@pytest.fixture(scope="module", params=[*FAMILIES, "DFLASH", "DSPARK"])
def toy(request, made_once, learned):
    name = request.param
    if name in FAMILIES:
        train = functools.partial(mtp.train_toy, learned=learned, model_type=name)
        return Toy(name, "MTP", made_once(f"mtp-{name}", train))
    target = made_once("signed", functools.partial(language.with_signed_norm, learned=learned))
    draft = made_once(name, functools.partial(blocks.train_toy, target=target, algorithm=name))
    return Toy(name, name, target, f"--speculative-draft-model-path {draft}")


def steps(cluster):
    return [cluster.steps(prompt, TOKENS) for prompt in PROMPTS]


def acceptance_length(counts):
    return (TOKENS - 1) * len(counts) / sum(counts)


@pytest.fixture(scope="module")
def expected(toy):
    with colocated(toy.target, f"{toy.tree} --disable-radix-cache") as cluster:
        return steps(cluster)


def test_the_draft_is_accepted(expected):
    assert acceptance_length(expected) > GOOD


@pytest.mark.parametrize("fault", ["shifted by one position", "wrong side of the norm"])
def test_each_silent_fault_fails_that_test(toy, monkeypatch, fault):
    def change_outputs(change):
        drafter = HeadDrafter if toy.algorithm == "MTP" else BlockDrafter
        extend = drafter.extend

        def changed(self, verified, num_tokens):
            return extend(self, verified._replace(outputs=tuple(change(verified.outputs))), num_tokens)

        monkeypatch.setattr(drafter, "extend", changed)

    if fault == "shifted by one position":
        change_outputs(lambda outputs: (each.roll(1, 0) for each in outputs))
    elif toy.algorithm == "MTP":
        family = families()[toy.name]
        monkeypatch.setattr(family, "mtp", dataclasses.replace(family.mtp, reads_normed=not family.mtp.reads_normed))
    else:
        change_outputs(lambda outputs: (outputs[0], outputs[0]))  # the first is after the final norm
    with colocated(toy.target, toy.tree) as cluster:
        assert acceptance_length(steps(cluster)) < POOR


@pytest.mark.parametrize("topology", [colocated, split])
def test_steps_are_equal_split_and_colocated_cold_and_warm(toy, expected, topology):
    with topology(toy.target, f"{toy.tree} --chunked-prefill-size 5 --page-size 4") as cluster:
        assert steps(cluster) == expected
        warm = [
            each["meta_info"] for each in cluster.all_at_once([generate_body(prompt, TOKENS) for prompt in PROMPTS])
        ]
        assert [info["spec_verify_ct"] for info in warm] == expected
        assert [info["cached_tokens"] for info in warm] == [(len(prompt) - 1) // 4 * 4 for prompt in PROMPTS]


def test_acceptance_is_equal_after_preemption(toy, monkeypatch):
    """Pre-emption moves where steps begin. So each full tree is compared with a new request's at the same place."""

    def engine_with(flags):
        return start(make_config(toy.target, f"{toy.tree} --page-size 4 {flags}"), NativeKernels(1))[0]

    def noted(self, sequence):
        preempted.add(sequence.id)
        preempt(self, sequence)

    preempted = set()
    preempt = Scheduler.preempt
    monkeypatch.setattr(Scheduler, "preempt", noted)
    cramped = engine_with("--max-total-tokens 128")
    texts = [tuple(language.ids_of(prompt[:6])) for prompt in PROMPTS]
    requests = [(str(index), Request(text, len(text), Sampling(50))) for index, text in enumerate(texts)]
    verified = []  # the text before each step, and the step's tokens
    for event in offline.generate(cramped, requests):
        if event.id in preempted and event.num_draft_tokens == 5 and not event.finished:
            verified.append((texts[int(event.id)], event.tokens))
        texts[int(event.id)] += event.tokens
    assert len(verified) >= 5
    assert sum(len(tokens) for _, tokens in verified) > POOR * len(verified)

    again = [Request(text[:-1], len(text) - 1, Sampling(6)) for text, _ in verified]
    first_trees = [each[1] for each in steps_of(engine_with("--disable-radix-cache"), again)]
    assert first_trees == [tokens for _, tokens in verified]


def test_a_fused_tree_has_the_strengths_of_both(toy):
    def first_and_repeat(algorithm):
        chain = "--speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 12"
        draft = "" if algorithm == "NGRAM" else toy.draft
        flags = f"{chain} {draft} --no-speculative-adaptive --speculative-algorithm {algorithm}"
        with split(toy.target, flags) as cluster:
            return cluster.steps(PROMPTS[0], 31), cluster.steps(PROMPTS[0], 31)

    model, ngram, fused = map(first_and_repeat, [toy.algorithm, "NGRAM", f"{toy.algorithm},NGRAM"])
    assert fused[0] <= model[0] < ngram[0]
    assert fused[1] <= ngram[1] < model[1]


def test_under_a_grammar(toy):
    """It forbids one letter. The draft cannot foresee what the target takes in its place."""
    bodies = [generate_body(prompt, TOKENS, regex="[a-o]{40}", ignore_eos=False) for prompt in PROMPTS]
    with colocated(toy.target, PLAIN) as plain, split(toy.target, toy.tree) as cluster:
        responses = cluster.all_at_once(bodies)
        assert [each["output_ids"] for each in responses] == [each["output_ids"] for each in plain.all_at_once(bodies)]
        assert any("p" in plain.generate(prompt, TOKENS)["text"] for prompt in PROMPTS)
    assert acceptance_length([each["meta_info"]["spec_verify_ct"] for each in responses]) > 1.75


def test_check_draft(toy, tmp_path, capsys):
    data = language.write_prompts(tmp_path / "prompts.jsonl", 8)
    command = f"check-draft --model {toy.target} {toy.draft} --data {data} --max-new-tokens 32 --min-acceptance 0.9"
    assert main(command.split()) == 0
    report = capsys.readouterr().out
    expected = {
        "glm4_moe": ("an MTP layer", "after the final norm"),
        "mimo": ("an MTP layer", "before the final norm"),
        "DFLASH": ("DFlash, z-lab layout", "entering layers 4"),
        "DSPARK": ("DSpark, DeepSpec layout", "entering layers 4"),
    }
    assert all(part in report for part in expected[toy.name])
