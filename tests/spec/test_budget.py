import random
import statistics
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdspec._drafts import Calibration, Forest
from pdspec.cache.pages import PagePool
from pdspec.core.config import SchedulerConfig
from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.request import Request, Sampling
from pdspec.engine.costs import rough_costs
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.sequence import Sequence
from pdspec.spec.budget import Budget
from pdspec.spec.cost import CostModel, Curve, Load
from pdspec.spec.cost_shapes import Limits, shape_of, sizes_to_measure
from pdspec.spec.host_budget import HostBudget
from pdspec.spec.policy import Speculation


def padded(accept_probs):
    return np.array([[*tree, *[0] * (8 - len(tree))] for tree in accept_probs], np.float32)


def allocate(accept_probs, costs=None):
    budget = Budget(costs or rough_costs("cpu"))
    return budget.allocate(padded(accept_probs), context=0).tolist()


def test_draft_tokens_go_where_they_pay():
    assert allocate([[0.9, 0.8, 0.4, 0.1]]) == [3]
    assert allocate([[0.2]]) == [1]
    assert allocate([[0.6]] * 64) == [0] * 64
    assert allocate([[0.01], [0.9, 0.8], []]) == [0, 2, 0]


def test_a_graphs_padding_is_filled_but_the_next_graph_must_pay_for_itself():
    costs = CostModel(Curve([1, 4, 8], [1.0, 1.1, 2.0]), graphs=[(1, 1), (4, 1), (8, 1)])
    assert allocate([[0.5, 0.05, 0.05, 0.05]], costs) == [3]
    assert allocate([[0.9] * 7], costs) == [7]


def drafting(budget, accept_probs, steps, requests=1, falls_behind=False, full_or_none=False):
    """The depth to which a batch drafts chains in each step, or 0."""
    depths = []
    draft_backlogs = np.zeros(requests, np.int64)
    plain = Load(requests, requests)
    depth = 0
    for step in range(steps):
        budget.allocate(padded([accept_probs[:depth]] * requests), 0)
        depth = 0
        if not budget.rests(requests):
            depth, drafts = budget.choose_depth(plain, draft_backlogs, np.full(requests, 500), full_or_none)
            depth *= bool(drafts.any())
        if depth and budget.sampling_acceptance:
            sample = padded([accept_probs[:each] for each in (0, *budget.depths)])
            budget.add_acceptance_samples(np.stack([sample] * min(requests, 8)))
        depths.append(depth)
        is_new_request = step % 100 == 0
        draft_backlogs[:] = 0 if depth or is_new_request else draft_backlogs + falls_behind
    return depths


def with_levels(first, further, **settings):
    """A plain step takes a second, and draft tokens are nearly free."""
    return CostModel(Curve([1, 4096], [1.0, 2.0]), Curve([4096], [first]), Curve([4096], [further]), **settings)


def usual(depths):
    return statistics.mode(depths[100:])


FADING = [0.9, 0.8, 0.1, 0.05]
USELESS = [0.05, 0.01, 0.01, 0.01]
GOOD = [0.9, 0.8, 0.7, 0.6]


@pytest.mark.parametrize("falls_behind", [False, True])
def test_a_draft_model_runs_as_deep_as_pays_rests_when_it_does_not_and_comes_back(falls_behind):
    costs = rough_costs("cpu")
    costs.first_level = costs.further_level = Curve([1, 64], [0.01, 0.02])
    budget = Budget(costs, [1, 2, 3, 4])
    assert usual(drafting(budget, FADING, 200, 1, falls_behind)) == 2
    resting = drafting(budget, USELESS, 6000, 1, falls_behind)[100:]
    assert 0 < sum(map(bool, resting)) < 0.01 * len(resting)
    back = drafting(budget, GOOD, 2200, 1, falls_behind)[-1000:]
    assert (0, 0) not in pairwise(back)

    def speed(depths):
        seconds = sum(costs.seconds(Load(1, 1 + depth, 0, int(depth > 0), depth)) for depth in depths)
        return sum(1 + sum(GOOD[:depth]) for depth in depths) / seconds

    assert speed(back) > 0.99 * speed([depth for depth in back if depth])  # the pauses that refit the costs


