"""The scheduler and the pool, against a pretend device that remembers what was written to each slot."""

import random
from collections import Counter

import pytest

from pdspec.core.config import SchedulerConfig, TreeShape
from pdspec.core.plan import SINK_PAGE
from pdspec.core.request import Request, Sampling
from pdspec.engine.costs import rough_costs
from pdspec.scheduling.budget import Budget
from pdspec.scheduling.pages import PagePool
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.scheduling.speculation import DraftNeeds, Speculation

STOP = 0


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
        self.needs = DraftNeeds(TreeShape(2, 2, 5), r.choice([1, 5]), int(eagle), int(not eagle), 1000)
        speculation = Speculation(self.needs, Budget(rough_costs("cpu"), [1, 2], 2) if r.random() < 0.5 else None)
        self.overlap = r.random() < 0.5
        self.pool = PagePool(r.randint(32, 100) // self.config.page_size)
        self.scheduler = Scheduler(self.config, self.pool, speculation)
        self.live, self.holds, self.memory, self.tables = [], [], {}, {}
        self.seated, self.flights = {}, []  # each seat's tokens and length on the device; steps not yet read

    def meaning(self, tokens, index):
        """What a slot's KV depends on."""
        return tuple(tokens[: index + 1 + self.needs.overhang])

    def slot(self, pages, index):
        return pages[index // self.config.page_size], index % self.config.page_size

    def submit(self):
        r = self.random
        total = r.randint(2, self.pool.total * self.config.page_size)
        length = r.randint(1, total - 1)
        prompt = ([r.randint(1, 2)] * r.randint(0, length) + [r.randint(1, 3) for _ in range(length)])[:length]
        request = Request(tuple(prompt), length, Sampling(total - length, stop_token_ids=(STOP,)))
        self.live.append(Sequence("", request, r.choice(list(Route))))
        self.scheduler.add(self.live[-1])

    def drop(self, sequence):
        if sequence.pages and not sequence.flights and self.random.random() < 0.3:  # a lease or a transfer outlives it
            self.holds.append(list(sequence.pages))
            self.pool.hold(sequence.pages)
        self.scheduler.remove(sequence)
        self.live.remove(sequence)

    def arrive(self, sequence):
        sequence.extend([next_token(sequence.tokens)])
        if sequence.finished:
            self.drop(sequence)
        elif self.random.random() < 0.2:
            self.scheduler.recompute(sequence)
        else:
            self.write(sequence, sequence.pages, range(sequence.computed, len(sequence.tokens) - 1), sequence.tokens)
            self.scheduler.receive(sequence)

    def write(self, sequence, pages, indices, tokens):
        others = {page for other in self.holders() if other is not sequence for page in other.pages}
        for index in indices:
            slot = self.slot(pages, index)
            assert slot[0] not in others.union(*self.holds, self.pool._key_by_page), "wrote to a shared page"
            self.memory[slot] = self.meaning(tokens, index) if tokens else "a rejected guess"

    def holders(self):
        return {*self.live, *(sequence for flight in self.flights for sequence, *_ in flight)}

    def launch(self, schedule):
        """The device runs a step at once, on its own record of each request, which the scheduler's may trail."""
        for seating in schedule.plan.seatings:
            self.tables[seating.seat], self.seated[seating.seat] = [], (list(seating.tokens), seating.computed)
        for grant in schedule.plan.grants:
            assert grant.first == len(self.tables[grant.seat])
            self.tables[grant.seat] += grant.pages
        assert sum(work.known for work in schedule.plan.work if work.known > 1) <= self.config.chunk_rows
        flight, capacity = [], self.pool.total * self.config.page_size
        for sequence, work in zip(schedule.batch, schedule.plan.work, strict=True):
            pages, (tokens, start) = self.tables[work.seat], self.seated[work.seat]
            for index in range(min(start, capacity)):
                assert self.memory[self.slot(pages, index)] == self.meaning(tokens, index)
            assert not work.guesses or start + work.known + work.guesses <= capacity
            accepted, before = self.random.randint(0, work.guesses), len(tokens)
            for _ in range((1 + accepted) * work.samples):
                tokens.append(next_token(tokens))
            reach = min(start + work.known + work.guesses + self.needs.lookahead, capacity)
            self.write(sequence, pages, range(start, reach), None)
            self.write(sequence, pages, range(start, min(start + work.known + accepted, capacity)), tokens)
            self.seated[work.seat] = tokens, start + work.known + accepted
            flight.append((sequence, work, tokens[before:]))
        self.flights += [flight] * bool(flight)

    def land(self, keep):
        while len(self.flights) > keep:
            for sequence, work, tokens in self.flights.pop(0):
                if self.scheduler.commit(sequence, tokens) is None:
                    continue
                sequence.offered = sorted((self.random.random() for _ in range(work.drafts)), reverse=True)
                assert not sequence.finished or sequence.tokens == plain(sequence.request)
                if sequence.finished or (work.samples and sequence.route is Route.OUTBOUND):
                    self.drop(sequence)

    def step(self):
        self.launch(self.scheduler.resume())
        self.land(keep=2 * self.overlap)
        self.launch(schedule := self.scheduler.schedule())
        self.land(keep=int(self.overlap and bool(schedule.batch)))

    def check_pages(self):
        holders = Counter(page for pages in [*(s.pages for s in self.holders()), *self.holds] for page in pages)
        assert holders == self.pool._holders
        assert sorted([*self.pool._free, *self.pool._cached, *holders]) == list(
            range(SINK_PAGE + 1, self.pool.total + 1)
        )

    def tick(self, busy):
        r = self.random
        if busy and r.random() < 0.25:
            self.submit()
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
def test_no_page_is_lost_or_wrongly_shared_and_every_request_ends(first_seed):
    preemptions = 0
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
    assert preemptions > 10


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
