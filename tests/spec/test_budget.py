import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdspec._drafts import Calibration, Forest
from pdspec.cache.pages import PagePool
from pdspec.core.config import SchedulerConfig
from pdspec.core.request import Request, Sampling
from pdspec.engine.costs import rough_costs
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.sequence import Sequence
from pdspec.spec.budget import Budget
from pdspec.spec.cost import CostModel, Curve, Load
from pdspec.spec.cost_shapes import Limits, rows_to_measure, shape_of
from pdspec.spec.host_budget import HostBudget
from pdspec.spec.policy import DraftNeeds, Speculation


def padded(offers):
    return np.array([[*offer, *[0] * (8 - len(offer))] for offer in offers], np.float32)


def share(offers, costs=None):
    return Budget(costs or rough_costs("cpu")).share(padded(offers), context=0).tolist()


def test_rows_go_where_they_pay():
    assert share([[0.9, 0.8, 0.4, 0.1]]) == [3]
    assert share([[0.2]]) == [1]
    assert share([[0.6]] * 64) == [0] * 64
    assert share([[0.01], [0.9, 0.8], []]) == [0, 2, 0]


def test_a_graphs_padding_is_filled_but_the_next_graph_must_pay_for_itself():
    costs = CostModel(Curve([1, 4, 8], [1.0, 1.1, 2.0]), graphs=[(1, 1), (4, 1), (8, 1)])
    assert share([[0.5, 0.05, 0.05, 0.05]], costs) == [3]
    assert share([[0.9] * 7], costs) == [7]


def drafting(budget, chances, steps):
    """The depth at which one request drafts in each step, or 0."""
    depths, lag = [], 0
    for step in range(steps):
        depth, (drafts,) = budget.choose(0, np.array([lag]), np.array([500]))
        budget.share(padded([chances[: depth * drafts]]), 0)
        if drafts and budget.surveying:
            budget.survey({d: chances[:d] for d in range(depth + 1)})
        depths.append(depth * drafts)
        lag = 0 if drafts or step % 100 == 0 else lag + 1  # a new request
    return depths


def test_a_draft_model_runs_as_deep_as_pays_rests_when_it_does_not_and_comes_back():
    costs = rough_costs("cpu")
    costs.draft = Curve([1, 64], [0.01, 0.02])
    budget = Budget(costs, [1, 2, 3, 4])
    assert sorted(drafting(budget, [0.9, 0.8, 0.1, 0.01], 200)[100:])[50] == 2
    resting = drafting(budget, [0.05, 0.01, 0.01, 0.01], 6000)[1000:]
    assert 0 < sum(map(bool, resting)) < 0.02 * len(resting)
    assert all(drafting(budget, [0.9, 0.8, 0.7, 0.6], 700)[-100:])


def test_the_cost_model_follows_live_steps():
    costs, generator = rough_costs("cpu"), random.Random(0)
    for _ in range(3000):
        rows = generator.choice([1, 2, 4, 8])
        costs.observe(Load(1, rows), (0.1 + 0.05 * rows) * generator.uniform(0.95, 1.05))
    assert [costs.seconds(Load(1, rows)) for rows in (1, 8)] == pytest.approx([0.15, 0.5], rel=0.05)
    assert 0.01 < costs.error < 0.05


def test_calibration_learns_what_a_drafters_confidence_is_worth():
    calibration, forest, generator = Calibration(), Forest(1), random.Random(0)
    seat, greedy, sampled = np.array([0]), np.array([0]), np.array([1])
    forest.set(0, [5, 6], [0, 1], [0.9, 0.45])
    for _ in range(2000):
        tokens = [5, 6] if generator.random() < 0.3 else [7]
        calibration.observe(forest, seat, greedy, np.array([tokens]), np.array([len(tokens)]))
    assert calibration.apply(forest, seat, greedy, rank=False).get(0)[2] == pytest.approx([0.3, 0.3], abs=0.06)
    assert calibration.apply(forest, seat, sampled, rank=False).get(0)[2] == pytest.approx([0.9, 0.45])


