"""MTP layers that predict their toy target. Faults here leave the text right, so these count steps."""

import dataclasses
import functools

import pytest

from pdspec.core.request import Request, Sampling
from pdspec.engine import offline
from pdspec.kernels.native import NativeKernels
from pdspec.launch.cli import main
from pdspec.models.registry import families
from pdspec.spec.head_drafter import HeadDrafter
from tests.support import language, mtp
from tests.support.client import generate_body
from tests.support.cluster import PLAIN, colocated, make_config, split
from tests.support.offline import start

PROMPTS = language.prompts(12, seed=1, longest=34)
TOKENS = 21
TREE = "--speculative-num-steps 3 --speculative-eagle-topk 2 --speculative-num-draft-tokens 6 --no-speculative-adaptive"


@pytest.fixture(scope="module", params=["glm4_moe", "mimo"])  # which read opposite sides of the final norm
def family(request):
    return request.param


@pytest.fixture(scope="module")
def target(made_once, learned, family):
    return made_once(f"mtp-{family}", functools.partial(mtp.train_toy, learned=learned, model_type=family))


def steps(cluster):
    return [cluster.steps(prompt, TOKENS) for prompt in PROMPTS]


def acceptance_length(counts):
    """Three draft steps allow 4."""
    return (TOKENS - 1) * len(counts) / sum(counts)


@pytest.fixture(scope="module")
def expected(target):
    with colocated(target, f"{TREE} --disable-radix-cache") as cluster:
        return steps(cluster)


def test_the_layer_is_accepted(expected):
    assert acceptance_length(expected) > 3.75


@pytest.mark.parametrize("fault", ["shifted by one position", "wrong side of the norm", "wrong order"])
def test_each_silent_fault_fails_that_test(target, family, monkeypatch, fault):
    extend = HeadDrafter.extend
    layout = families()[family].mtp

    def with_earlier_hidden_states(self, verified, num_tokens):
        return extend(self, verified._replace(outputs=tuple(x.roll(1, 0) for x in verified.outputs)), num_tokens)

    if fault == "shifted by one position":
        monkeypatch.setattr(HeadDrafter, "extend", with_earlier_hidden_states)
    else:
        field = "hidden_first" if fault == "wrong order" else "reads_normed"
        monkeypatch.setattr(
            families()[family], "mtp", dataclasses.replace(layout, **{field: not getattr(layout, field)})
        )
    with colocated(target, TREE) as cluster:
        assert acceptance_length(steps(cluster)) < 3


@pytest.mark.parametrize("topology", [colocated, split])
def test_steps_are_equal_split_and_colocated_cold_and_warm(target, expected, topology):
    with topology(target, f"{TREE} --chunked-prefill-size 5 --page-size 4") as cluster:
        assert steps(cluster) == expected
        warm = [
            each["meta_info"] for each in cluster.all_at_once([generate_body(prompt, TOKENS) for prompt in PROMPTS])
        ]
        assert [info["spec_verify_ct"] for info in warm] == expected
        assert [info["cached_tokens"] for info in warm] == [(len(prompt) - 1) // 4 * 4 for prompt in PROMPTS]


def test_acceptance_is_equal_after_preemption(target):
    """A pre-empted request's next step verifies nothing, so this counts the steps that do."""

    def run(pool_tokens):
        config = make_config(target, f"{TREE} --page-size 4 --max-total-tokens {pool_tokens}")
        engine, _ = start(config, NativeKernels(1))
        prompts = [tuple(language.ids_of(prompt[:6])) for prompt in PROMPTS]
        requests = ((str(i), Request(prompt, len(prompt), Sampling(50))) for i, prompt in enumerate(prompts))
        events = list(offline.generate(engine, requests))
        lengths = [len(event.tokens) for event in events if event.num_draft_tokens and not event.finished]
        return sum(lengths) / len(lengths), engine.stats.preemptions

    roomy, never = run(2048)
    cramped, preemptions = run(128)
    assert never == 0 < preemptions
    assert cramped == pytest.approx(roomy, abs=0.05)
    assert cramped > 3.75


def test_a_fused_tree_has_the_strengths_of_both(target):
    def first_and_repeat(algorithm):
        chain = "--speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 12"
        with split(target, f"{chain} --no-speculative-adaptive --speculative-algorithm {algorithm}") as cluster:
            return cluster.steps(PROMPTS[0], 31), cluster.steps(PROMPTS[0], 31)

    model, ngram, fused = map(first_and_repeat, ["MTP", "NGRAM", "MTP,NGRAM"])
    assert fused[0] <= model[0] < ngram[0]
    assert fused[1] <= ngram[1] < model[1]


def test_under_a_grammar(target):
    """It forbids one letter. The layer cannot foresee what the target takes in its place."""
    bodies = [generate_body(prompt, TOKENS, regex="[a-o]{40}", ignore_eos=False) for prompt in PROMPTS]
    with colocated(target, PLAIN) as plain, split(target, TREE) as cluster:
        responses = cluster.all_at_once(bodies)
        assert [each["output_ids"] for each in responses] == [each["output_ids"] for each in plain.all_at_once(bodies)]
        assert any("p" in plain.generate(prompt, TOKENS)["text"] for prompt in PROMPTS)
    assert acceptance_length([each["meta_info"]["spec_verify_ct"] for each in responses]) > 1.75


def test_check_draft_needs_no_flag(target, family, tmp_path, capsys):
    data = language.write_prompts(tmp_path / "prompts.jsonl", 8)
    assert main(f"check-draft --model {target} --data {data} --max-new-tokens 32 --min-acceptance 0.9".split()) == 0
    report = capsys.readouterr().out
    assert "an MTP layer" in report
    assert f"{'before' if family == 'mimo' else 'after'} the final norm" in report