@pytest.mark.parametrize(("first", "further", "depth"), [(0.3, 0.005, 4), (0.05, 0.2, 2), (2.0, 0.005, 0)])
def test_the_depth_follows_the_cost_of_further_levels_and_not_that_of_the_first(first, further, depth):
    assert usual(drafting(Budget(with_levels(first, further), [1, 2, 3, 4]), FADING, 200)) == depth


def test_a_step_with_no_shallow_graph_drafts_to_full_depth_only_if_that_pays():
    def depths(accept_probs, full_or_none):
        return drafting(Budget(with_levels(0.1, 0.3), [1, 4]), accept_probs, 300, full_or_none=full_or_none)

    assert usual(depths([0.5, 0.1], False)) == 1
    assert usual(depths([0.5, 0.1], True)) == 0
    assert usual(depths([0.9, 0.6, 0.2], False)) == 1
    assert usual(depths([0.9, 0.6, 0.2], True)) == 4


@pytest.mark.parametrize("requests", [1, 32])
@pytest.mark.parametrize("accept_probs", [USELESS, [0.2, 0.02]], ids=["useless", "pays at depth 1"])
def test_warm_up_samples_and_probes_leave_a_poor_draft_model_close_to_no_speculation(requests, accept_probs):
    depths = drafting(Budget(with_levels(0.15, 0.15), [1, 2, 3, 4]), accept_probs, 4000, requests)
    tokens = sum(1 + sum(accept_probs[:depth]) for depth in depths)
    seconds = sum(1 + 0.15 * depth for depth in depths)
    assert 4 in depths[1000:]
    assert tokens / seconds > 0.99


def test_a_draft_model_is_dropped_soon_after_its_text_changes():
    budget = Budget(with_levels(0.3, 0.01), [1, 2, 3, 4])
    assert usual(drafting(budget, GOOD, 200)) == 4
    assert sum(map(bool, drafting(budget, USELESS, 400))) < 90


def test_one_request_that_drafts_pays_for_all_of_its_graph():
    levels = Curve([2, 128], [0.1, 6.4]), Curve([2, 128], [0.01, 0.64])
    costs = CostModel(Curve([1, 4096], [1.0, 1.0]), *levels, topk=2)
    lone = Load(40, 40, drafting=1, depth=3)
    assert costs.seconds(lone) == pytest.approx(1.12)
    costs.graphs = [(1, 1), (64, 64)]
    assert costs.seconds(lone) == pytest.approx(1 + 64 * 0.12)
    assert costs.seconds(Load(40, 40)) == 1
    assert costs.seconds(lone._replace(requests=65, num_tokens=65)) == pytest.approx(1.12)


@pytest.mark.parametrize(("graphs", "depth"), [((), 1), ([(64, 64), (128, 64)], 0)])
def test_a_few_requests_do_not_make_a_large_graph_draft(graphs, depth):
    costs = CostModel(Curve([1, 4096], [1.0, 1.0]), Curve([1, 64], [0.002, 0.128]), graphs=graphs)
    budget = Budget(costs, [1])
    budget.add_acceptance_samples(np.tile(padded([[], [0.9]]), (32, 1, 1)))
    _, drafts = budget.choose_depth(Load(64, 64), np.zeros(2, np.int64), np.full(2, 500))
    assert drafts.tolist() == [bool(depth)] * 2


