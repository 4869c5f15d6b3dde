"""`--auto-balance` with real workers: moves under load, and two balancers at once."""

import asyncio
import contextlib
import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdspec.balancer.auto_balance import AutoBalancer
from pdspec.balancer.metrics import Metrics
from pdspec.balancer.registry import Registry
from pdspec.balancer.role_policy import Decision, Pace
from pdspec.core.config import Security
from pdspec.core.errors import RequestError
from pdspec.core.worker import CLAIM, RELEASE, START, Move
from pdspec.launch import cli
from pdspec.worker import service
from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, TOKEN, split

QUICK = Pace(reading=0.05, urgent=0.4, calm=1.0, hold=0.5)
LAUNCHED = ["prefill", "prefill", "decode", "decode"]


class Fleet:
    """Two workers of each role, and two balancers. Only the first takes requests."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.urls = cluster.urls
        second = Registry(list(cluster.registry.members.values()), Security(cluster_token=TOKEN))
        self.registries = [cluster.registry, second]
        self.balancers = [
            AutoBalancer(cluster.registry, cluster.frontend.dispatcher.metrics, QUICK),
            AutoBalancer(second, Metrics(), QUICK),
        ]

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.cluster._loop).result(60)

    @contextlib.contextmanager
    def running(self, *coroutines):
        async def start():
            return [asyncio.create_task(each) for each in coroutines]

        async def stop():
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert all(task.cancelled() for task in tasks), [task.result() for task in tasks if not task.cancelled()]

        tasks = self.call(start())
        try:
            yield
        finally:
            self.call(stop())

    def roles(self):
        return [engine.info.role for engine in self.cluster.engines]

    def state(self, index):
        return {worker["url"]: worker["state"] for worker in self.cluster.workers()}.get(self.urls[index])

    def settle(self):
        def is_settled(registry):
            clients = list(registry.clients)
            roles = {client.url: client.info.role for client in clients if client.usable}
            return [roles.get(url) for url in self.urls] == self.roles() and registry.pairs.settled

        wait_until(lambda: all(map(is_settled, self.registries)))

    def configure(self, index, **change):
        self.cluster.ok("/admin/configure", {"url": self.urls[index], **change})

    def reset(self):
        self.settle()
        self.cluster.wait_idle(30)
        for index, role in enumerate(LAUNCHED):
            if self.roles()[index] != role:
                self.configure(index, cordon=True)
                self.configure(index, role=role)
        self.settle()

    async def move(self, index, role):
        (readings,) = (await self.balancers[0].read()).values()
        assert await self.balancers[0].carry_out(Decision((self.urls[index],), role, "It is a test."), readings)

    @contextlib.contextmanager
    def stream_on_decode(self, monkeypatch):
        """A response that is under way on a decode worker, whose engine stands still until the block ends."""
        going = threading.Event()
        body = generate_body(random_prompt(30), 60)
        expected = self.cluster.ok("/generate", body)["output_ids"]
        stalled = []
        for index in (2, 3):
            engine = self.cluster.engines[index]

            def on_events(events, index=index, forward=engine.on_events):
                forward(events)
                if not stalled and any(hasattr(event, "tokens") for event in events):
                    stalled.append(index)
                    going.wait(60)

            monkeypatch.setattr(engine, "on_events", on_events)
        with ThreadPoolExecutor(1) as pool:
            response = pool.submit(self.cluster.ok, "/generate", body)
            try:
                yield wait_until(lambda: stalled)[0]
            finally:
                going.set()
            assert response.result()["output_ids"] == expected


@pytest.fixture(scope="module")
def shared_fleet(tiny):
    flags = f"{PLAIN} --max-running-requests 4 --chunked-prefill-size 32 --disable-radix-cache"
    with split(tiny, flags, counts=(2, 2), balancer="--auto-balance --max-retries 0") as cluster:
        fleet = Fleet(cluster)
        with fleet.running(fleet.registries[1].run()):
            yield fleet


@pytest.fixture
def fleet(shared_fleet):
    shared_fleet.reset()
    return shared_fleet


def test_two_balancers_follow_the_load_and_every_response_is_exact(fleet):
    cluster = fleet.cluster
    loads = {
        "prefill": [generate_body(random_prompt(400, seed), 2) for seed in range(3)],
        "decode": [generate_body(random_prompt(8, seed), 150, temperature=1, sampling_seed=seed) for seed in range(3)],
    }
    expected = {role: [each["output_ids"] for each in cluster.all_at_once(loads[role])] for role in loads}
    short = "prefill"

    def load():
        for turn in itertools.count():
            if not (role := short):
                return
            assert cluster.ok("/generate", loads[role][turn % 3])["output_ids"] == expected[role][turn % 3]

    def has_three():
        assert set(fleet.roles()) == {"prefill", "decode"}
        return fleet.roles().count(short) == 3 or any(client.done() for client in clients)

    with ThreadPoolExecutor(16) as pool, fleet.running(*(balancer.run() for balancer in fleet.balancers)):
        clients = [pool.submit(load) for _ in range(16)]
        try:
            wait_until(has_three, 120)
            short = "decode"
            wait_until(has_three, 120)
        finally:
            short = None
    for client in clients:
        client.result()

    fleet.settle()
    info = cluster.ok("/server_info")
    last = info["role_changes"][-1]
    assert info["auto_balance"] is True
    assert (last["from"], last["to"], last["url"] in fleet.urls) == ("prefill", "decode", True)
    assert last["reason"].startswith("Decode is short: ")
    assert fleet.registries[1].role_log.changes[-1].reason == last["reason"]


def test_balancers_that_decide_at_the_same_moment_never_both_go_on(fleet):
    async def race(movers):
        readings = [next(iter((await balancer.read()).values())) for balancer in fleet.balancers]
        decisions = [Decision((fleet.urls[index],), "decode", "It is a test.") for index in movers]
        return await asyncio.gather(*map(AutoBalancer.carry_out, fleet.balancers, decisions, readings))

    for movers in ((0, 1), (1, 0), (0, 0)):
        began = fleet.call(race(movers))
        assert sum(began) <= 1
        fleet.settle()
        assert fleet.roles().count("prefill") == 2 - sum(began)
        fleet.reset()


def test_a_decision_that_another_balancer_has_overtaken_is_dropped(fleet):
    late = fleet.balancers[1]
    (readings,) = fleet.call(late.read()).values()
    decision = Decision((fleet.urls[1],), "decode", "It is a test.")
    before = fleet.cluster.metric("role_moves_total", role="decode")
    fleet.call(fleet.move(0, "decode"))
    assert not fleet.call(late.carry_out(decision, readings))
    wait_until(lambda: fleet.roles()[0] == "decode")
    fleet.settle()
    assert not fleet.call(late.carry_out(decision, readings))
    assert fleet.roles()[1] == "prefill"
    assert fleet.cluster.metric("role_moves_total", role="decode") == before + 1


def test_a_dead_balancers_claim_holds_others_off_until_it_lapses(fleet, monkeypatch):
    clients = {client.url: client for client in fleet.registries[1].clients}
    fleet.call(clients[fleet.urls[0]].move(Move(CLAIM, "dead", "decode")))
    assert fleet.state(0) == "serving"
    for index in (0, 1):
        with pytest.raises(AssertionError):
            fleet.call(fleet.move(index, "decode"))
    monkeypatch.setattr(service, "_CLAIM_SECONDS", 0)
    fleet.call(clients[fleet.urls[0]].move(Move(CLAIM, "dead", "decode")))
    monkeypatch.undo()
    with pytest.raises(RequestError, match="the claim on it has ended"):
        fleet.call(clients[fleet.urls[0]].move(Move(START, "dead", "decode")))
    fleet.call(fleet.move(0, "decode"))


def test_a_stream_goes_on_at_a_worker_that_has_already_joined_in_its_new_role(fleet, monkeypatch):
    before = fleet.cluster.metric("failovers_total")
    with fleet.stream_on_decode(monkeypatch) as index:
        fleet.call(fleet.move(index, "prefill"))
        fleet.settle()
        assert (fleet.roles()[index], fleet.state(index)) == ("prefill", "serving")
        assert fleet.registries[0]._finishing
    assert fleet.cluster.metric("failovers_total") == before
    wait_until(lambda: not any(registry._finishing for registry in fleet.registries))


def test_a_cordon_between_the_claim_and_the_move_wins(fleet):
    clients = {client.url: client for client in fleet.registries[1].clients}
    fleet.call(clients[fleet.urls[0]].move(Move(CLAIM, "other", "decode")))
    fleet.configure(0, cordon=True)
    with pytest.raises(RequestError, match="it is cordoned"):
        fleet.call(clients[fleet.urls[0]].move(Move(START, "other", "decode")))
    fleet.call(clients[fleet.urls[0]].move(Move(RELEASE, "other")))
    assert (fleet.roles(), fleet.state(0)) == (LAUNCHED, "cordoned")
    fleet.configure(0, cordon=False)


def test_an_operators_change_is_listed_and_logged_as_a_sentence(fleet, caplog):
    with caplog.at_level(logging.INFO):
        fleet.configure(0, cordon=True)
        fleet.configure(0, role="decode", speculation=True)
    change = fleet.cluster.ok("/server_info")["role_changes"][-1]
    assert change.pop("time") > 1e9
    assert change == {"url": fleet.urls[0], "from": "prefill", "to": "decode", "reason": "An operator asked for it."}
    assert {
        "An operator asks this worker to take no new requests",
        "An operator asks this worker to turn speculation on and take the decode role",
        f"The worker at {fleet.urls[0]} has changed from prefill to decode. An operator asked for it.",
    } <= set(caplog.messages)


@pytest.mark.parametrize("dry_run", ["", "--dry-run"])
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (
            "serve --model m",
            "--auto-balance: pdspec does not have a worker that chooses its own role; give the flag to",
        ),
        ("up --model m", "--auto-balance keeps one worker in each role, so with only two it could move none"),
    ],
)
def test_the_flag_is_refused_where_it_could_do_nothing(command, cause, dry_run, capsys, monkeypatch):
    monkeypatch.setattr(cli.logs, "configure", lambda *settings: None)
    assert cli.main(f"{command} --auto-balance {dry_run}".split()) == 2
    assert cause in "".join(capsys.readouterr())
