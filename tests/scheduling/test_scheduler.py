"""Seeded random loads on the scheduler and the pool."""

import pytest

from pdspec.cache.pages import PagePool
from pdspec.scheduling import admission, kv
from tests.scheduling.simulation import Simulation


@pytest.mark.parametrize("first_seed", range(0, 180, 30))
def test_no_page_is_lost_or_wrongly_shared_and_every_request_ends(first_seed, monkeypatch):
    if first_seed % 60:  # or else these small pools would seldom give pages ahead
        monkeypatch.setattr(kv, "_TOKENS_AHEAD", 6)
        monkeypatch.setattr(kv, "_AHEAD_SHARE", 2)
    preemptions = 0
    revoked = 0
    for seed in range(first_seed, first_seed + 30):
        simulation = Simulation(seed)
        simulation.run_to_the_end()
        preemptions += simulation.scheduler.preemptions
        revoked += simulation.revoked
    assert preemptions > 10 + revoked > 10


@pytest.mark.parametrize("first_seed", range(0, 60, 20))
def test_with_windows_no_page_is_lost_or_read_after_it_is_freed_and_every_request_ends(first_seed, monkeypatch):
    if first_seed % 40:
        monkeypatch.setattr(kv, "_TOKENS_AHEAD", 6)
        monkeypatch.setattr(kv, "_AHEAD_SHARE", 2)
    simulations = [Simulation(seed, sliding=True) for seed in range(first_seed, first_seed + 20)]
    for simulation in simulations:
        simulation.run_to_the_end()
    assert sum(each.scheduler.preemptions for each in simulations) > 0
    assert sum(each.cached_tokens for each in simulations) > 100


def longest_wait(seed, enough):
    """In steps, of three large requests, while small ones come for as long as any of those is left."""
    simulation = Simulation(seed)
    r = simulation.random
    large = []
    while simulation.ticks < enough and (simulation.ticks < 10 or set(large) & set(simulation.live)):
        while len(simulation.scheduler.waiting) < 8:
            simulation.submit(r.randint(2, simulation.capacity // 4), r.choice("ab"))
        if simulation.ticks == 5:
            large = [simulation.submit(r.randint(simulation.capacity // 2, simulation.capacity), c) for c in "abc"]
        simulation.tick(busy=False)
    return simulation.ticks


def test_no_request_waits_without_bound_under_an_endless_flood_of_smaller_ones(monkeypatch):
    # Eleven requests are in line. Each may be passed for a while, then wait for the pool to empty, and then run.
    bound = 11 * (20 + 2 * 100)
    monkeypatch.setattr(admission, "PATIENCE", 20)
    assert max(longest_wait(seed, bound) for seed in range(25)) < bound


def test_the_cache_evicts_the_least_recent_and_a_prefix_last():
    pool = PagePool(4)
    for keys in ([b"a1", b"a2"], [b"b1", b"b2"]):
        pages, _ = pool.acquire(2)
        for page, key in zip(pages, keys, strict=True):
            pool.publish(page, key)
        pool.release(pages)
    pool.release(pool.acquire(2, [b"a1", b"a2"])[0])
    pool.release(pool.acquire(1)[0])
    assert pool.acquire(2, [b"a1", b"a2"])[1] == 2
    assert pool.acquire(2, [b"b1", b"b2"])[1] == 1
    assert pool.acquire(1) is None
