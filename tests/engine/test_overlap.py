"""Launching a step before the last one is read changes neither tokens nor acceptance."""

import contextlib

import pytest

from pdspec.core import messages as m
from pdspec.core.request import Request, Sampling
from pdspec.engine.build import build_engine
from pdspec.runner.runner import PendingStep
from tests.support.client import generate_body, random_prompt
from tests.support.cluster import PLAIN, Cluster, fixed_tree, make_config
from tests.support.offline import NO_TEXT, await_event, joined, steps_of, with_device

BODIES = [
    generate_body(
        random_prompt(n), 1 + 7 * n % 50, temperature=n % 2, sampling_seed=n, stop_token_ids=list(range(n % 9))
    )
    for n in range(1, 70, 4)
]


def cluster(model, flags, roles, overlap):
    flags += " --disaggregation-transfer-backend zmq"
    return Cluster([with_device(make_config(model, flags, role), overlap=overlap) for role in roles])


def tokens_and_steps(responses):
    return [(response["output_ids"], response["meta_info"]["spec_verify_ct"]) for response in responses]


@pytest.mark.parametrize("roles", [["null"], ["prefill", "decode"]], ids=["colocated", "split"])
@pytest.mark.parametrize("drafter", ["none", "standalone"])
def test_tokens_and_steps_are_equal_and_survive_preemption(tiny, tiny_draft, roles, drafter):
    flags = f"{PLAIN if drafter == 'none' else fixed_tree(tiny_draft)} --chunked-prefill-size 24"
    with cluster(tiny, flags, roles, overlap=False) as server:
        expected = tokens_and_steps(server.all_at_once(BODIES))
    with cluster(tiny, flags, roles, overlap=True) as server:
        assert tokens_and_steps(server.all_at_once(BODIES)) == expected
    with cluster(tiny, f"{flags} --max-total-tokens 160 --page-size 4", roles, overlap=True) as server:
        assert [response["output_ids"] for response in server.all_at_once(BODIES)] == [ids for ids, _ in expected]
        assert server.total("preemptions") > 0


def test_requests_that_arrive_together_in_a_full_pool_do_not_put_the_engine_to_sleep(tiny, tiny_draft):
    flags = f"{fixed_tree(tiny_draft)} --page-size 4 --disaggregation-transfer-backend zmq"
    config = make_config(tiny, flags, "prefill")
    lookahead = 1 + config.speculation.draft.tree.scratch_slots
    length = 32 - 1 - lookahead  # so that two prompts fill decode's pool, and neither can grow
    requests = {str(seed): Request(tuple(random_prompt(length, seed)), length, Sampling(8)) for seed in range(2)}
    small = with_device(make_config(tiny, f"{flags} --max-total-tokens 64", "decode"), overlap=True)
    with (
        contextlib.closing(build_engine(config, NO_TEXT)) as prefill,
        contextlib.closing(build_engine(small, NO_TEXT)) as decode,
    ):
        expected = dict(zip(requests, joined(steps_of(prefill, requests.values())), strict=True))
        for id, request in requests.items():
            decode.submit(m.Reserve(id, request))
            await_event(decode, m.Reserved)
            prefill.submit(m.Prefill(id, request))
            pages = await_event(prefill, m.Leased).pages
            decode.submit(m.Pull(id, m.KvTransfer(prefill.info.endpoint, 0, pages, expected[id][0])))
            assert not await_event(decode, m.Pulled).error
        assert decode.stats.held_pages == 16
        events = []
        decode.on_events = events.extend
        for id in requests:
            decode.submit(m.Confirm(id, intact=True))
        while decode.turn():  # after a turn without work, `run` waits for a command
            pass
        for id, tokens in expected.items():
            assert sum((event.tokens for event in events if event.id == id), ()) == tokens[1:]


@pytest.mark.parametrize(("algorithm", "most"), [("EAGLE3", 2), ("EAGLE3,NGRAM", 1)])
def test_fixed_trees_overlap_unless_the_host_makes_them_all(learned, learned_head, monkeypatch, algorithm, most):
    flags = f"{fixed_tree(learned_head)} --speculative-algorithm {algorithm}"
    results = []
    num_pending = []
    wait = PendingStep.wait
    for overlap in (False, True):
        with cluster(learned, flags, ["null"], overlap) as server, monkeypatch.context() as patch:
            pending_steps = server.engines[0]._pipeline._pending_steps

            def counting_wait(self, later=pending_steps):
                num_pending.append(1 + len(later))
                return wait(self)

            patch.setattr(PendingStep, "wait", counting_wait)
            results.append(tokens_and_steps([server.generate(random_prompt(9), 40)]))
    assert results[0] == results[1]
    assert max(num_pending) == most
