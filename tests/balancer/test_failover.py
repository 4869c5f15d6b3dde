"""A worker is lost at each stage of a request, and the client gets the undisturbed response."""

import itertools
import json
import threading

import pytest
import torch

from tests.api.test_options import OPTIONS, WITH_LOGPROBS, essence
from tests.support import checkpoints
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, Cluster, colocated, fixed_tree, make_config, split

BODY = generate_body(random_prompt(70), 60, **OPTIONS["regex"], frequency_penalty=0.7) | WITH_LOGPROBS


@pytest.fixture(scope="module")
def expected(tiny):
    with colocated(tiny, PLAIN) as plain:
        return essence(plain.ok("/generate", BODY))


class Trap:
    """Holds up the first worker that reaches it, until the test ends."""

    def __init__(self):
        self.sprung = threading.Event()
        self.released = threading.Event()
        self.victim = None

    def spring(self, victim):
        if not self.sprung.is_set():
            self.victim = victim
            self.sprung.set()
            self.released.wait(30)

    def set_before(self, engine, method_name, calls_to_skip):
        method = getattr(engine, method_name)
        calls = itertools.count()

        def trapped(*args):
            if next(calls) >= calls_to_skip:
                self.spring(engine)
            return method(*args)

        setattr(engine, method_name, trapped)

    def set_before_read(self, cluster):
        """It springs only once the balancer has the first token."""

        def has_first_token():
            return next(iter(cluster.frontend.live)).request_states[0].tokens

        def trapped(read, pool, local):
            wait_until(has_first_token)
            self.spring(cluster.engines[-1])
            read()

        cluster.intercept_reads(trapped)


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
    trap = Trap()
    counts = (2, 1) if (stage, role) == ("transferring", "prefill") else (2, 2)
    with split(tiny, f"{fixed_tree(tiny_draft)} --chunked-prefill-size 32", counts=counts) as cluster:

        def last_worker(clients, keys, images):
            return max(clients, key=lambda client: cluster.urls.index(client.url))

        dispatcher = cluster.frontend.dispatcher
        dispatcher._prefill_policy = dispatcher._decode_policy = last_worker
        prefill = cluster.engines[1]
        decode = cluster.engines[-1]
        if stage == "queued":
            trap.set_before(decode, "_take", 0)
        elif stage == "prefilling":
            trap.set_before(prefill, "_commit", 1)
        elif stage == "transferring":
            trap.set_before_read(cluster)
        else:
            trap.set_before(decode, "_commit", 3)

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

            def die_on_poison(sequence, index=index, take=engine._take):
                if sequence.tokens == [66]:
                    cluster.kill(index)
                else:
                    take(sequence)

            engine._take = die_on_poison
        status, response = cluster.call("/generate", generate_body([66]))
        assert (status, "3 have now died" in response["error"]["message"]) == (503, True)
        assert len(cluster.ids([67])) == 24


def test_with_no_worker_of_its_model_left_a_stream_ends_in_an_error_and_is_not_spliced(tiny, tiny_draft):
    configs = [make_config(model, PLAIN) for model in (tiny, tiny_draft)]
    with Cluster(configs, "--failover-timeout 0.3") as cluster:
        trap = Trap()
        for index, engine in enumerate(cluster.engines):

            def commit_and_spring(step, index=index, commit=engine._commit):
                commit(step)
                trap.spring(index)

            engine._commit = commit_and_spring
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
            status, response = cluster.call("/generate", poisoned | {"rid": "the-id"})
            assert (status, "not finite" in response["error"]["message"]) == (500, True)
        assert all(response["output_ids"] == expected for response in cluster.all_at_once([clean] * 8))
    assert "the-id#" in caplog.text and "step of" in caplog.text and "123, 123" not in caplog.text
