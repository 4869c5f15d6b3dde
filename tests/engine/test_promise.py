"""Topology never changes the response."""

import pytest

from tests.support.client import generate_body, random_prompt
from tests.support.cluster import PLAIN, colocated, fixed_tree, split
from tests.support.processes import TRANSPORTS

SAMPLING = [
    {},
    {"temperature": 1.0, "sampling_seed": 1},
    {"temperature": 0.3, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "sampling_seed": -(2**63)},
]
SHARED = random_prompt(35)
BODIES = [
    generate_body(SHARED[: 35 * (i % 2)] + random_prompt(length, i), 60, **SAMPLING[i % 3])
    for i, length in enumerate([1, 3, 15, 16, 17, 32, 33, 48, 70, 5, 9, 13])
]
CRAMPED = "--max-total-tokens 272 --chunked-prefill-size 13 --threads 2"


def all_ids(server, bodies):
    return [response["output_ids"] for response in server.all_at_once(bodies)]


@pytest.fixture(scope="module")
def plain(tiny):
    with colocated(tiny, f"{PLAIN} --disable-radix-cache") as server:
        yield server


@pytest.fixture(scope="module")
def expected(plain):
    return [plain.ok("/generate", body)["output_ids"] for body in BODIES]


@pytest.fixture(params=["none", "ngram", "ngram-fixed", "standalone", "standalone-fixed"])
def drafter(request, tiny_draft):
    return {
        "none": PLAIN,
        "ngram": "",
        "ngram-fixed": "--speculative-ngram-match-type PROB --no-speculative-adaptive",
        "standalone": f"--speculative-draft-model-path {tiny_draft}",
        "standalone-fixed": fixed_tree(tiny_draft, 3, 4, 16),
    }[request.param]


@pytest.mark.parametrize("topology", ["colocated", *TRANSPORTS])
def test_alone_in_a_batch_and_preempted(tiny, drafter, topology, expected):
    def start(flags):
        return colocated(tiny, flags) if topology == "colocated" else split(tiny, flags, transport=topology)

    with start(drafter) as cluster:
        assert [cluster.ok("/generate", body)["output_ids"] for body in BODIES[:6]] == expected[:6]
        responses = cluster.all_at_once(BODIES)
        assert [response["output_ids"] for response in responses] == expected
        assert responses[5]["meta_info"]["cached_tokens"] == 64
        if drafter == PLAIN or "--no-speculative-adaptive" in drafter:  # a budget's choices depend on timing
            assert any(response["meta_info"]["spec_verify_ct"] < 59 for response in responses) == (drafter != PLAIN)
        assert (cluster.total("handoff_bytes") > 0) == (topology != "colocated")
        assert cluster.total("preemptions") == cluster.total("handoff_failures") == 0
    with start(f"{drafter} {CRAMPED}") as cluster:
        assert all_ids(cluster, BODIES) == expected
        assert cluster.total("preemptions") > 0
        assert cluster.total("handoff_failures") == 0


@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_every_prompt_length_up_to_two_pages_and_a_tree(tiny, tiny_draft, plain, page_size):
    bodies = [generate_body(SHARED[:3][:n] + random_prompt(n)[3:], 12) for n in range(1, 2 * page_size + 10)]
    with split(tiny, f"{fixed_tree(tiny_draft)} --page-size {page_size}") as cluster:
        for _ in ("cold", "warm"):
            assert all_ids(cluster, bodies) == all_ids(plain, bodies)


def test_a_request_as_large_as_the_pool_is_served_and_a_larger_one_ends_there(tiny, drafter, plain):
    prompt = random_prompt(20)
    with split(tiny, f"{drafter} --max-total-tokens 64") as cluster:
        for tokens in (43, 44):
            assert cluster.ids(prompt, tokens) == plain.ids(prompt, tokens)
        response = cluster.ok("/generate", generate_body(prompt, 45))
        assert response["output_ids"] == plain.ids(prompt, 44)
        assert response["meta_info"]["finish_reason"]["type"] == "length"
        status, response = cluster.call("/generate", generate_body(random_prompt(64), 1))
        assert (status, response["error"]["code"]) == (400, "context_length_exceeded")


def test_generation_up_to_the_last_position(tiny, drafter, plain):
    prompt = random_prompt(480)
    with split(tiny, drafter) as cluster:
        assert cluster.ids(prompt, 32) == plain.ids(prompt, 32)


def test_the_widest_tree(tiny, tiny_draft, plain):
    with colocated(tiny, fixed_tree(tiny_draft, 5, 16, 64)) as cluster:
        assert cluster.ids(SHARED, 60) == plain.ids(SHARED, 60)
        assert cluster.steps(SHARED, 60) <= 30


def test_unseeded_requests_differ(plain):
    assert len({tuple(plain.ids(SHARED, temperature=1)) for _ in range(20)}) == 20