@pytest.mark.parametrize(("first_level", "draft_token"), [(0.45, 0.0), (0.1, 0.35)], ids=["drafting", "verifying"])
def test_a_draft_model_that_pays_only_by_wrong_costs_is_found_out(first_level, draft_token):
    """Every step would be dearer than predicted by one factor, which looks like a slower machine."""
    costs = CostModel(Curve([1, 2], [1.0, 1.0]), Curve([1], [0.1]))
    budget = Budget(costs, [1])
    generator = random.Random(0)
    drafts = []
    for _ in range(500):
        (verified,) = budget.allocate(padded([[0.3] if any(drafts[-1:]) else []]), 0).tolist()
        drafts.append(not budget.rests(1) and budget.choose_depth(Load(1, 1), np.zeros(1), np.full(1, 500))[1][0])
        if budget.sampling_acceptance:
            budget.add_acceptance_samples(padded([[], [0.3]])[None])
        seconds = (1 + first_level * drafts[-1] + draft_token * verified) * generator.uniform(0.97, 1.03)
        costs.observe(Load(1, 1 + verified, 0, int(drafts[-1]), 1), seconds)
    assert sum(drafts[:50]) >= 48  # all but a pause or two
    assert np.mean(drafts[300:]) < 0.2


def test_live_steps_refit_the_first_level_apart_from_the_others():
    costs = with_levels(0.3, 0.3)
    generator = random.Random(0)
    for _ in range(500):
        depth = generator.choice([0, 1, 4])
        seconds = 1 + 0.6 + 0.1 * (depth - 1) if depth else 1
        costs.observe(Load(1, 1, drafting=int(depth > 0), depth=depth), seconds)
    assert costs.level_seconds(Load(1, 1, drafting=1)) == pytest.approx((0.6, 0.1), rel=0.1)


def test_the_cost_model_follows_live_steps():
    costs = rough_costs("cpu")
    generator = random.Random(0)
    for _ in range(3000):
        num_tokens = generator.choice([1, 2, 4, 8])
        costs.observe(Load(1, num_tokens), (0.1 + 0.05 * num_tokens) * generator.uniform(0.95, 1.05))
    assert [costs.seconds(Load(1, num_tokens)) for num_tokens in (1, 8)] == pytest.approx([0.15, 0.5], rel=0.05)
    assert 0.01 < costs.error < 0.05


def test_calibration_learns_what_a_drafters_confidence_is_worth():
    calibration = Calibration()
    generator = random.Random(0)
    req_indices = np.array([0])
    greedy = np.array([0])
    sampled = np.array([1])
    forest = Forest(1)
    forest.set(0, [5, 6], [0, 1], [0.9, 0.45])
    for _ in range(2000):
        tokens = [5, 6] if generator.random() < 0.3 else [7]
        calibration.observe(forest, req_indices, greedy, np.array([tokens]), np.array([len(tokens)]))
    assert calibration.apply(forest, req_indices, greedy, False).get(0)[2] == pytest.approx([0.3, 0.3], abs=0.06)
    assert calibration.apply(forest, req_indices, sampled, False).get(0)[2] == pytest.approx([0.9, 0.45])


def test_overconfidence_that_one_level_of_confidence_shows_is_expected_of_the_others():
    calibration = Calibration()
    req_indices = np.array([0])
    greedy = np.array([0])
    forest = Forest(1)
    forest.set(0, [5], [0], [0.9])
    for _ in range(20):
        calibration.observe(forest, req_indices, greedy, np.array([[7]]), np.array([1]))
    forest.set(0, [5], [0], [0.5])
    assert calibration.apply(forest, req_indices, greedy, False).get(0)[2] == pytest.approx([0.05], abs=0.01)


def test_a_forecast_is_kept_only_for_a_few_plain_steps_of_one_batch_size():
    budget = Budget(rough_costs("cpu"))
    assert not budget.repeats_plain_step(2)
    budget.allocate(padded([[], []]), 0)
    assert not budget.repeats_plain_step(3)
    kept = [budget.repeats_plain_step(2) for _ in range(20)]
    assert kept[0] and not kept[-1]
    budget.allocate(padded([[0.9], []]), 0)
    assert not budget.repeats_plain_step(2)


@given(st.integers(1, 9), st.integers(0, 20), st.booleans())
def test_many_sizes_priced_at_once_cost_what_each_does_alone(requests, extra, graphs):
    sizes = sorted((size * each, size) for size in (1, 2, 4, 8) for each in (1, 3, 6)) if graphs else ()
    costs = CostModel(Curve([2, 4, 32], [1.0, 1.1, 2.0]), per_request=0.1, per_key=0.01, per_pair=0.02, graphs=sizes)
    load = Load(requests, requests + extra, context=7)
    expected = [costs.seconds(load._replace(num_tokens=load.num_tokens + more)) for more in range(1, 61)]
    assert costs.with_more_tokens(load, np.arange(1, 61)).tolist() == pytest.approx(expected)


