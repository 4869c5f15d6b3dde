"""A worker is lost at each stage of a request, and the client gets the undisturbed answer."""

import json
import threading

import pytest
import torch

from tests.api.test_options import OPTIONS, SCORED, essence
from tests.support import checkpoints
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, Cluster, colocated, fixed_tree, make_config, split

BODY = generate_body(random_prompt(70), 60, **OPTIONS["regex"], frequency_penalty=0.7) | SCORED


@pytest.fixture(scope="module")
def expected(tiny):
    with colocated(tiny, PLAIN) as plain:
        return essence(plain.ok("/generate", BODY))


class Trap:
    """Holds up the first worker that reaches it, until the test ends."""

    def __init__(self):
        self.sprung, self.released, self.victim = threading.Event(), threading.Event(), None

    def spring(self, victim):
        if not self.sprung.is_set():
            self.victim = victim
            self.sprung.set()
            self.released.wait(30)


@pytest.mark.parametrize(
    ("stage", "role"),
    [
        ("queued", "decode"),
        ("prefilling", "prefill"),
        ("prefilling", "decode"),
        ("transferring", "prefill"),
        ("transferring", "decode"),
        ("decoding", "decode"),
    ],
)
def test_at_every_stage_with_a_grammar_penalties_logprobs_and_choices(tiny, tiny_draft, expected, stage, role):
    trap, counts = Trap(), (2, 1) if stage == "transferring" and role == "prefill" else (2, 2)
    with split(tiny, f"{fixed_tree(tiny_draft)} --chunked-prefill-size 32", counts=counts) as cluster:
        cluster.frontend.dispatcher._policy = lambda links, keys: max(
            links, key=lambda link: cluster.urls.index(link.url)
        )
        prefill, decode = cluster.engines[1], cluster.engines[-1]
        hold = {
            "queued": (decode, "_take", 0),
            "prefilling": (prefill, "_commit", 1),
            "decoding": (decode, "_commit", 3),
        }
        if stage in hold:
            engine, name, skipped = hold[stage]
            method, calls = getattr(engine, name), iter(range(10**6))
            setattr(engine, name, lambda *args: (next(calls) >= skipped and trap.spring(engine), method(*args))[1])
        else:
            journeys = lambda: [j for reply in list(cluster.frontend.live) for j in reply.journeys]  # noqa: E731
            cluster.intercept_reads(
                lambda read, *_: (wait_until(lambda: journeys()[0].tokens), trap.spring(decode), read())
            )
        connection = cluster.send("/generate", BODY)
        assert trap.sprung.wait(20)
        wait_until(lambda: cluster.ok("/admin/requests")["requests"][0]["stage"] == stage)
        cluster.kill(1 if role == "prefill" else -1)
        trap.released.set()
        assert essence(json.load(connection.getresponse())) == expected
        assert cluster.metric("failovers_total", stage=stage) >= 1


def test_a_request_that_kills_workers_is_given_up_and_leaves_the_rest(tiny):
    with split(tiny, counts=(1, 4), balancer="--max-retries 2") as cluster:
        for index, engine in enumerate(cluster.engines[1:], 1):
            engine._take = lambda s, i=index, take=engine._take: cluster.kill(i) if s.tokens == [66] else take(s)
        status, reply = cluster.call("/generate", generate_body([66]))
        assert (status, "3 have now died" in reply["error"]["message"]) == (503, True)
        assert len(cluster.ids([67])) == 24


def test_with_no_worker_of_its_model_left_a_stream_ends_in_an_error_and_is_not_spliced(tiny, tiny_draft):
    configs = [make_config(model, PLAIN) for model in (tiny, tiny_draft)]
    with Cluster(configs, "--failover-timeout 0.3") as cluster:
        trap = Trap()
        for index, engine in enumerate(cluster.engines):
            engine._commit = lambda landed, i=index, commit=engine._commit: (commit(landed), trap.spring(i))
        events = cluster.stream("/generate", generate_body("a", 400))
        next(events)
        assert trap.sprung.wait(20)
        cluster.kill(trap.victim)
        trap.released.set()
        assert list(events)[-1]["error"]["code"] == 503
        assert len(cluster.ids("a")) == 24


def test_logits_that_are_not_finite_fail_that_request_alone(tmp_path, caplog):
    model = checkpoints.random_model()
    model.model.embed_tokens.weight[200] = torch.nan
    with split(checkpoints.save(tmp_path, model), "--max-total-tokens 128") as cluster:
        clean = generate_body([1, 2, 3], 9, logit_bias={"200": -100})
        expected = cluster.ok("/generate", clean)["output_ids"]
        for poisoned in (generate_body([123] * 40 + [200]), generate_body([123], logit_bias={"200": 100})):
            status, reply = cluster.call("/generate", poisoned | {"rid": "the-id"})
            assert (status, "not finite" in reply["error"]["message"]) == (500, True)
        assert all(reply["output_ids"] == expected for reply in cluster.all_at_once([clean] * 8))
    assert "the-id#" in caplog.text and "rows at" in caplog.text and "123, 123" not in caplog.text
