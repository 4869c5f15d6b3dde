"""Which workers serve together, and which of them gets a request."""

import threading

import pytest

from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, Cluster, colocated, make_config, split


@pytest.mark.parametrize(
    ("decode", "named"),
    [
        ("--dtype float16", "dtype is 'bfloat16' against 'float16'"),
        ("--quantization int4", "dtype is 'bfloat16' against 'bfloat16, weights int4 v1'"),
        ("--kv-cache-dtype fp8_e4m3", "dtype is 'bfloat16' against 'bfloat16, KV float8_e4m3fn'"),
        ("--page-size 8", "page_size is 16 against 8"),
        (PLAIN, "drafter is 'NGRAM' against 'NONE'"),
        ("--model {other}", "weights is '"),
    ],
)
def test_workers_that_differ_are_never_paired(tiny, tiny_draft, decode, named):
    with split(tiny, decode=decode.format(other=tiny_draft), balancer="--no-prefill-fallback") as cluster:
        for path, body in (("/ready", None), ("/generate", generate_body("a") | {"stream": True})):
            status, response = cluster.call(path, body)
            assert status == 503
            assert named in response["error"]["message"]
        assert cluster.call("/health")[0] == 200


def test_workers_whose_drafts_differ_in_format_are_never_paired(tiny):
    flag = "--speculative-draft-model-quantization"
    with split(tiny, prefill=f"{flag} int4", decode=f"{flag} int8", balancer="--no-prefill-fallback") as cluster:
        assert "draft_weights is '" in cluster.call("/ready")[1]["error"]["message"]


def test_two_models_behind_one_balancer_are_never_spliced(tiny, tiny_draft):
    body = generate_body(random_prompt(30), 200)
    expected = set()
    for model in (tiny, tiny_draft):
        with colocated(model) as server:
            expected.add(tuple(server.ok("/generate", body)["output_ids"]))
    configs = [
        make_config(model, role=role, backend="zmq") for role in ("prefill", "decode") for model in (tiny, tiny_draft)
    ]
    with Cluster(configs) as cluster:
        assert {tuple(response["output_ids"]) for response in cluster.all_at_once([body] * 24)} == expected


@pytest.mark.parametrize("policy", ["cache_aware", "round_robin"])
def test_load_is_shared_among_all_workers(tiny, policy):
    with split(tiny, counts=(2, 3), balancer=f"--policy {policy}") as cluster:
        body = generate_body([random_prompt(32, seed) for seed in range(12)], 8)
        assert len(cluster.ok("/generate", body)) == 12
        cluster.wait_idle()
        cached = [worker["kv_pages"]["cached"] for worker in cluster.workers()]
        assert min(cached[:2]) > 0 and cached[2:] == [8, 8, 8]


@pytest.mark.parametrize("small", ["prefill", "decode"])
def test_a_prompt_that_fits_only_one_side_is_refused_at_once(tiny, small):
    with split(tiny, **{small: "--max-total-tokens 32"}) as cluster:
        status, response = cluster.call("/generate", generate_body(random_prompt(33), 4) | {"stream": True})
        assert status == 400
        assert "33" in response["error"]["message"]
        assert "32" in response["error"]["message"]


def test_a_full_queue_gives_429(tiny):
    allowed = threading.Event()
    with split(tiny, "--max-running-requests 1 --max-queued-requests 1") as cluster:
        cluster.intercept_reads(lambda read, pool, local: allowed.wait(20) and read())
        admitted = []
        for counter in ("running_requests", "queued_requests"):
            admitted.append(cluster.send("/generate", generate_body("a")))
            wait_until(lambda counter=counter: cluster.workers()[1][counter] == 1)
        refused = cluster.send("/generate", generate_body("a")).getresponse()
        allowed.set()
        assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
        assert [connection.getresponse().status for connection in admitted] == [200, 200]