def proposing(host, steps, cost, saved):
    """The share of steps, of a second each, in which the host proposes."""
    proposed = 0
    for _ in range(steps):
        if host.proposes:
            host.proposed(cost)
            host.stepped(1.0, saved)
            proposed += 1
        else:
            host.stepped(1.0, 0)
    return proposed / steps


def test_the_host_stops_proposing_when_its_time_does_not_pay_probes_and_comes_back():
    host = HostBudget(1)
    assert proposing(host, 1000, cost=0.1, saved=0.3) == 1
    assert proposing(host, 1000, cost=0.1, saved=0) == pytest.approx(0.025, abs=0.005)
    assert proposing(host, 1000, cost=0.1, saved=0.3) > 0.97
    host.hidden = True
    assert proposing(host, 1000, cost=0.09, saved=0) == 1


@pytest.mark.parametrize(("gaining", "least", "most"), [(0, 0.03, 0.06), (5, 0.03, 0.06), (6, 0.9, 1)])
def test_overlap_is_given_up_only_where_most_of_the_batch_gains_and_for_probes(gaining, least, most):
    host = HostBudget(10)
    req_indices = np.arange(10)
    waits = []
    for _ in range(1000):
        host.stepped(1.0, 0)
        waits.append(host.waits(req_indices, 10))
        if waits[-1]:
            host.waited(0.1)
            host.gained(req_indices, 0.5 * (req_indices < gaining))
    assert least <= np.mean(waits) <= most
    assert not host.waits(req_indices[:5], 10)


def test_tokens_beyond_a_full_decode_step_are_chunks_beside_requests_with_full_trees():
    assert shape_of(16384, Limits(128, 8, 16384, 8192)) == ([8] * 126, [7688, 7688])
    assert max(sizes_to_measure(Limits(128, 8, 0, 8192), [1, 8, 64])) == 1024


@given(st.integers(1, 12), st.integers(1, 9), st.integers(0, 300), st.integers(1, 200), st.lists(st.integers(1, 200)))
def test_the_scheduler_can_emit_every_shape_that_is_measured(
    max_requests, max_nodes, num_prompt_tokens, longest, captured
):
    limits = Limits(max_requests, max_nodes, num_prompt_tokens, longest)
    for num_tokens in sizes_to_measure(limits, captured):
        decodes, chunks = shape_of(num_tokens, limits)
        assert sum(decodes) + sum(chunks) == num_tokens
        assert max(decodes, default=1) <= max_nodes
        assert max(chunks, default=0) <= longest
        config = SchedulerConfig(16, max_requests, None, max(num_prompt_tokens, 1), prefix_cache=False)
        scheduler = Scheduler(config, PagePool(1000), Speculation(DraftNeeds(), max_nodes - 1))
        table = scheduler.table
        for _ in decodes:
            sequence = Sequence("", Request((1,), 1, Sampling(99)))
            scheduler.add(sequence)
            scheduler.commit(scheduler.schedule(), np.array([[1]]), np.array([1]))
            table.paused[sequence.req_index] = True  # so that only the next one steps
        table.paused[:] = False
        table.tree_sizes[: len(decodes)] = [nodes - 1 for nodes in decodes]
        for length in chunks:
            scheduler.add(Sequence("", Request((2,) * length, length, Sampling(1))))
        entries = scheduler.schedule().scheduler_output.entries
        assert (entries.num_scheduled_tokens + entries.num_draft_tokens).tolist() == decodes + chunks


def test_a_size_that_was_timed_too_high_is_corrected_without_being_run():
    costs = CostModel(Curve([32, 64, 128], [0.1, 0.15, 0.5]))
    costs.observe(Load(16, 64), 0.15)
    assert costs.seconds(Load(16, 128)) == pytest.approx(0.3)
