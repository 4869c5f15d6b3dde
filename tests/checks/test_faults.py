"""A rehearsal can fail: each fault that is planted here is found."""

import dataclasses

import pytest

from checks import engines
from checks.judge import Judge
from checks.model import made_up
from checks.responses import uneven_requests, with_options
from checks.run import Run
from checks.sections.launch import check_defaults, compare_kernels
from checks.sections.sampling import OPTIONS
from checks.sections.speculation import check_eagle3
from pdspec.kernels.native import NativeKernels
from pdspec.spec.drafters.eagle.heads import Eagle3


class RecordedRun(Run):
    def __init__(self, scratch):
        super().__init__(scratch, rehearsal=True)
        self.failures = []

    def expect(self, passed, claim):
        if not passed:
            self.failures.append(claim)


@pytest.fixture
def run(tmp_path):
    return RecordedRun(tmp_path)


def test_an_accepted_path_whose_kv_is_not_moved_shows_in_tokens_and_logprobs(run, monkeypatch):
    monkeypatch.setattr(NativeKernels, "copy_slots", lambda *arguments: None)
    check_eagle3(run)
    assert any("tokens are the oracle's" in claim for claim in run.failures)
    assert any("logprobs err" in claim for claim in run.failures)


def test_a_broken_kernel_is_named_though_the_worker_falls_back_and_serves(run, monkeypatch):
    rms_norm = NativeKernels.rms_norm
    monkeypatch.setattr(NativeKernels, "rms_norm", lambda *arguments, **named: 2 * rms_norm(*arguments, **named))
    compare_kernels(run)
    check_defaults(run)
    assert [claim.partition(" (")[0] for claim in run.failures] == [
        "rms_norm",
        "the launch check fell back from rms_norm",
    ]


def test_hidden_states_of_the_wrong_layer_show_only_in_acceptance(run, monkeypatch):
    absorb = Eagle3.absorb
    monkeypatch.setattr(Eagle3, "absorb", lambda self, rows, *states, kv: absorb(self, rows, *states[::-1], kv=kv))
    check_eagle3(run)
    assert run.failures
    assert all("acceptance length" in claim for claim in run.failures)


@pytest.mark.parametrize(
    ("group", "option", "ignored"),
    [
        ("temperature", "seed", 0),
        ("top-k", "top_k", 0),
        ("top-p", "top_p", 1.0),
        ("min-p", "min_p", 0.0),
        ("repetition penalty", "repetition_penalty", 1.0),
        ("frequency and presence penalties", "frequency_penalty", 0.0),
        ("frequency and presence penalties", "presence_penalty", 0.0),
        ("min_tokens", "min_new_tokens", 0),
    ],
)
def test_a_sampling_option_that_the_engine_ignores(run, group, option, ignored):
    model = made_up(run)
    asked = uneven_requests(model, 3, seed=0, **OPTIONS[group])
    served = [with_options(request, **{option: ignored}) for request in asked]
    answers = engines.serve(run, model, engines.PLAIN, served)
    judge = Judge(run, model)
    judge.check("as served", answers)
    assert not run.failures

    judge.check("as asked", [dataclasses.replace(a, request=r) for a, r in zip(answers, asked, strict=True)])
    assert run.failures
