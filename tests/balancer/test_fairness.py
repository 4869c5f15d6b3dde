"""One client's flood does not lock others out, and one worker's full queue is not the cluster's."""

import contextlib
import json
import threading

import pytest

from pdspec.core import messages as m
from tests.support.client import Client, generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated, split

FULL = "the queue is full (--max-queued-requests 1)"


class Door:
    """Stands before an engine. It notes each new request, and can hold it back or refuse it."""

    def __init__(self, engine):
        self.arrived = []
        self.holds = lambda request: False
        self.refuses = lambda request: False
        self._held = {}
        self._lock = threading.Lock()
        self._engine = engine
        self._submit = engine.submit
        engine.submit = self._take

    @property
    def held(self):
        return len(self._held)

    def refuse_held(self):
        with self._lock:
            self._engine.on_events([m.Refused(id, "", FULL) for id in self._held])
            self._held.clear()

    def _take(self, command):
        with self._lock:
            if not isinstance(command, m.Generate | m.Prefill | m.Reserve):
                self._held.pop(command.id, None)
                self._submit(command)
                return
            self.arrived.append(command.request)
            if self.refuses(command.request):
                self._engine.on_events([m.Refused(command.id, "", FULL)])
            elif self.holds(command.request):
                self._held[command.id] = command
            else:
                self._submit(command)


def batch(count, tokens=2, **fields):
    return generate_body([random_prompt(4, seed) for seed in range(count)], tokens) | fields


def behind_proxy(server, address):
    client = Client(server.url)
    client.headers["X-Forwarded-For"] = address
    return client


def ids_of(responses):
    return [response["output_ids"] for response in responses]


@contextlib.contextmanager
def flood(server, bodies):
    """Keeps the requests open for the block."""
    choices = 0
    with contextlib.ExitStack() as stack:
        for body, count in bodies:
            stack.callback(server.send("/generate", body).close)
            choices += count
            wait_until(lambda choices=choices: server.frontend.waiting == choices)
        yield
    wait_until(lambda: not server.frontend.waiting)


@pytest.fixture(scope="module")
def plain(tiny):
    with colocated(tiny, PLAIN) as server:
        yield server


def test_others_are_served_while_two_batches_of_a_thousand_wait(tiny, plain):
    with split(tiny, PLAIN) as cluster:
        door = Door(cluster.engines[1])
        door.holds = lambda request: request.cache_salt == "flood"
        thousand = batch(1000, cache_salt="flood")
        with flood(cluster, [(thousand, 1000)] * 2):
            assert cluster.ids("abc") == plain.ids("abc")  # though it looks like the same caller
            assert len(cluster.ok("/generate", batch(20))) == 20
            assert cluster.call("/generate", thousand)[0] == 429
            assert cluster.metric("answers_total", outcome="rejected") == 1

            other = cluster.send("/generate", thousand | {"user": "other"})
            wait_until(lambda: cluster.frontend.waiting == 3000)
            wait_until(lambda: door.held == 3 * 512)  # the rest wait in the balancer
            other.close()


def test_a_flood_under_many_names_does_not_lock_out_another_address(tiny):
    with colocated(tiny, PLAIN, balancer="--max-queued-requests 8") as server:
        Door(server.engines[0]).holds = lambda request: request.cache_salt == "flood"
        single = generate_body("a") | {"cache_salt": "flood"}
        with flood(server, [(single | {"user": str(n)}, 1) for n in range(8)]):
            assert server.call("/generate", single | {"user": "one more"})[0] == 429
            assert behind_proxy(server, "192.0.2.1").ids("a")


def test_a_flood_of_single_requests_does_not_lock_out_another_user(tiny):
    with colocated(tiny, PLAIN, balancer="--max-queued-requests 8") as server:
        Door(server.engines[0]).holds = lambda request: request.cache_salt == "flood"
        with flood(server, [(generate_body("a") | {"cache_salt": "flood"}, 1)] * 8):
            chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
            assert server.call("/v1/chat/completions", chat)[0] == 429
            server.ok("/v1/chat/completions", chat | {"user": "other"})


