"""Where a prompt is computed, what moves, and what is turned away."""

import itertools
import threading

import pytest

from pdspec.core.errors import TransferError
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated, fixed_tree, split


@pytest.fixture(scope="module")
def plain(tiny):
    with colocated(tiny, PLAIN) as server:
        yield server


def routes(cluster):
    names = ("split", "cached", "no_prefill")
    counts = {name: cluster.metric("placements_total", route=name) for name in names}
    return {name: count for name, count in counts.items() if count}


def test_the_next_turn_goes_where_the_last_was_and_is_computed_there(tiny, plain):
    with split(tiny, counts=(2, 3), balancer="--local-prefill-tokens 64") as cluster:
        chats = [random_prompt(100, seed) for seed in range(5)]
        for turn in range(3):
            for chat in chats:
                response = cluster.generate(chat)
                assert response["output_ids"] == plain.ids(chat)
                if turn > 0:
                    assert response["meta_info"]["cached_tokens"] >= len(chat) - 22
                chat += [*response["output_ids"], 1, 2, 3]
        cluster.ids(chats[0] + random_prompt(80))  # too much is new
        assert routes(cluster) == {"split": 6, "cached": 10}


@pytest.mark.parametrize("policy", ["random", "power_of_two"])
def test_the_other_policies_use_every_worker(tiny, policy):
    with split(tiny, counts=(2, 2), balancer=f"--policy {policy}") as cluster:
        cluster.generate([random_prompt(20, seed) for seed in range(60)], 3)
        assert all(worker["prompt_tokens"] or worker["decode_tokens"] for worker in cluster.workers())


def test_pages_move_while_later_chunks_are_computed_and_cached_ones_do_not_move(tiny, tiny_draft, plain):
    prompt = random_prompt(200)
    first_read = threading.Event()
    sizes = []
    with split(tiny, f"{fixed_tree(tiny_draft)} --chunked-prefill-size 40") as cluster:
        pipeline = cluster.engines[0]._pipeline
        launch = pipeline._launch
        chunks = itertools.count(1)

        def hold_third_chunk(schedule, *args, **options):
            if schedule.scheduler_output.entries.num_scheduled_tokens.any() and next(chunks) == 3:
                wait_until(first_read.is_set)
            launch(schedule, *args, **options)

        def counted_read(read, pool, local):
            read()
            sizes.append(len(local))
            first_read.set()

        pipeline._launch = hold_third_chunk
        cluster.intercept_reads(counted_read)
        cluster.engines[1]._receiver._reader._batch_pages = 0  # or reads that happen to queue would go as one
        assert cluster.ids(prompt) == plain.ids(prompt)
        assert sizes == [2, 3, 2, 3, 3]
        assert cluster.ids(prompt[:170] + prompt[:30]) == plain.ids(prompt[:170] + prompt[:30])
        assert sum(sizes[5:]) == 3


def test_a_pair_that_cannot_move_pages_is_set_aside_until_it_can(tiny, plain):
    def fail(read, pool, local):
        raise TransferError("the network is down")

    with split(tiny) as cluster:
        cluster.intercept_reads(fail)
        assert [cluster.ids([n] * 9) for n in range(3)] == [plain.ids([n] * 9) for n in range(3)]
        assert "the network is down" in cluster.ok("/server_info")["problems"][0]
        cluster.intercept_reads(lambda read, pool, local: read())
        wait_until(lambda: not cluster.ok("/server_info")["problems"])
        cluster.ids([9])
        assert routes(cluster) == {"split": 2, "no_prefill": 2}


def test_a_stuck_peer_holds_one_reads_pages_however_many_requests_come(tiny, plain):
    unstuck = threading.Event()
    bodies = [generate_body(random_prompt(100, seed), 4) for seed in range(6)]
    with split(tiny, "--max-total-tokens 512", timeout=0.3) as cluster:
        cluster.intercept_reads(lambda read, pool, local: unstuck.wait(20) and read())
        expected = [response["output_ids"] for response in plain.all_at_once(bodies)]
        assert [response["output_ids"] for response in cluster.all_at_once(bodies)] == expected
        wait_until(lambda: cluster.metric("stalled_pages") == cluster.metric("held_pages") == 32 / 8)
        unstuck.set()


def test_a_burst_is_queued_by_default_and_beyond_a_limit_gets_429(tiny):
    small = "--max-total-tokens 128 --max-running-requests 4"
    body = generate_body(random_prompt(20), 6)
    with split(tiny, small) as cluster:
        assert len(cluster.all_at_once([body] * 128)) == 128
    with split(tiny, small, balancer="--max-queued-requests 16") as cluster:
        connections = [cluster.send("/generate", body) for _ in range(256)]
        responses = [connection.getresponse() for connection in connections]
        assert {(response.status, response.getheader("Retry-After")) for response in responses} == {
            (200, None),
            (429, "1"),
        }
        assert len(cluster.registry.clients) == 2
        wait_until(lambda: not cluster.frontend.waiting and not any(client.load for client in cluster.registry.clients))


def test_a_deadline_ends_a_request_at_any_stage(tiny):
    allowed = threading.Event()
    with split(tiny, balancer="--request-timeout 1.5") as cluster:
        cluster.intercept_reads(lambda read, pool, local: allowed.wait(20) and read())
        assert cluster.call("/generate", generate_body("a") | {"timeout": 0.3})[0] == 408
        assert list(cluster.stream("/generate", generate_body("a")))[-1]["error"]["code"] == 504
        allowed.set()


def test_a_client_that_reads_nothing_holds_no_pages_and_gets_no_backlog(tiny):
    with split(tiny, PLAIN) as cluster:
        body = generate_body(["a"] * 32, 500) | {"stream": True, "return_logprob": True}
        connection = cluster.send("/generate", body)
        wait_until(lambda: cluster.total("decode_tokens") == 32 * 499)
        cluster.wait_idle()
        assert sum(line.startswith(b"data") for line in connection.getresponse()) < 32 * 500 / 2


def test_an_operator_can_cordon_a_worker_change_its_role_and_stop_speculation(tiny, plain):
    with split(tiny, "--no-speculative-adaptive", counts=(2, 1)) as cluster:
        spare, decode = cluster.urls[1:]
        status, response = cluster.call("/admin/configure", {"url": spare, "role": "decode"})
        assert (status, "cordon it" in response["error"]["message"]) == (400, True)
        for change in (
            {"url": spare, "cordon": True},
            {"url": spare, "role": "decode"},
            {"url": decode, "cordon": True},
        ):
            cluster.ok("/admin/configure", change)
        wait_until(lambda: cluster.ok("/server_info")["problems"] == [f"{decode}: it is cordoned"])
        assert cluster.ids("abc" * 9) == plain.ids("abc" * 9)
        assert cluster.steps("abc" * 9) < 12
        assert [w["url"] for w in cluster.workers() if w["handoff_bytes"]] == [spare]
        cluster.ok("/admin/configure", {"speculation": False})
        assert cluster.steps("abc" * 9) == 23
        cluster.headers = {}
        assert cluster.call("/admin/requests")[0] == 401
        assert cluster.call("/admin/configure", {})[0] == 401
