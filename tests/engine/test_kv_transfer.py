"""Who holds which pages when a KV transfer goes wrong."""

import random
import threading
import time

import pytest

from pdspec.core import messages as m
from pdspec.core.errors import TransferError
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated, split
from tests.support.processes import TRANSPORTS

PROMPT = random_prompt(40)


@pytest.fixture(scope="module")
def plain(tiny):
    with colocated(tiny, PLAIN) as server:
        yield server


def held(cluster):
    return [worker["kv_pages"]["held"] for worker in cluster.workers()]


def test_a_first_token_that_ends_the_request_is_counted_once(tiny, plain):
    first = plain.ids(PROMPT)[0]
    with split(tiny) as cluster:
        for options, reason in (({"tokens": 1}, "length"), ({"stop_token_ids": [first]}, "stop")):
            response = cluster.generate(PROMPT, **options)
            assert (response["output_ids"], response["meta_info"]["finish_reason"]["type"]) == ([first], reason)
        assert cluster.total("handoff_bytes") == 0


def test_no_new_tokens_warms_the_cache(tiny):
    with split(tiny) as cluster:
        assert cluster.ids(PROMPT, 0) == []
        assert cluster.generate(PROMPT)["meta_info"]["cached_tokens"] == 32


def test_the_first_token_does_not_wait_for_the_transfer(tiny, plain):
    allowed = threading.Event()
    with split(tiny) as cluster:
        cluster.intercept_reads(lambda read, pool, local: allowed.wait(20) and read())
        events = cluster.stream("/generate", generate_body(PROMPT))
        assert len(next(events)["output_ids"]) == 1
        assert cluster.total("handoff_bytes") == 0
        allowed.set()
        assert list(events)[-1]["output_ids"] == plain.ids(PROMPT)


def test_a_slow_transfer_keeps_its_lease_by_renewal(tiny, plain):
    with split(tiny, lease_seconds=1.0) as cluster:
        cluster.intercept_reads(lambda read, pool, local: time.sleep(2) or read())
        assert cluster.ids(PROMPT) == plain.ids(PROMPT)
        assert cluster.total("handoff_failures") == 0


def test_pages_read_under_a_lapsed_lease_are_discarded(tiny, plain):
    with split(tiny, lease_seconds=0.3) as cluster:
        prefill = cluster.engines[0]
        submit = prefill.submit
        prefill.submit = lambda command: isinstance(command, m.Renew) or submit(command)

        def read_what_another_request_wrote(read, pool, local):
            wait_until(lambda: prefill.stats.held_pages == 0)
            pool[list(local)] = 1

        cluster.intercept_reads(read_what_another_request_wrote)
        assert cluster.ids(PROMPT) == plain.ids(PROMPT)
        assert cluster.total("handoff_failures") == 1


def test_a_failed_transfer_is_made_up_for_by_decode(tiny, plain):
    def fail(read, pool, local):
        pool[list(local)] = 1
        raise TransferError("the link is down")

    with split(tiny) as cluster:
        cluster.intercept_reads(fail)
        assert cluster.ids(PROMPT) == plain.ids(PROMPT)
        assert cluster.total("handoff_failures") == 1


def test_a_stuck_transfer_lets_its_request_go_on_but_keeps_its_pages(tiny, plain):
    unstuck = threading.Event()
    with split(tiny, timeout=0.3) as cluster:
        cluster.intercept_reads(lambda read, pool, local: unstuck.wait(20) and read())
        assert cluster.ids(PROMPT) == plain.ids(PROMPT)
        wait_until(lambda: held(cluster) == [0, 3])
        unstuck.set()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_cancelled_transfer_never_writes_into_the_next_request(tiny, plain, transport):
    reading = threading.Event()

    def slow(read, pool, local):
        reading.set()
        time.sleep(0.01)
        read()

    with split(tiny, "--max-total-tokens 64 --disable-radix-cache", transport=transport) as cluster:
        cluster.intercept_reads(slow)
        expected = plain.ids(PROMPT, 6)
        for turn in range(50):
            reading.clear()
            victim = cluster.send("/generate", generate_body(random_prompt(40, turn + 1)))
            assert reading.wait(10)
            victim.close()
            assert cluster.ids(PROMPT, 6) == expected


@pytest.mark.parametrize("start", [colocated, split])
def test_clients_that_hang_up_at_random_moments_leave_nothing(tiny, plain, start):
    generator = random.Random(0)
    connections = []
    with start(tiny, "--max-running-requests 8") as cluster:
        for i in range(500):
            body = generate_body(random_prompt(generator.randint(1, 60), i), 440) | {"stream": i % 2 == 0}
            connections.append(cluster.send("/generate", body))
            time.sleep(generator.random() * 0.004)
            if len(connections) > generator.randrange(20):
                connections.pop(generator.randrange(len(connections))).close()
        for connection in connections:
            connection.close()
        cluster.wait_idle()
        wait_until(lambda: not any(client.load for client in cluster.registry.clients))
        assert sum(engine.stats.decode_tokens for engine in cluster.engines) < 500 * 440 / 4
        assert cluster.ids(PROMPT) == plain.ids(PROMPT)