@given(st.integers(1, 9), st.integers(0, 20), st.booleans())
def test_many_sizes_priced_at_once_cost_what_each_does_alone(requests, extra, graphs):
    sizes = sorted((size * each, size) for size in (1, 2, 4, 8) for each in (1, 3, 6)) if graphs else ()
    costs = CostModel(Curve([2, 4, 32], [1.0, 1.1, 2.0]), per_request=0.1, per_key=0.01, per_pair=0.02, graphs=sizes)
    load = Load(requests, requests + extra, context=7)
    expected = [costs.seconds(load._replace(rows=load.rows + more)) for more in range(1, 61)]
    assert costs.with_more_rows(load, 60).tolist() == pytest.approx(expected)


def proposing(host, steps, cost, saved):
    """The share of steps, of a second each, in which the host proposes."""
    proposed = 0
    for _ in range(steps):
        if proposes := host.proposes:
            host.proposed(cost)
        host.stepped(1.0, saved * proposes)
        proposed += proposes
    return proposed / steps


def test_the_host_stops_proposing_when_its_time_does_not_pay_probes_and_comes_back():
    host = HostBudget(1)
    assert proposing(host, 1000, cost=0.2, saved=0.3) == 1
    assert proposing(host, 1000, cost=0.2, saved=0) == pytest.approx(0.05, abs=0.01)
    assert proposing(host, 1000, cost=0.2, saved=0.3) > 0.97
    host.hidden = True
    assert proposing(host, 1000, cost=0.09, saved=0) == 1


@pytest.mark.parametrize(("gaining", "least", "most"), [(0, 0.03, 0.06), (5, 0.03, 0.06), (6, 0.9, 1)])
def test_overlap_is_given_up_only_where_most_of_the_batch_gains_and_for_probes(gaining, least, most):
    host, seats, waits = HostBudget(10), np.arange(10), []
    for _ in range(1000):
        host.stepped(1.0, 0)
        waits.append(host.waits(seats, 10))
        if waits[-1]:
            host.waited(0.1)
            host.gained(seats, 0.5 * (seats < gaining))
    assert least <= np.mean(waits) <= most
    assert not host.waits(seats[:5], 10)


def test_rows_beyond_a_full_decode_step_are_chunks_beside_full_width_requests():
    assert shape_of(16384, Limits(128, 8, 16384, 8192)) == ([8] * 126, [7688, 7688])
    assert max(rows_to_measure(Limits(128, 8, 0, 8192), [1, 8, 64])) == 1024


@given(st.integers(1, 12), st.integers(1, 9), st.integers(0, 300), st.integers(1, 200), st.lists(st.integers(1, 200)))
def test_the_scheduler_can_emit_every_shape_that_is_measured(seats, width, prompt_rows, longest, captured):
    limits = Limits(seats, width, prompt_rows, longest)
    for rows in rows_to_measure(limits, captured):
        decodes, chunks = shape_of(rows, limits)
        assert (
            sum(decodes) + sum(chunks) == rows
            and max(decodes, default=1) <= width
            and max(chunks, default=0) <= longest
        )
        config = SchedulerConfig(16, seats, None, max(prompt_rows, 1), prefix_cache=False)
        scheduler = Scheduler(config, PagePool(1000), Speculation(DraftNeeds(), width - 1))
        table = scheduler.table
        for _ in decodes:
            scheduler.add(sequence := Sequence("", Request((1,), 1, Sampling(99))))
            scheduler.commit(scheduler.schedule(), np.array([[1]]), np.array([1]))
            table.paused[sequence.seat] = True  # so that only the next one steps
        table.paused[:] = False
        table.offer_sizes[: len(decodes)] = [nodes - 1 for nodes in decodes]
        for length in chunks:
            scheduler.add(Sequence("", Request((2,) * length, length, Sampling(1))))
        work = scheduler.schedule().plan.work
        assert (work.known + work.guesses).tolist() == decodes + chunks


def test_a_size_that_was_timed_too_high_is_corrected_without_being_run():
    costs = CostModel(Curve([32, 64, 128], [0.1, 0.15, 0.5]))
    costs.observe(Load(16, 64), 0.15)
    assert costs.seconds(Load(16, 128)) == pytest.approx(0.3)
