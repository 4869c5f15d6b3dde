"""The ways in which a worker leaves that the status page's tests do not take, and how long it stays listed."""

from types import SimpleNamespace

import pytest

from pdspec.api.ops import roster as roster_module
from pdspec.api.ops.roster import Roster
from pdspec.balancer.registry import Member, Registry
from pdspec.balancer.worker_client import WorkerClient
from pdspec.core.config import Security

URL = "http://127.0.0.1:30000"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, time=lambda: clock.now)
    monkeypatch.setattr(roster_module, "time", clock)
    return clock


@pytest.fixture
def registry():
    return Registry([Member(URL, "")], Security())  # it is never run, and so connects to nothing


def join_and_leave(registry, roster, url, state="serving", retired=False):
    client = WorkerClient(url)
    client.info = SimpleNamespace(role="decode")
    registry.clients.append(client)
    assert url not in [entry["url"] for entry in roster.absent([url])]
    client.state = state
    client.retired = retired
    client.close()
    registry.clients.remove(client)


def states(roster):
    return [entry["state"] for entry in roster.absent([])]


def test_a_member_that_never_joined_is_listed_with_its_problem(registry):
    registry.note(URL, "it is not a pdspec worker")
    [entry] = Roster(registry, owns_workers=False).absent([])
    assert entry["state"] == "unreached"
    assert entry["reason"] == "it has not joined yet; it is not a pdspec worker"


@pytest.mark.parametrize(
    ("last_state", "retired", "owns_workers", "at_first", "later"),
    [
        ("draining", False, False, "stopped", "stopped"),
        ("cordoned", False, False, "rejoining", "lost"),
        ("moved", False, False, "rejoining", "lost"),
        ("cordoned", True, False, "removed", "removed"),
        ("serving", True, True, "lost", "lost"),
    ],
)
def test_how_a_worker_left(registry, clock, last_state, retired, owns_workers, at_first, later):
    roster = Roster(registry, owns_workers)
    join_and_leave(registry, roster, URL, last_state, retired)
    assert states(roster) == [at_first]
    clock.now += 3
    assert states(roster) == [later]


def test_former_members_are_bounded_in_number_and_age_and_members_stay(registry, clock):
    roster = Roster(registry, owns_workers=False)
    urls = [f"http://127.0.0.1:{30000 + number}" for number in range(30)]
    for url in urls:
        join_and_leave(registry, roster, url)
    assert [entry["url"] for entry in roster.absent([])] == [URL, *urls[-20:]]
    clock.now += 601
    assert [(entry["url"], entry["time"]) for entry in roster.absent([])] == [(URL, 1000)]
