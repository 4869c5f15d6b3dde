"""The policy of `--auto-balance`, on workers whose statistics follow from a given load."""

import dataclasses
import random

import pytest

from pdspec.balancer.role_loads import Reading, load_between
from pdspec.balancer.role_policy import Pace, RolePolicy
from pdspec.core.messages import Endpoint
from pdspec.core.worker import Fingerprint, WorkerInfo, WorkerStats
from pdspec.engine.work import DecodeWork, PromptWork

FINGERPRINT = Fingerprint(1, "", "", "", "", 16, "", "", "", "")
IDLE = WorkerStats(free_pages=1000, cached_pages=0, held_pages=0)


class Worker:
    def __init__(self, url, role):
        endpoint = Endpoint("", "", url, b"")
        self.url = url
        self.info = WorkerInfo(role, role, FINGERPRINT, endpoint, "m", "", "", 0, 4096, 16000, 1000, True, 64)
        self.state = "serving"
        self.stats = IDLE
        self.is_old = False
        self.can_pair = True

    def change(self, **fields):
        self.info = dataclasses.replace(self.info, **fields)

    def work(self, share):
        """For a second. With more than it can do, it has a queue."""
        stats = self.stats
        self.stats = dataclasses.replace(
            stats,
            step_seconds=stats.step_seconds + min(share, 1),
            work_seconds=0 if self.is_old else stats.work_seconds + min(share, 1),
            stream_seconds=stats.stream_seconds + min(share, 1),
            running_requests=1,
            queued_requests=5 * (share > 1),
            role="" if self.is_old else self.info.role,
        )


class Fleet:
    def __init__(self, prefill, decode, seed=0, noise=0.0):
        roles = ["prefill"] * prefill + ["decode"] * decode
        self.workers = [Worker(f"w{index}", role) for index, role in enumerate(roles)]
        self.now = 0
        self.moves = []
        self._policy = RolePolicy(Pace())
        self._random = random.Random(seed)
        self._noise = noise

    def serving(self, role):
        return [each for each in self.workers if (each.info.role, each.state, each.can_pair) == (role, "serving", True)]

    def ratio(self):
        return len(self.serving("prefill")), len(self.serving("decode"))

    def moved(self):
        return {url for _, decision in self.moves for url in decision.urls}

    def run(self, seconds, **demands):
        """Each role's demand is in workers. One that is overloaded holds the other back."""
        for _ in range(seconds):
            self.now += 1
            shares = {role: demand / max(len(self.serving(role)), 1) for role, demand in demands.items()}
            overload = max(1, *shares.values())
            readings = []
            for worker in self.workers:
                role = worker.info.role
                share = shares[role] if shares[role] == overload else shares[role] / overload
                worker.work(
                    share * self._random.uniform(1 - self._noise, 1 + self._noise) * (worker in self.serving(role))
                )
                others = self.serving("decode" if role == "prefill" else "prefill") if worker.can_pair else []
                partners = frozenset(other.url for other in others)
                readings.append(Reading(worker.url, self.now, worker.info, worker.state, worker.stats, partners))
            if decision := self._policy.decide(self.now, readings):
                self.moves.append((self.now, decision))
                for worker in self.workers:
                    if worker.url in decision.urls:
                        worker.change(role=decision.role)
        return self.ratio()


