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
    return {
        name: n for name in ("split", "cached", "no_prefill") if (n := cluster.metric("placements_total", route=name))
    }


def test_the_next_turn_goes_where_the_last_was_and_is_computed_there(tiny, plain):
    with split(tiny, counts=(2, 3), balancer="--local-prefill-tokens 64") as cluster:
        chats = [random_prompt(100, seed) for seed in range(5)]
        for turn in range(3):
            for chat in chats:
                reply = cluster.generate(chat)
                assert reply["output_ids"] == plain.ids(chat)
                assert reply["meta_info"]["cached_tokens"] >= (len(chat) - 22) * (turn > 0)
                chat += [*reply["output_ids"], 1, 2, 3]
        cluster.ids(chats[0] + random_prompt(80))  # too much is new
        assert routes(cluster) == {"split": 6, "cached": 10}


@pytest.mark.parametrize("policy", ["random", "power_of_two"])
def test_the_other_policies_use_every_worker(tiny, policy):
    with split(tiny, counts=(2, 2), balancer=f"--policy {policy}") as cluster:
        cluster.generate([random_prompt(20, seed) for seed in range(60)], 3)
        assert all(worker["prompt_tokens"] or worker["decode_tokens"] for worker in cluster.workers())


def test_pages_move_while_later_chunks_are_computed_and_cached_ones_do_not_move(tiny, tiny_draft, plain):
    prompt, first_read, sizes = random_prompt(200), threading.Event(), []
    with split(tiny, f"{fixed_tree(tiny_draft)} --chunked-prefill-size 40") as cluster:
        pipeline = cluster.engines[0]._pipeline
        launch = pipeline._launch
        chunks = itertools.count(1)

        def hold_third_chunk(schedule, *args, **options):
            if schedule.plan.work.known.any() and next(chunks) == 3:
                wait_until(first_read.is_set)
            launch(schedule, *args, **options)

        pipeline._launch = hold_third_chunk
        cluster.intercept_reads(lambda read, pool, local: (read(), sizes.append(len(local)), first_read.set()))
        cluster.engines[1]._arrivals._puller._batch_pages = 0  # or reads that happen to queue would go as one
        assert cluster.ids(prompt) == plain.ids(prompt)
        assert sizes == [2, 3, 2, 3, 3]
        assert cluster.ids(prompt[:170] + prompt[:30]) == plain.ids(prompt[:170] + prompt[:30])
        assert sum(sizes[5:]) == 3


def test_a_pair_that_cannot_move_pages_is_set_aside_until_it_can(tiny, plain):
    def fail(read, pool, local):
        raise TransferError("the link is down")

    with split(tiny) as cluster:
        cluster.intercept_reads(fail)
        assert [cluster.ids([n] * 9) for n in range(3)] == [plain.ids([n] * 9) for n in range(3)]
        assert "the link is down" in cluster.ok("/server_info")["problems"][0]
        cluster.intercept_reads(lambda read, pool, local: read())
        wait_until(lambda: not cluster.ok("/server_info")["problems"])
        cluster.ids([9])
        assert routes(cluster) == {"split": 2, "no_prefill": 2}


def test_a_stuck_peer_holds_one_reads_pages_however_many_requests_come(tiny, plain):
    unstuck, bodies = threading.Event(), [generate_body(random_prompt(100, seed), 4) for seed in range(6)]
    with split(tiny, "--max-total-tokens 512", timeout=0.3) as cluster:
        cluster.intercept_reads(lambda read, pool, local: unstuck.wait(20) and read())
        assert [r["output_ids"] for r in cluster.all_at_once(bodies)] == [
            r["output_ids"] for r in plain.all_at_once(bodies)
        ]
        wait_until(lambda: cluster.metric("stalled_pages") == cluster.metric("held_pages") == 32 / 8)
        unstuck.set()


def test_a_burst_is_absorbed_by_default_and_beyond_a_limit_gets_429(tiny):
    small, body = "--max-total-tokens 128 --max-running-requests 4", generate_body(random_prompt(20), 6)
    with split(tiny, small) as cluster:
        assert len(cluster.all_at_once([body] * 128)) == 128
    with split(tiny, small, balancer="--max-queued-requests 16") as cluster:
        replies = [connection.getresponse() for connection in [cluster.send("/generate", body) for _ in range(256)]]
        assert {(reply.status, reply.getheader("Retry-After")) for reply in replies} == {(200, None), (429, "1")}
        assert len(cluster.registry.links) == 2
        wait_until(lambda: not cluster.frontend.waiting and not any(link.load for link in cluster.registry.links))


def test_a_deadline_ends_a_request_at_any_stage(tiny):
    allowed = threading.Event()
    with split(tiny, balancer="--request-timeout 1.5") as cluster:
        cluster.intercept_reads(lambda read, pool, local: allowed.wait(20) and read())
        assert cluster.call("/generate", generate_body("a") | {"timeout": 0.3})[0] == 408
        assert list(cluster.stream("/generate", generate_body("a")))[-1]["error"]["code"] == 504
        allowed.set()


def test_a_client_that_reads_nothing_holds_no_pages_and_gets_no_backlog(tiny):
    with split(tiny, PLAIN) as cluster:
        connection = cluster.send(
            "/generate", generate_body(["a"] * 32, 500) | {"stream": True, "return_logprob": True}
        )
        wait_until(lambda: cluster.total("decode_tokens") == 32 * 499)
        cluster.wait_idle()
        assert sum(line.startswith(b"data") for line in connection.getresponse()) < 32 * 500 / 2


def test_an_operator_can_cordon_a_worker_change_its_role_and_stop_speculation(tiny, plain):
    with split(tiny, "--no-speculative-adaptive", counts=(2, 1)) as cluster:
        spare, decode = cluster.urls[1:]
        status, reply = cluster.call("/admin/configure", {"url": spare, "role": "decode"})
        assert (status, "cordon it" in reply["error"]["message"]) == (400, True)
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
        assert [
            cluster.call(path, body)[0] for path, body in (("/admin/requests", None), ("/admin/configure", {}))
        ] == [401, 401]
