"""Replay equals eager, and overlap changes nothing. On CPU, tests/support/tape.py stands in for CUDA's graphs."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from pdspec.core.request import Request, Sampling
from pdspec.core.step import Masks, NewRequest, PageGrant, Phase, SchedulerEntry, SchedulerOutput, Tree
from pdspec.engine import offline
from pdspec.engine.costs import decode_graphs, rough_costs
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner import graphs
from pdspec.runner.load import load_runner
from pdspec.runner.step import ScheduledBatch, Shape, Step
from pdspec.spec.budget import _Choice
from pdspec.spec.cost import Load
from tests.support import tape
from tests.support.client import random_prompt
from tests.support.costs import fix_costs
from tests.support.offline import joined, longest_step, make_requests, small_config, start, steps_of, with_device

drafters = pytest.mark.parametrize("drafter", [None, "EAGLE3", "STANDALONE", "DFLASH", "DSPARK"])


@pytest.fixture
def launch(device, monkeypatch):
    def launch(config):
        if device.type == "cuda":
            from pdspec.kernels.triton import TritonKernels

            return start(config, TritonKernels(device))
        monkeypatch.setattr(graphs, "_PROMPT_TOKENS", (24, 64))  # the reference's attention is too slow for more
        return start(config, ReferenceKernels(), tape.record)

    return launch


@drafters
def test_every_batch_size_falling_and_rising_with_a_nearly_full_pool(models, launch, drafter):
    config = small_config(models, drafter, tokens=200)
    eager, _ = launch(config)
    replayed, loaded = launch(with_device(config, graph_sizes=(1, 2, 4), overlap=True))
    for turn, count in enumerate([5, 4, 3, 2, 1, 2, 3, 4, 5]):
        requests = make_requests(count, tokens=9, seed=turn)
        expected = steps_of(eager, requests)
        assert steps_of(replayed, requests) == expected
        assert longest_step(expected) > 1 or not drafter
    assert loaded.runner.graphs.replays > 30


@pytest.mark.parametrize("drafter", ["EAGLE3", "STANDALONE"])
def test_penalties_masks_and_logprobs_go_through_the_same_graphs(models, launch, monkeypatch, drafter):
    options = {
        "repetition_penalty": 3.0,
        "presence_penalty": 2.0,
        "bias_tokens": (7,),
        "bias_values": (9.0,),
        "logprobs": 2,
    }
    stops = {"stop_token_ids": tuple(range(60)), "min_new_tokens": 8}
    requests = [
        dataclasses.replace(request, sampling=dataclasses.replace(request.sampling, **own))
        for request, own in zip(make_requests(4), [options, options | stops, {}, stops], strict=True)
    ]

    def run(engine):
        events = sorted(offline.generate(engine, zip("abcd", requests, strict=True)), key=lambda event: event.id)
        tokens = [token for event in events for token in event.tokens]
        logprobs = [each.logprob for event in events for each in event.token_logprobs]
        return tokens, logprobs

    tokens, logprobs = run(launch(small_config(models))[0])
    engine = launch(small_config(models, drafter, graph_sizes=(4,), overlap=True))[0]
    monkeypatch.setattr(Step, "_lay_out", lambda *_: pytest.fail("a step ran eagerly"))
    assert run(engine) == (tokens, pytest.approx(logprobs, abs=1e-3))


@drafters
def test_a_replay_runs_none_of_the_steps_python_and_padding_writes_only_the_padding_page(
    models, launch, monkeypatch, drafter
):
    engine, loaded = launch(small_config(models, drafter, graph_sizes=(4,)))
    assert loaded.pool[0].any() and not loaded.pool[1:].any()  # capturing ran nothing but padding
    monkeypatch.setattr(Step, "_lay_out", lambda *_: pytest.fail("a step ran eagerly"))
    steps_of(engine, make_requests(1))
    assert not loaded.pool[10:].any()


@pytest.mark.parametrize("graph_sizes", [(), (4,)], ids=["eager", "graphs"])
def test_masks_come_between_a_steps_halves_and_a_late_or_short_one_affects_only_its_request(
    models, launch, graph_sizes
):
    loaded = launch(small_config(models, "STANDALONE", graph_sizes=graph_sizes))[1]
    runner = loaded.runner
    mask_bytes = -(-loaded.target.config.vocab_size // 32) * 4
    new_requests = [NewRequest(req_index, [5], 0, Sampling(9), prompt_len=1) for req_index in range(3)]
    grants = [PageGrant(req_index, 0, range(1 + 4 * req_index, 5 + 4 * req_index)) for req_index in range(3)]
    depth = loaded.draft.needs.tree.steps
    entries = [
        SchedulerEntry(req_index, 1, 2, next_tree_size=2, tree=Tree([7, 8], [0, 1]), draft_backlog=1, masked=True)
        for req_index in range(3)
    ]
    begun = runner.begin(SchedulerOutput.of(new_requests, grants, entries, Phase.DECODE, depth=depth))
    only = b"".join((1 << token).to_bytes(mask_bytes, "little") for token in (7, 8, 9, 7, 8))
    on_time, _, short = runner.finish(begun, Masks(np.arange(3), np.array([3, 0, 2]), only)).wait()
    assert (on_time.tokens, short.tokens) == ([7, 8, 9], [7, 8])
    assert loaded.states.lengths[:3].tolist() == [3, 0, 2]
    assert runner.graphs.replays == len(graph_sizes)


def test_a_prompt_chunk_has_a_graph_beside_any_batch_and_is_not_pushed_up_a_bucket(models):
    config = small_config(models, graph_sizes=(1, 8, 16, 64, 256))
    config = dataclasses.replace(config, scheduler=dataclasses.replace(config.scheduler, max_running=256))
    captured = load_runner(with_device(config, graph_sizes=()), ReferenceKernels("meta")).runner.graphs
    captured.capture(graphs.buckets(config, draft_slots_ahead=0), lambda function: lambda: None)
    for chunk, decodes in itertools.product((128, 256, 512), (0, 5, 9, 200)):
        requests = 1 + decodes
        bucket = captured.covering(Shape(Phase.PROMPT, requests, chunk + decodes, requests, 1, 0, 0))
        assert bucket.num_tokens - bucket.requests == chunk - 1
        assert decodes or bucket.num_tokens == chunk


@pytest.mark.parametrize(("options", "columns"), [({}, 2), ({"presence_penalty": 1.0}, 2), ({"logprobs": 1}, 43)])
def test_logits_are_copied_and_logprobs_read_back_only_when_requested(models, launch, options, columns):
    runner = launch(small_config(models, graph_sizes=(4,)))[1].runner
    entries = SchedulerEntry(0, 1, penalised="presence_penalty" in options, logprobs=options.get("logprobs", -1))
    new_request = NewRequest(0, [5], 0, Sampling(4, **options), prompt_len=1)
    begun = runner.begin(SchedulerOutput.of([new_request], [PageGrant(0, 0, [1])], [entries], Phase.DECODE))
    assert (begun.shape.requests, begun.shape.options) == (4, bool(options))
    assert runner.finish(begun).results.wait().shape == (1, columns)


@pytest.mark.parametrize("drafter", ["EAGLE3", "STANDALONE"])
def test_the_budget_and_the_last_position_give_plain_tokens_under_graphs(models, launch, drafter, monkeypatch):
    requests = [Request(tuple(random_prompt(n)), n, Sampling(96 - n, 20.0, seed=n)) for n in (70, 81, 95)]
    expected = joined(steps_of(launch(small_config(models))[0], requests))
    config = adaptive(small_config(models, drafter, graph_sizes=(3,), overlap=True))
    fix_costs(monkeypatch, rough_costs("cuda"))  # under which draft tokens pay
    steps = steps_of(launch(config)[0], requests)
    assert joined(steps) == expected
    assert longest_step(steps) > 1


def adaptive(config):
    return dataclasses.replace(config, speculation=dataclasses.replace(config.speculation, adaptive=True))


@pytest.mark.parametrize("drafter", ["EAGLE3", "STANDALONE"])
@pytest.mark.parametrize("options", [{}, {"presence_penalty": 0.01}], ids=["plain", "options"])
def test_whatever_depth_the_budget_prefers_each_step_has_a_graph_of_its_own_depth(
    models, launch, monkeypatch, drafter, options
):
    requests = [Request(tuple(random_prompt(n)), n, Sampling(24, 20.0, seed=n, **options)) for n in (5, 6, 7, 8, 9)]
    requests[0] = dataclasses.replace(requests[0], sampling=Sampling(9, 20.0, **options))  # a prompt joins the rest
    expected = joined(steps_of(launch(small_config(models))[0], requests))
    config = adaptive(small_config(models, drafter, tree=(5, 1, 4), graph_sizes=(4,), overlap=True))
    config = dataclasses.replace(config, scheduler=dataclasses.replace(config.scheduler, max_running=4))
    fix_costs(monkeypatch, rough_costs("cuda"))
    engine, loaded = launch(config)
    budget = engine.speculation.budget
    assert budget.depths == [1, 2, 5]

    preferred = itertools.cycle(np.repeat([1, 2, 5], 2).tolist())
    budget.add_acceptance_samples(np.zeros((32, 4, 3), np.float32))
    monkeypatch.setattr(budget, "_weigh_depths", lambda *_: _Choice(next(preferred), True, 1.0, 100))
    ran = set()
    begin = loaded.runner.begin

    def watched(scheduler_output):
        budget._weighed = None
        begun = begin(scheduler_output)
        depth = scheduler_output.depth if scheduler_output.entries.next_tree_size.any() else 0
        assert begun.shape in loaded.runner.graphs.shapes and begun.shape.depth == depth
        ran.add(depth)
        return begun

    monkeypatch.setattr(loaded.runner, "begin", watched)
    assert joined(steps_of(engine, requests)) == expected
    assert ran - {0} == ({5} if options else {1, 2, 5})


@pytest.mark.parametrize("budgeted", [False, True])
@pytest.mark.parametrize("role", ["null", "decode"])
def test_a_step_runs_in_the_graph_that_it_was_priced_as_and_in_none_that_drafts_more(models, budgeted, role):
    config = small_config(models, "EAGLE3", tree=(7, 4, 16), graph_sizes=(1, 2, 4, 8, 12, 16))
    config = dataclasses.replace(adaptive(config) if budgeted else config, role=role)
    loaded = load_runner(with_device(config, graph_sizes=()), ReferenceKernels("meta"))
    captured = loaded.runner.graphs
    captured.capture(graphs.buckets(config, draft_slots_ahead=0), lambda function: lambda: None)
    costs = dataclasses.replace(rough_costs("cuda"), graphs=decode_graphs(loaded))
    depths = (0, 1, 3, 7) if budgeted else (0, 7)
    assert {shape.depth for shape in captured.shapes} == set(depths)
    for requests, each, depth in itertools.product(range(1, 17), (1, 2, 4, 5, 16), depths):
        num_tokens = requests * each
        drafting = int(depth > 0)
        shape = Shape(Phase.DECODE, requests, num_tokens, num_tokens, each, requests, drafting, depth)
        bucket = captured.covering(shape)
        priced = costs._padded(Load(requests, num_tokens, 0, drafting, depth))
        assert (bucket.num_tokens, bucket.drafting, bucket.depth) == (priced.num_tokens, priced.drafting, depth)
        if not depth:
            with_prompt = shape._replace(phase=Phase.PROMPT, num_tokens=requests + 40, nodes=requests)
            assert not captured.covering(with_prompt._replace(width=min(each, requests))).drafting


@drafters
def test_the_step_runs_on_the_meta_device(models, drafter):
    config = dataclasses.replace(small_config(models, drafter, graph_sizes=(1, 4)), role="decode")
    step = load_runner(config, ReferenceKernels("meta")).step
    shapes = graphs.buckets(config, draft_slots_ahead=1)
    assert {shape.phase for shape in shapes} == set(Phase) - ({Phase.RESUME} if not drafter else set())
    for shape in {shape.phase: shape for shape in shapes}.values():
        batch = ScheduledBatch(
            *torch.zeros(len(ScheduledBatch._fields), shape.requests, dtype=torch.int64, device="meta")
        )
        assert step(batch, shape).shape == (
            shape.requests,
            1 + shape.width * (1 + 41 * shape.options) + 21 * bool(drafter),
        )


def test_a_step_that_no_bucket_covers_runs_eagerly(models, launch):
    captured = launch(small_config(models, graph_sizes=(2, 4)))[1].runner.graphs
    sizes = [captured.covering(Shape(Phase.DECODE, n, n, n, 1, 0, 0)) for n in range(1, 6)]
    assert [shape and shape.requests for shape in sizes] == [2, 2, 4, 4, None]
