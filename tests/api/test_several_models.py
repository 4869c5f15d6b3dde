"""Workers named small and big, behind one balancer."""

import pytest

from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, Cluster, colocated, make_config

BIG = "org/big"
PROMPT = random_prompt(30)


@pytest.fixture(scope="module")
def models(tiny, tiny_draft):
    return {"small": tiny, BIG: tiny_draft}


def two_models(models):
    """In order: prefill for small and for big, then decode for each."""
    configs = [
        make_config(path, f"{PLAIN} --served-model-name {name}", role, backend="zmq")
        for role in ("prefill", "decode")
        for name, path in models.items()
    ]
    return Cluster(configs)


@pytest.fixture(scope="module")
def cluster(models):
    with two_models(models) as cluster:
        yield cluster


def complete(server, name):
    body = {"model": name, "prompt": PROMPT, "temperature": 0, "max_tokens": 1, "logprobs": 0}
    response = server.ok("/v1/completions", body)
    return response["model"], response["choices"][0]["logprobs"]["token_logprobs"]


def test_a_name_is_served_by_its_model(cluster, models):
    expected = {}
    for name, path in models.items():
        with colocated(path, PLAIN) as alone:
            expected[name] = complete(alone, None)[1]
    assert expected["small"] != expected[BIG]
    for name in models:
        assert complete(cluster, name) == (name, expected[name])
        assert cluster.ok("/generate", generate_body(PROMPT, 4) | {"model": name})
    assert cluster.metric("placements_total", route="split") == 2
    for name in (None, "unlisted"):
        served, logprobs = complete(cluster, name)
        assert logprobs == expected[served]


def test_each_model_is_listed_and_described(cluster, models):
    listing = cluster.ok("/v1/models")
    assert {card["id"] for card in listing["data"]} == set(models)
    assert listing["has_more"] is False
    for card in listing["data"]:
        assert (card["object"], card["type"], card["display_name"]) == ("model", "model", card["id"])
        assert cluster.ok(f"/v1/models/{card['id']}") == card
        assert cluster.ok(f"/model_info?model={card['id']}")["model_path"] == models[card["id"]]
    assert cluster.ok("/v1/models/org%2Fbig")["id"] == BIG
    for path in ("/v1/models/unlisted", "/model_info?model=unlisted"):
        status, response = cluster.call(path)
        assert (status, response["error"]["code"]) == (404, "model_not_found")


def test_the_health_check_generates_with_each_model(cluster):
    def prompt_tokens():
        return [worker["prompt_tokens"] for worker in cluster.ok("/server_info")["prefill"]]

    before = prompt_tokens()
    cluster.ok("/health_generate")
    wait_until(lambda: prompt_tokens() == [count + 1 for count in before], 5)


def test_a_model_whose_workers_are_dead_is_not_answered_by_the_other(models, caplog):
    with two_models(models) as cluster:
        assert cluster.ok("/server_info")["problems"] == []
        assert "not paired" not in caplog.text

        cluster.kill(3)
        wait_until(lambda: len(cluster.registry.clients) == 3)
        status, response = cluster.call("/generate", generate_body("a") | {"model": BIG})
        assert status == 503
        assert f"no workers can serve {BIG}" in response["error"]["message"]
        assert cluster.ok(f"/v1/models/{BIG}")
        assert cluster.call("/health_generate")[0] == 503
        assert complete(cluster, None)[0] == "small"
        # Its prefill worker now has no partner, and the reason is worth knowing.
        assert any("are not paired: weights" in problem for problem in cluster.ok("/server_info")["problems"])
