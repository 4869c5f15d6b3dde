"""Seeded random loads on the scheduler of a hybrid model, whose pretend device knows which tokens each state took."""

import dataclasses
from collections import Counter

import pytest

from pdspec.cache.pages import PagePool
from pdspec.core.messages import StatePages
from pdspec.scheduling import snapshots
from tests.scheduling.simulation import Simulation


class HybridSimulation(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.states = {}  # by request index, like the next
        self.awaited = {}
        self.seen = Counter()

    def with_states(self, tables):
        snapshot_pages = self.random.randint(1, 5)
        state_pages = snapshot_pages + self.random.randint(0, 2)
        return dataclasses.replace(tables, state_pages=state_pages, snapshot_pages=snapshot_pages)

    def varied(self, request):
        sampling = dataclasses.replace(request.sampling, grammar=self.random.choice(["", "", "some"]))
        return dataclasses.replace(
            request,
            sampling=sampling,
            generation_prompt_len=self.random.choice([0, 3]),
            parallel_samples_id=self.random.choice(["", "siblings"]),
        )

    def may_withdraw(self, sequence):
        return bool(sequence.request.sampling.grammar)

    def held_by(self, sequence):
        state = sequence.state
        if not state:
            return []
        return [*sequence.pages, *state.pages, *state.source, *(page for each in state.pending for page in each.pages)]

    def read_state(self, pages, tokens):
        for index, page in enumerate(pages[: self.tables.snapshot_pages]):
            assert self.memory[page, 0] == ("state", index, tuple(tokens))

    def write_state(self, sequence, pages, tokens):
        others = {page for other in self.holders() if other is not sequence for page in self.held_by(other)}
        shared = others.union(*self.holds, self.pool._key_by_page, self.pool._snapshot_by_page)
        for index, page in enumerate(pages):
            assert page in self.held_by(sequence) and page not in shared
            self.memory[page, 0] = ("state", index, tuple(tokens))

    def receive(self, sequence):
        kv = self.scheduler.kv
        offered = tuple(StatePages(position, ()) for position in range(len(sequence.tokens)))
        for state in kv.states_to_receive(sequence, offered):
            self.write_state(sequence, state.pages, sequence.tokens[: state.position])
        super().receive(sequence)

    def check_lease(self, sequence):
        super().check_lease(sequence)
        for state in self.scheduler.kv.states_to_send(sequence):
            self.read_state(state.pages, sequence.tokens[: state.position])

    def launch(self, schedule):
        scheduler_output = schedule.scheduler_output
        sequences = {sequence.req_index: sequence for sequence in schedule.batch}
        for new_request in scheduler_output.new_requests:
            self.states.pop(new_request.req_index, None)
            self.awaited.pop(new_request.req_index, None)
        for grant in scheduler_output.states:
            sequence = sequences[grant.req_index]
            self.states[grant.req_index] = grant.pages
            taken = sequence.tokens[: self.scheduler.computed(sequence)]
            if grant.snapshot:
                self.read_state(grant.snapshot, taken)
            if grant.snapshot or grant.is_new:
                self.write_state(sequence, grant.pages, taken if grant.snapshot else [])
            self.seen["copied" if grant.snapshot else "new" if grant.is_new else "in place"] += 1
        for grant in scheduler_output.snapshots:
            self.awaited[grant.req_index] = grant
        super().launch(schedule)

    def run(self, scheduler_output, index, sequence):
        req_index = sequence.req_index
        pages = self.states[req_index]
        tokens, start = self.device_tokens[req_index]
        self.read_state(pages, tokens[:start])
        entries = scheduler_output.entries
        if entries.masked[index]:
            assert entries.num_scheduled_tokens[index] == 1, "a state cannot give back a chunk"
        result = super().run(scheduler_output, index, sequence)
        tokens, end = self.device_tokens[req_index]
        self.write_state(sequence, pages, tokens[:end])
        if (awaited := self.awaited.get(req_index)) and start < awaited.position <= end:
            self.write_state(sequence, awaited.pages, tokens[: awaited.position])
            self.seen["of a response" if awaited.position > sequence.request.prompt_len else "of a prompt"] += 1
        return result


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_every_state_and_snapshot_has_the_right_tokens_and_none_is_lost(first_seed, monkeypatch):
    monkeypatch.setattr(snapshots, "_RESPONSE_TOKENS", 3)
    monkeypatch.setattr(snapshots, "_LEAST_BRANCH_TOKENS", 4)
    seen = Counter()
    for seed in range(first_seed, first_seed + 40):
        simulation = HybridSimulation(seed)
        simulation.run_to_the_end()
        seen += simulation.seen + Counter(preempted=simulation.scheduler.preemptions)
    assert len(seen) == 6 and min(seen.values()) > 3, seen


def test_a_snapshot_is_evicted_whole_and_before_newer_pages():
    pool = PagePool(5)
    pages, _ = pool.acquire(5)
    pool.publish_snapshot(tuple(pages[:3]), b"key")
    pool.publish(pages[3], b"key")
    pool.release(pages[:3])
    pool.release(pages[3:])
    assert (pool.free, pool.cached) == (1, 4)
    pool.acquire(2)
    assert (pool.free, pool.cached, pool.snapshot(b"key"), pool.lookup(b"key")) == (2, 1, (), pages[3])
