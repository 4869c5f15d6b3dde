"""Under load, a real engine: what one request needs costs the others neither their steps nor their overlap."""

import contextlib
import json
import threading
import time

import pytest
from llguidance import LLMatcher

from pdspec.core import messages as m
from pdspec.core.request import Request, Sampling
from pdspec.engine.build import build_engine
from pdspec.engine.costs import rough_costs
from pdspec.launch.serve import preflight
from pdspec.runner.runner import Runner
from pdspec.sampling.constraint import Constraint
from pdspec.spec.host_budget import HostBudget
from pdspec.spec.ngram import NgramDrafter
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated, fixed_tree, make_config, split
from tests.support.costs import fix_costs
from tests.support.offline import joined, steps_of, with_device

LETTERS = LLMatcher.grammar_from_regex("[a-f]{12} and then [a-f]{12}")


def request(length=9, tokens=30, seed=0, client="", **sampling):
    return Request(tuple(random_prompt(length, seed)), length, Sampling(tokens, seed=seed, **sampling), client=client)


def start(model, flags, overlap=False):
    config = with_device(make_config(model, flags), overlap=overlap)
    return contextlib.closing(build_engine(config, preflight(config)))


def watch_overlap(engine, monkeypatch):
    """For each step, whether the one before it was still unread when it was launched."""
    overlapped = []
    begin = Runner.begin

    def watched(self, scheduler_output):
        overlapped.append(bool(engine._pipeline._pending_steps))
        return begin(self, scheduler_output)

    monkeypatch.setattr(Runner, "begin", watched)
    return overlapped


@pytest.mark.parametrize("drafter", ["none", "standalone"])
def test_a_grammar_and_min_tokens_take_no_overlap_from_the_batch(tiny, tiny_draft, monkeypatch, drafter):
    flags = PLAIN if drafter == "none" else fixed_tree(tiny_draft)
    stops = tuple(range(200))
    requests = [request(tokens=90), request(grammar=LETTERS), request(stop_token_ids=stops, min_new_tokens=20)]
    with start(tiny, PLAIN) as engine:
        expected = joined(steps_of(engine, requests))
    assert 20 < len(expected[2]) < 30 and not set(expected[2][:-1]) & set(stops)
    with start(tiny, flags, overlap=True) as engine:
        overlapped = watch_overlap(engine, monkeypatch)
        for id, each in enumerate(requests):
            engine.submit(m.Generate(str(id), each))
        engine.on_events = (events := []).extend
        while not any(event.finished for event in events if event.id == "0"):
            engine.turn()
        assert all(overlapped[1:])
        assert sum((event.tokens for event in events if event.id == "0"), ()) == expected[0]
        while engine.stats.request_ids or engine.stats.queued_requests:
            engine.turn()
        assert [sum((event.tokens for event in events if event.id == id), ()) for id in "012"] == expected


@pytest.mark.parametrize("drafter", ["ngram", "fused"])
def test_ngrams_drafted_a_step_early_keep_the_overlap_and_are_accepted(tiny, tiny_draft, monkeypatch, drafter):
    fix_costs(monkeypatch, rough_costs("cuda"))
    monkeypatch.setattr(HostBudget, "waits", lambda *_: False)
    flags = ""
    if drafter == "fused":
        flags = f"--speculative-draft-model {tiny_draft} --speculative-algorithm STANDALONE,NGRAM"
    requests = [request(tokens=200, seed=seed, temperature=20.0) for seed in range(3)]
    with start(tiny, PLAIN) as engine:
        expected = joined(steps_of(engine, requests))
    with start(tiny, flags, overlap=True) as engine:
        assert joined(steps_of(engine, requests)) == expected
        wait_until(engine._proposer._ngram.catch_up)
        overlapped = watch_overlap(engine, monkeypatch)
        again = steps_of(engine, requests)
    assert joined(again) == expected
    assert all(overlapped[1:])
    assert max(map(len, again)) < 200 / 5


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_whose_grammar_is_always_late_sits_out_and_loses_nothing(tiny, tiny_draft, monkeypatch, overlap):
    grammar = LLMatcher.grammar_from_regex("[^z]{12} and then [^z]{30}")
    slow = request(tokens=40, grammar=grammar, temperature=2.0, frequency_penalty=0.5, logprobs=1)
    allowed = threading.Semaphore(0)
    masks = Constraint.masks

    def run():
        with start(tiny, fixed_tree(tiny_draft), overlap) as engine:
            engine.on_events = (events := []).extend
            engine.submit(m.Generate("slow", slow))
            engine.submit(m.Generate("neighbour", request(tokens=500, max_draft_tokens=0)))
            paused = engine._scheduler.table.paused
            sat_out = 0
            while not any(event.finished for event in events if event.id == "slow"):
                engine.turn()
                if paused.any():
                    sat_out += 1
                    engine.turn()
                    allowed.release()
                    wait_until(lambda: not engine._inbox.empty() or not paused.any())
        return [(event.tokens, event.token_logprobs) for event in events if event.id == "slow"], sat_out

    on_time, _ = run()
    allowed = threading.Semaphore(0)
    monkeypatch.setattr(Constraint, "masks", lambda *args: allowed.acquire(timeout=20) and masks(*args))
    late, sat_out = run()
    assert late == on_time
    assert sat_out >= len(late), "each of its steps was late"
    assert len(late) < 36, "some draft tokens must be accepted"


