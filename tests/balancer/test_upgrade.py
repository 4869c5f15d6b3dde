"""During an upgrade a balancer has two models, and the workers of one leave without costing a request."""

import asyncio
import json
import threading

import pytest

from pdspec.api.generation import ServedModel
from tests.support.client import generate_body, wait_until
from tests.support.cluster import PLAIN, Cluster, colocated, make_config

BODY = generate_body("abc", n=3, temperature=1, sampling_seed=1)


def ids_of(response):
    return [choice["output_ids"] for choice in response]


@pytest.fixture(scope="module")
def expected(tiny, tiny_draft):
    """Each model's tokens, in the order of the workers."""
    outputs = []
    for model in (tiny, tiny_draft):
        with colocated(model, PLAIN) as server:
            outputs.append(ids_of(server.ok("/generate", BODY)))
    assert outputs[0] != outputs[1]
    return outputs


@pytest.fixture
def cluster(tiny, tiny_draft):
    configs = [make_config(model, PLAIN) for model in (tiny, tiny_draft)]
    with Cluster(configs, "--failover-timeout 0.3") as cluster:
        yield cluster


def test_a_request_whose_model_leaves_while_it_is_tokenised_goes_to_the_other(cluster, expected, monkeypatch):
    chosen = []
    has_left = threading.Event()
    prepare = ServedModel.prepare

    async def slow_prepare(model, specs):
        chosen.append(model.key)
        await asyncio.to_thread(has_left.wait, 30)
        return await prepare(model, specs)

    monkeypatch.setattr(ServedModel, "prepare", slow_prepare)
    connection = cluster.send("/generate", BODY)
    wait_until(lambda: chosen)
    old = [engine.info.fingerprint.model for engine in cluster.engines].index(chosen[0])
    cluster.kill(old)
    wait_until(lambda: len(cluster.registry.clients) == 1)
    has_left.set()

    response = connection.getresponse()
    assert response.status == 200
    assert ids_of(json.load(response)) == expected[1 - old]


@pytest.mark.parametrize(
    ("path", "change"),
    [("/admin/configure", {"cordon": True}), ("/admin/remove_worker", {})],
    ids=["cordoned", "removed"],
)
def test_a_models_last_worker_finishes_the_choices_of_a_request_that_it_has_begun(cluster, expected, path, change):
    held = []
    for index, engine in enumerate(cluster.engines):

        def hold_first(command, index=index, submit=engine.submit):
            if held:
                submit(command)
            else:
                held.append((index, command))

        engine.submit = hold_first

    connection = cluster.send("/generate", BODY)
    ((old, first_choice),) = wait_until(lambda: held)
    cluster.ok(path, {"url": cluster.urls[old]} | change)
    wait_until(lambda: sum(client.usable for client in cluster.registry.clients) == 1)
    assert ids_of(cluster.ok("/generate", BODY)) == expected[1 - old]
    cluster.engines[old].submit(first_choice)

    response = connection.getresponse()
    assert response.status == 200
    assert ids_of(json.load(response)) == expected[old]
