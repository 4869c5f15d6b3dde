"""A rehearsal can fail: each fault that is planted here is found."""

import sys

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

    def doubled(*arguments, **named):
        return 2 * rms_norm(*arguments, **named)

    monkeypatch.setattr(NativeKernels, "rms_norm", doubled)
    compare_kernels(run)
    check_defaults(run)
    assert [claim.partition(" (")[0] for claim in run.failures] == [
        "rms_norm",
        "the launch check fell back from rms_norm",
    ]


def test_an_engine_starts_on_a_host_without_transformers(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    model = made_up(run)
    responses = engines.serve(run, model, engines.PLAIN, uneven_requests(model, 1, seed=0))
    Judge(run, model).check("plain", responses)
    assert not run.failures


def test_hidden_states_of_the_wrong_layer_show_only_in_acceptance(run, monkeypatch):
    extend = Eagle3.extend

    def swapped(self, batch, *states, caches):
        return extend(self, batch, *states[::-1], caches=caches)

    monkeypatch.setattr(Eagle3, "extend", swapped)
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
    requested = uneven_requests(model, 3, seed=0, **OPTIONS[group])
    served = [with_options(request, **{option: ignored}) for request in requested]
    responses = engines.serve(run, model, engines.PLAIN, served)
    judge = Judge(run, model)
    judge.check("as served", responses)
    assert not run.failures

    for response, request in zip(responses, requested, strict=True):
        response.request = request
    judge.check("as requested", responses)
    assert run.failures