def test_no_stream_waits_for_the_trie_but_a_lone_request_with_fixed_trees_does(tiny, monkeypatch):
    learning = [True]
    catch_up = NgramDrafter.catch_up
    monkeypatch.setattr(NgramDrafter, "catch_up", lambda self: catch_up(self) and not learning)
    with start(tiny, "--no-speculative-adaptive") as engine:
        assert [len(each) for each in joined(steps_of(engine, [request(seed=1), request(400, 5)]))] == [30, 5]
        engine.on_events = (events := []).extend
        engine.submit(m.Generate("lone", request()))
        assert all(engine.turn() for _ in range(20))
        assert len(events) == 1, "only its first token needs no draft tokens"
        learning.clear()
        while engine.turn():
            pass
        assert events[-1].finished
    monkeypatch.setattr(NgramDrafter, "catch_up", lambda self: pytest.fail("a step under the budget did the learning"))
    with start(tiny, "") as engine:
        assert len(joined(steps_of(engine, [request(400)]))[0]) == 30


def test_a_stream_takes_steps_while_a_burst_of_requests_is_taken_in(tiny):
    with start(tiny, PLAIN) as engine:
        engine.submit(m.Generate("stream", request()))
        engine.turn()
        for id in range(2000):
            engine.submit(m.Generate(str(id), request(seed=1)))
        engine.on_events = (events := []).extend
        engine.turn()
        assert "stream" in [event.id for event in events]
        assert len(engine.stats.request_ids) < 1000


def test_a_full_queue_refuses_the_floods_newest_request_for_another_clients(tiny):
    with start(tiny, f"{PLAIN} --max-queued-requests 3") as engine:
        engine.on_events = (events := []).extend
        for id, client in enumerate(["flood"] * 4 + ["other"]):
            engine.submit(m.Generate(str(id), request(tokens=1, client=client)))
        while engine.turn():
            pass
    assert [(event.id, event.field) for event in events if isinstance(event, m.Refused)] == [("3", ""), ("2", "")]
    assert sorted(event.id for event in events if isinstance(event, m.Tokens)) == ["0", "1", "4"]


def test_a_part_filled_reservation_gives_its_pages_to_a_stream_and_is_computed_later(tiny):
    bodies = [generate_body(random_prompt(10), 200), generate_body(random_prompt(400, 1), 5)]
    with colocated(tiny, PLAIN) as plain:
        expected = [response["output_ids"] for response in plain.all_at_once(bodies)]
    with split(tiny, f"{PLAIN} --chunked-prefill-size 64", decode="--max-total-tokens 512") as cluster:
        prefill, decode = cluster.engines
        pulled = threading.Event()
        streamed = threading.Event()
        reads = []
        commit = decode._commit
        decode._commit = lambda finished_step: (commit(finished_step), pulled.is_set() or time.sleep(0.05))
        events = cluster.stream("/generate", bodies[0])
        next(events)
        wait_until(lambda: decode.stats.decode_steps)

        def hold_the_last_chunk(finished_step, commit=prefill._commit):
            if finished_step.schedule.scheduler_output.entries.samples[0]:
                wait_until(lambda: reads)
                pulled.set()
                streamed.wait(20)
            commit(finished_step)

        prefill._commit = hold_the_last_chunk
        cluster.intercept_reads(lambda read, *_: (read(), reads.append(1)))
        long = cluster.send("/generate", bodies[1])
        assert list(events)[-1]["output_ids"] == expected[0]
        assert (decode.stats.preemptions, decode.stats.recomputed_tokens) == (1, 0)
        streamed.set()
        assert json.load(long.getresponse())["output_ids"] == expected[1]
        assert (decode.stats.recomputed_tokens, decode.stats.handoff_failures) == (400, 0)
