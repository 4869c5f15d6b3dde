"""The budget in a real engine."""

import itertools
import json

import numpy as np
import pytest

from pdspec.core.config import TreeShape
from pdspec.engine import costs
from pdspec.engine.build import build_engine
from pdspec.launch.serve import preflight
from pdspec.spec.budget import Budget
from pdspec.spec.cost import CostModel, Curve
from tests.support.client import random_prompt
from tests.support.cluster import colocated, make_config, split
from tests.support.costs import fix_costs


def test_costs_are_measured_once_for_each_setting_and_a_damaged_cache_is_ignored(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    measured = []
    measure = costs._measure
    monkeypatch.setattr(costs, "_measure", lambda *args: measured.append(1) or measure(*args))

    def start(flags=""):
        config = make_config(tiny, f"--max-running-requests 2 --chunked-prefill-size 8 {flags}")
        return build_engine(config, preflight(config)).speculation.budget.costs

    assert start() == start() and len(measured) == 1
    (file,) = (tmp_path / "pdspec").iterdir()
    good = json.loads(file.read_text())
    wrong = [{"format": 0}, {"key": ""}, {"per_key": "x"}, {"verify": {"rows": [1], "seconds": [float("nan")]}}]
    for text in ("", "[]", '{"verify": ', *(json.dumps(good | change) for change in wrong)):
        file.write_text(text)
        assert start().verify.num_tokens == good["verify"]["rows"]
    start("--dtype float16")
    assert len(measured) == 9


@pytest.mark.parametrize("spell", [range(first, first + 9) for first in range(0, 24, 3)], ids=str)
def test_a_slow_spell_of_the_machine_leaves_no_step_in_the_curve(spell):
    sizes = list(range(1, 11))
    turns = itertools.count()

    def true_seconds(num_tokens):
        return 0.02 + num_tokens / 1000

    def measure(num_tokens):
        slowdown = 3 if next(turns) in spell else 1
        return true_seconds(num_tokens) * slowdown

    assert costs._curve(sizes, measure).seconds == [true_seconds(size) for size in sizes]


@pytest.mark.parametrize(("first", "further"), [(0.3, 0.01), (0.05, 0.1)], ids=["block", "EAGLE"])
@pytest.mark.parametrize("spell", [range(8), range(7, 20), range(20, 30)], ids=str)
def test_a_trees_first_level_is_measured_apart_from_the_others(first, further, spell):
    turns = itertools.count()

    def measure(requests, depth):
        drafting = first + (depth - 1) * further if depth else 0
        slowdown = 3 if next(turns) in spell else 1
        return (5 + requests * drafting) / 1000 * slowdown

    curves = costs._level_curves([1, 8], TreeShape(7, 4, 16), measure)
    for curve, milliseconds in zip(curves, (first, further), strict=True):
        assert curve == Curve([4, 32], pytest.approx([milliseconds / 1000, 8 * milliseconds / 1000]))


def test_drafting_is_measured_on_batches_that_fill_their_graphs():
    assert costs._draft_batches(48, []) == [1, 2, 8, 32, 48]
    assert costs._draft_batches(48, [4, 12, 24]) == [4, 12, 32, 48]


def test_one_slow_step_does_not_end_the_measuring_but_a_long_size_does():
    times = {16: iter([0.9, 0.1, 0.1, 0.1]), 32: iter([0.4, 0.3])}
    assert costs._curve([16, 32, 64], lambda size: next(times[size])) == Curve([16, 32], [0.1, 0.3])


@pytest.mark.parametrize(("token_seconds", "speculates"), [(0.01, True), (1.1, False)])
def test_the_budget_verifies_good_draft_tokens_only_where_they_are_cheap(tiny, monkeypatch, token_seconds, speculates):
    fix_costs(monkeypatch, CostModel(Curve([1, 64], [1.0, 1 + 63 * token_seconds])))
    with split(tiny) as cluster:
        cluster.ids(random_prompt(16), 60)
        steps = cluster.steps(random_prompt(16), 60)
    assert steps < 15 if speculates else steps == 59


@pytest.mark.parametrize("start", [colocated, split])
def test_a_draft_model_that_rested_catches_up_through_the_cache_with_no_loss_of_acceptance(tiny, monkeypatch, start):
    """The target drafts for itself, so any hole in the draft's KV shows as a rejected token."""
    resumed = False

    def choose_depth(self, plain, draft_backlogs, tokens_left, full_or_none):
        return 3, resumed & (tokens_left < 41)

    monkeypatch.setattr(Budget, "allocate", lambda self, accept_probs, *_: np.count_nonzero(accept_probs, axis=1))
    monkeypatch.setattr(Budget, "choose_depth", choose_depth)
    monkeypatch.setattr(Budget, "drafting", False)
    with start(tiny, f"--speculative-draft-model {tiny} --speculative-eagle-topk 1") as cluster:
        engine = cluster.engines[-1]
        drafter = engine._runner._drafter
        run = drafter._run
        pass_sizes = []

        def watched(batch):
            pass_sizes.append(len(batch.tokens))
            return run(batch)

        monkeypatch.setattr(drafter, "_run", watched)
        prompt = random_prompt(40)
        prompt += cluster.ids(prompt, 60)
        assert not pass_sizes and engine._pool.draftless
        resumed = True
        assert cluster.steps(prompt, 61) == 21 + 10
        assert max(pass_sizes) > 60 and not engine._pool.draftless