def test_both_workers_learn_the_client_and_nothing_that_it_was_made_from(tiny):
    with split(tiny, PLAIN) as cluster:
        prefill, decode = map(Door, cluster.engines)
        body = generate_body("a", 2)
        cluster.ok("/generate", body)
        cluster.ok("/v1/completions", {"prompt": "b"})
        cluster.ok("/generate", body | {"user": "someone"})
        Client(cluster.url, "another-key").ok("/generate", body)
        behind_proxy(cluster, "192.0.2.1").ok("/generate", body)
        behind_proxy(cluster, "192.0.2.2").ok("/generate", body)
        clients = [request.client for request in decode.arrived]
        assert clients == [request.client for request in prefill.arrived]
        assert clients[0] == clients[1]
        assert len(set(clients)) == 5
        assert not any(mark in " ".join(clients) for mark in ("someone", "key", "192."))


def test_a_request_that_is_refused_as_it_is_prepared_gives_up_its_places(plain):
    assert plain.call("/generate", generate_body(["a", "b" * 600]))[0] == 400
    assert plain.metric("waiting_answers") == plain.frontend.waiting == 0


@pytest.mark.parametrize("side", [slice(0, 2), slice(2, 4)], ids=["prefill", "decode"])
def test_a_full_queue_causes_a_try_at_another_worker(tiny, plain, side):
    with split(tiny, PLAIN, counts=(2, 2), balancer="--policy round_robin") as cluster:
        full, other = map(Door, cluster.engines[side])
        full.refuses = lambda request: True
        for prompt in ("a", "b", "c"):
            response = cluster.generate(prompt)
            assert response["output_ids"] == plain.ids(prompt)
            assert response["meta_info"]["failovers"] == 0
        assert full.arrived

        other.refuses = lambda request: True
        full.arrived.clear()
        other.arrived.clear()
        status, response = cluster.call("/generate", generate_body("d"))
        assert (status, response["error"]["message"]) == (429, FULL)
        assert len(full.arrived) == len(other.arrived) == 1
        assert cluster.call("/generate", batch(50) | {"stream": True})[0] == 429


def test_a_request_that_is_put_out_of_a_queue_later_goes_to_another_worker(tiny, plain):
    with split(tiny, PLAIN, counts=(1, 2)) as cluster:
        doors = [Door(engine) for engine in cluster.engines[1:]]
        for door in doors:
            door.holds = lambda request: sum(len(door.arrived) for door in doors) == 1
        connection = cluster.send("/generate", generate_body("a"))
        wait_until(lambda: next((door for door in doors if door.held), None)).refuse_held()
        assert json.load(connection.getresponse())["output_ids"] == plain.ids("a")
        assert [len(door.arrived) for door in doors] == [1, 1]


def test_a_batch_may_be_larger_than_the_workers_queues(tiny, plain):
    bodies = [batch(40, 4), generate_body("abc", 4, n=16, temperature=1, sampling_seed=1)]
    with split(tiny, f"{PLAIN} --max-running-requests 2 --max-queued-requests 3") as cluster:
        for body in bodies:
            assert ids_of(cluster.ok("/generate", body)) == ids_of(plain.ok("/generate", body))


def test_a_batch_that_has_begun_waits_for_room(tiny, plain):
    with colocated(tiny, PLAIN) as server:
        door = Door(server.engines[0])
        door.refuses = lambda request: len(door.arrived) > 1
        connection = server.send("/generate", batch(5))
        wait_until(lambda: len(door.arrived) > 8)
        door.refuses = lambda request: False
        assert ids_of(json.load(connection.getresponse())) == ids_of(plain.ok("/generate", batch(5)))


@pytest.mark.parametrize("queue", ["", "--max-queued-requests 32"], ids=["unbounded", "full"])
def test_a_request_passes_two_batches_in_the_workers_own_queues(tiny, plain, queue):
    expected = plain.ids("abc", 4)
    with split(tiny, f"{PLAIN} --max-running-requests 2 {queue}") as cluster, contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.callback(cluster.send("/generate", batch(1000, tokens=40)).close)
        wait_until(lambda: sum(live.completion_tokens > 0 for live in list(cluster.frontend.live)) == 2)
        waiting = cluster.frontend.waiting
        for _ in range(3):
            assert cluster.ids("abc", 4) == expected
        assert waiting - cluster.frontend.waiting < 100  # so few of the batches' choices went first