def test_it_follows_the_load_and_says_why():
    fleet = Fleet(4, 4)
    assert fleet.run(200, prefill=5.4, decode=1.6) == (6, 2)
    assert fleet.moves[0][1].reason == (
        "Prefill is short: 4 prefill workers are 100% loaded with 20 queued, "
        "and 4 decode workers are 30% loaded with 0 queued and 0% of KV in use."
    )
    assert fleet.run(200, prefill=0.8, decode=6.3) == (1, 7)
    assert fleet.run(200, prefill=50, decode=0) == (7, 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_steady_noisy_load_causes_no_move_after_it_settles(seed):
    generator = random.Random(seed)
    prefill = generator.randint(1, 7)
    total = generator.uniform(2, 12)
    share = generator.random()
    fleet = Fleet(prefill, 8 - prefill, seed, noise=0.1)
    assert min(fleet.run(400, prefill=total * share, decode=total * (1 - share))) >= 1
    assert all(time < 200 for time, _ in fleet.moves)
    assert len({decision.role for _, decision in fleet.moves}) <= 1


def test_a_light_load_and_a_brief_burst_move_nothing():
    fleet = Fleet(1, 7)
    for _ in range(5):
        fleet.run(20, prefill=0.5, decode=0.1)
        fleet.run(1, prefill=5, decode=0.1)
    assert not fleet.moves


def test_a_load_that_keeps_turning_is_followed_less_and_less_often():
    fleet = Fleet(2, 1)
    for _ in range(60):
        fleet.run(15, prefill=1.9, decode=0.5)
        fleet.run(15, prefill=0.5, decode=1.9)
    assert 2 <= len(fleet.moves) <= 8


def test_an_operators_change_is_not_undone_at_once():
    fleet = Fleet(2, 2)
    fleet.run(60, prefill=1.8, decode=1.2)
    fleet.workers[0].change(role="decode")
    assert fleet.run(25, prefill=1.8, decode=1.2) == (1, 3)
    assert fleet.run(25, prefill=1.8, decode=1.2) == (2, 2)
    assert fleet.moved() == {"w0"}


@pytest.mark.parametrize("field", [("state", "cordoned"), ("state", "draining"), ("can_pair", False)])
def test_a_worker_that_cannot_serve_neither_moves_nor_keeps_its_role_staffed(field):
    fleet = Fleet(1, 3)
    setattr(fleet.workers[1], *field)
    assert fleet.run(200, prefill=9, decode=0) == (2, 1)
    assert fleet.workers[1].info.role == "decode"


def test_older_workers_count_and_stay():
    fleet = Fleet(1, 3)
    for worker in fleet.workers[:3]:
        worker.is_old = True
    assert fleet.run(200, prefill=9, decode=0) == (2, 2)
    assert fleet.moved() == {"w3"}


@pytest.mark.parametrize(
    "unfit", [{"max_running_requests": 8}, {"pool_tokens": 5000}, {"context_length": 1024}, {"model_name": "other"}]
)
def test_a_prefill_worker_that_would_decode_badly_stays(unfit):
    fleet = Fleet(3, 1)
    for worker in fleet.workers[:2]:
        worker.change(**unfit)
    fleet.workers.append(Worker("w4", "prefill"))
    fleet.run(200, prefill=0, decode=9)
    assert "w2" in fleet.moved() <= {"w2", "w4"}


@pytest.mark.parametrize("unique", [{"context_length": 8192}, {"model_name": "other"}])
def test_a_decode_worker_that_alone_takes_some_requests_stays(unique):
    fleet = Fleet(1, 3)
    fleet.workers[1].change(**unique)
    fleet.run(200, prefill=9, decode=0)
    assert "w2" in fleet.moved() <= {"w2", "w3"}


def test_a_role_that_has_lost_its_workers_gets_one_but_one_that_is_loading_is_waited_for():
    fleet = Fleet(3, 1)
    fleet.run(5, prefill=0, decode=0)
    fleet.workers.pop()
    assert fleet.run(3, prefill=0, decode=0) == (3, 0)
    assert fleet.run(60, prefill=0, decode=0) == (2, 1)
    assert [decision.reason for _, decision in fleet.moves] == ["No decode worker is serving."]
    loading = Fleet(2, 0)
    assert loading.run(290, prefill=0, decode=0) == (2, 0)
    assert loading.run(20, prefill=0, decode=0) == (1, 1)
    assert Fleet(1, 0).run(400, prefill=1, decode=1) == (1, 0)


def test_a_restart_is_no_change_of_role_and_its_counters_start_afresh():
    fleet = Fleet(2, 2)
    fleet.run(100, prefill=1.2, decode=1.2)
    fleet.workers[0] = Worker("w0", "prefill")
    fleet.workers[0].change(endpoint=Endpoint("", "", "again", b""))
    assert fleet.run(100, prefill=1.2, decode=1.2) == (2, 2)
    assert not fleet.moves


def test_decode_is_loaded_by_its_streams_and_not_by_reservations():
    def load(streams):
        info = Worker("w", "decode").info
        full = WorkerStats(0, 0, 1000, 50, 100, step_seconds=1, work_seconds=0.1, stream_seconds=streams, role="decode")
        return load_between(
            *(Reading("w", time, info, "serving", each, frozenset()) for time, each in enumerate((IDLE, full)))
        )

    assert load(50)[:3] == pytest.approx((1, 100, 1))
    assert load(5)[:3] == pytest.approx((0.19, 10, 0.1))


@pytest.mark.parametrize(("queued_tokens", "work"), [(4000, 0.9), (400, 0.3)])
def test_prefill_with_a_lasting_queue_is_loaded_however_little_of_its_time_is_in_steps(queued_tokens, work):
    info = Worker("w", "prefill").info
    before = dataclasses.replace(IDLE, queued_tokens=queued_tokens, role="prefill")
    after = dataclasses.replace(before, step_seconds=0.3, work_seconds=0.3, prompt_tokens=2000)
    readings = (Reading("w", time, info, "serving", each, frozenset()) for time, each in enumerate((before, after)))
    assert load_between(*readings).demand == pytest.approx(work)


def test_a_steps_fixed_cost_is_not_work():
    prompts = PromptWork()
    for tokens in (100, 2000, 700):
        prompts.of_step(tokens, 5 + tokens / 100)
    assert prompts.of_step(2000, 25) == pytest.approx(25)
    assert prompts.of_step(200, 7) == pytest.approx(2.5)
    decodes = DecodeWork()
    assert sum(decodes.of_step(seconds) for seconds in (1, 13) * 16) == 0
    assert sum(decodes.of_step(10) for _ in range(32)) == pytest.approx(3 * 32)
