"""The scheduler and the pool, against a pretend device that remembers what was written to each slot."""

import random
from collections import Counter

import numpy as np
import pytest

from pdspec.cache.pages import PagePool
from pdspec.core.config import SchedulerConfig, TreeShape
from pdspec.core.request import Request, Sampling
from pdspec.core.step import SINK_PAGE
from pdspec.engine.costs import rough_costs
from pdspec.scheduling import admission, kv
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.spec.budget import Budget
from pdspec.spec.policy import DraftNeeds, Speculation

STOP = 0
GUESSES = 4


def next_token(tokens):
    return hash(tuple(tokens)) % 23


def plain(request):
    tokens = list(request.tokens)
    while len(tokens) < request.max_len and (len(tokens) == request.prompt_len or tokens[-1] != STOP):
        tokens.append(next_token(tokens))
    return tokens


class Simulation:
    def __init__(self, seed):
        self.random = r = random.Random(seed)
        self.config = SchedulerConfig(
            r.choice([1, 2, 4, 16]), r.randint(1, 6), None, r.randint(1, 40), r.random() < 0.8
        )
        eagle = r.random() < 0.5
        self.needs = DraftNeeds(TreeShape(2, 2, 1 + GUESSES), r.choice([1, 5]), int(eagle), int(not eagle), 1000)
        budget = Budget(rough_costs("cpu"), [1, 2], 2) if r.random() < 0.5 else None
        self.overlap = r.random() < 0.5
        self.pool = PagePool(r.randint(32, 100) // self.config.page_size)
        self.capacity = self.pool.total * self.config.page_size
        self.scheduler = Scheduler(self.config, self.pool, Speculation(self.needs, GUESSES, budget))
        self.live, self.holds, self.memory, self.tables = [], [], {}, {}
        self.seated, self.flights = {}, []  # each seat's tokens and length on the device; steps not yet read
        self.ticks, self.revoked = 0, 0

    def meaning(self, tokens, index):
        """What a slot's KV depends on."""
        return tuple(tokens[: index + 1 + self.needs.overhang])

    def slot(self, pages, index):
        page = index // self.config.page_size
        return pages[page] if page < len(pages) else SINK_PAGE, index % self.config.page_size

    def submit(self, total=None, client=""):
        r = self.random
        total = total or r.randint(2, self.capacity)
        length = r.randint(1, total - 1)
        prompt = ([r.randint(1, 2)] * r.randint(0, length) + [r.randint(1, 3) for _ in range(length)])[:length]
        request = Request(tuple(prompt), length, Sampling(total - length, stop_token_ids=(STOP,)), client=client)
        self.live.append(sequence := Sequence("", request, r.choice(list(Route))))
        self.scheduler.add(sequence)
        return sequence

    def drop(self, sequence):
        pending = sequence.pages and self.scheduler.table.pending_steps[sequence.seat]
        if sequence.pages and not pending and self.random.random() < 0.3:  # a lease or a transfer outlives it
            self.holds.append(list(sequence.pages))
            self.pool.hold(sequence.pages)
        self.scheduler.remove(sequence)
        self.live.remove(sequence)

    def arrive(self, sequence):
        sequence.tokens.append(next_token(sequence.tokens))
        if sequence.tokens[-1] == STOP or len(sequence.tokens) == sequence.request.max_len:
            self.drop(sequence)
        elif sequence.seat < 0 or self.random.random() < 0.2:
            self.scheduler.recompute(sequence)
        else:
            missing = range(self.scheduler.computed(sequence), len(sequence.tokens) - 1)
            self.write(sequence, sequence.pages, missing, sequence.tokens)
            self.scheduler.receive(sequence)

    def write(self, sequence, pages, indices, tokens):
        others = {page for other in self.holders() if other is not sequence for page in other.pages}
        for index in indices:
            slot = self.slot(pages, index)
            assert slot[0] not in others.union(*self.holds, self.pool._key_by_page), "wrote to a shared page"
            assert slot[0] in sequence.pages or slot[0] == SINK_PAGE, "wrote to a page that it had given back"
            self.memory[slot] = self.meaning(tokens, index) if tokens else "a rejected guess"

    def holders(self):
        return {*self.live, *(sequence for schedule, _ in self.flights for sequence in schedule.batch)}

    def launch(self, schedule):
        """The device runs a step at once, on its own record of each request, which the scheduler's may trail."""
        plan = schedule.plan
        for seating in plan.seatings:
            self.tables[seating.seat], self.seated[seating.seat] = [], (seating.tokens.tolist(), seating.computed)
        for grant in plan.grants:
            assert grant.first <= len(self.tables[grant.seat])
            self.tables[grant.seat][grant.first : grant.first + len(grant.pages)] = grant.pages
        assert sum(plan.work.known[plan.work.known > 1]) <= schedule.prompt_rows <= self.config.chunk_rows
        results = [self.run(plan, entry, sequence) for entry, sequence in enumerate(schedule.batch)]
        self.flights += [(schedule, results)] * bool(results)

    def run(self, plan, entry, sequence):
        seat, known, guesses, samples, _, _, drafts, *_ = plan.table[:, entry].tolist()
        pages, (tokens, start) = self.tables[seat], self.seated[seat]
        for index in range(min(start, self.capacity)):
            assert self.memory[self.slot(pages, index)] == self.meaning(tokens, index)
        end = start + known + guesses
        assert not guesses or end <= self.capacity
        needed = min(end + (self.needs.lookahead if drafts else self.needs.lead), self.capacity)
        assert self.slot(pages, needed - 1)[0] != SINK_PAGE
        self.write(sequence, pages, range(start, end + self.needs.lookahead), None)  # as a padded graph does

        if samples and self.scheduler.table.pending_steps[seat] == 1 and self.random.random() < 0.05:
            self.scheduler.table.shorten(plan, entry, 0)  # its grammar was late
            return []
        accepted, before = self.random.randint(0, guesses), len(tokens)
        for _ in range((1 + accepted) * samples):
            tokens.append(next_token(tokens))
        self.write(sequence, pages, range(start, min(start + known + accepted, self.capacity)), tokens)
        self.seated[seat] = tokens, start + known + accepted
        return tokens[before:]

    def land(self, keep):
        table = self.scheduler.table
        while len(self.flights) > keep:
            schedule, results = self.flights.pop(0)
            tokens = np.array([[*each, *[STOP] * (1 + GUESSES - len(each))] for each in results])
            committed = self.scheduler.commit(schedule, tokens, np.array([max(len(each), 1) for each in results]))
            work = schedule.plan.work
            for entry in np.flatnonzero(committed.live):
                sequence = schedule.batch[entry]
                table.offer_sizes[sequence.seat] = work.drafts[entry]
                table.offers[sequence.seat] = sorted((self.random.random() for _ in range(GUESSES)), reverse=True)
                assert not sequence.finished or sequence.tokens == plain(sequence.request)
                if sequence.finished or (work.samples[entry] and sequence.route is Route.OUTBOUND):
                    self.drop(sequence)

    def step(self):
        self.launch(self.scheduler.resume())
        self.land(keep=2 * self.overlap)
        preempted = self.scheduler.preemptions
        self.launch(schedule := self.scheduler.schedule())
        self.revoked += len(schedule.revoked)
        if self.scheduler.preemptions > preempted + len(schedule.revoked):
            assert not any(sequence.pages for sequence in self.scheduler.receiving), "a reservation outlasted a stream"
        self.land(keep=int(self.overlap and bool(schedule.batch)))

    def check_pages(self):
        holders = Counter(page for pages in [*(s.pages for s in self.holders()), *self.holds] for page in pages)
        assert holders == self.pool._holders
        assert sorted([*self.pool._free, *self.pool._cached, *holders]) == list(
            range(SINK_PAGE + 1, self.pool.total + 1)
        )

    def tick(self, busy):
        r = self.random
        self.ticks += 1
        if busy and r.random() < 0.25:
            self.submit(client=r.choice("aab"))
        if busy and self.live and r.random() < 0.05:
            self.drop(r.choice(self.live))
        if busy and r.random() < 0.01:
            self.pool.flush()
        if self.holds and r.random() < 0.3:
            self.pool.release(self.holds.pop(r.randrange(len(self.holds))))
        for sequence in [s for s in self.live if s in self.scheduler.receiving and r.random() < 0.4]:
            self.arrive(sequence)
        self.step()
        self.check_pages()


@pytest.mark.parametrize("first_seed", range(0, 120, 20))
def test_no_page_is_lost_or_wrongly_shared_and_every_request_ends(first_seed, monkeypatch):
    if first_seed % 40:  # or else these small pools would seldom give pages ahead
        monkeypatch.setattr(kv, "_TOKENS_AHEAD", 6)
        monkeypatch.setattr(kv, "_AHEAD_SHARE", 2)
    preemptions = revoked = 0
    for seed in range(first_seed, first_seed + 20):
        simulation = Simulation(seed)
        for _ in range(120):
            simulation.tick(busy=True)
        for _ in range(5000):
            if simulation.live or simulation.holds or simulation.flights:
                simulation.tick(busy=False)
        assert not simulation.live
        assert simulation.pool.held == 0
        preemptions += simulation.scheduler.preemptions
        revoked += simulation.revoked
    assert preemptions > 10 + revoked > 10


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
