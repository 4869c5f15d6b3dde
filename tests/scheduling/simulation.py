"""The scheduler and the pool, against a pretend device that remembers what was written to each slot."""

import random
from collections import Counter
from dataclasses import dataclass

import numpy as np

from pdspec.cache.full import FullAttention
from pdspec.cache.kind import CacheKind
from pdspec.cache.pages import PagePool
from pdspec.cache.tables import PageTables, real_pages
from pdspec.cache.window import SlidingWindow
from pdspec.core.config import SchedulerConfig, TreeShape
from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.request import Request, Sampling
from pdspec.core.step import PADDING_PAGE, Entries
from pdspec.engine.costs import rough_costs
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.sequence import Route, Sequence, Status
from pdspec.spec.budget import Budget
from pdspec.spec.policy import Speculation

STOP = 0
NUM_DRAFT_TOKENS = 4
CONTEXT_LENGTH = 144


@dataclass(frozen=True)
class Blocks(CacheKind):
    """A kind from outside the package: a token attends only within its own block."""

    size: int
    name = "blocks"

    def first_live_token(self, position):
        return position - position % self.size


def random_kinds(r):
    full = [FullAttention()] * r.choice([0, 1, 1, 2])
    windows = [SlidingWindow(r.choice([1, 3, 8, 17])) for _ in range(r.randint(1, 3))]
    blocks = [Blocks(r.choice([5, 16]))] * r.choice([0, 0, 1])
    return (*full, *windows, *blocks)


def next_token(tokens):
    return hash(tuple(tokens)) % 23


def plain(request):
    tokens = list(request.tokens)
    while len(tokens) < request.max_len and (len(tokens) == request.prompt_len or tokens[-1] != STOP):
        tokens.append(next_token(tokens))
    return tokens


class Simulation:
    def __init__(self, seed, sliding=False):
        self.random = r = random.Random(seed)
        page_size = r.choice([1, 2, 4, 16])
        self.config = SchedulerConfig(page_size, r.randint(1, 6), None, r.randint(1, 40), r.random() < 0.8)
        eagle = r.random() < 0.5
        tree = TreeShape(2, 2, 1 + NUM_DRAFT_TOKENS)
        self.needs = DraftNeeds(
            tree,
            scratch_slots=r.choice([0, 4]),
            tokens_after_page=int(eagle),
            draft_slots_ahead=int(not eagle),
            context_length=1000,
        )
        budget = Budget(rough_costs("cpu"), [1, 2]) if r.random() < 0.5 else None
        self.overlap = r.random() < 0.5
        self.tables = PageTables(page_size, random_kinds(r)) if sliding else PageTables(page_size)
        self.tables = self.with_states(self.tables)
        self.pool = PagePool(r.randint(32, 100) // page_size * self.tables.count + self.tables.reserve)
        speculation = Speculation(self.needs, NUM_DRAFT_TOKENS, budget)
        self.scheduler = Scheduler(self.config, self.pool, speculation, self.tables, CONTEXT_LENGTH)
        self.capacity = self.scheduler.pool_tokens
        self.live = []
        self.holds = []  # the pages of each lease or read
        self.memory = {}  # by page and offset
        self.device_pages = {}  # by request index, like the next
        self.device_tokens = {}  # with how many of them are computed
        self.pending_steps = []
        self.ticks = 0
        self.revoked = 0
        self.cached_tokens = 0

    def with_states(self, tables):
        return tables

    def held_by(self, sequence):
        return real_pages(sequence.pages)

    def meaning(self, table, tokens, index):
        """What a slot's KV depends on."""
        return table, tuple(tokens[: index + 1 + self.needs.tokens_after_page])

    def slot(self, pages, table, index):
        page, offset = divmod(index, self.config.page_size)
        entry = page * self.tables.count + table
        return pages[entry] if entry < len(pages) else PADDING_PAGE, offset

    def submit(self, total=None, client=""):
        r = self.random
        total = total or r.randint(2, self.capacity)
        length = r.randint(1, total - 1)
        common = [r.randint(1, 2)] * r.randint(0, length)
        prompt = (common + [r.randint(1, 3) for _ in range(length)])[:length]
        request = Request(tuple(prompt), length, Sampling(total - length, stop_token_ids=(STOP,)), client=client)
        sequence = Sequence("", self.varied(request), r.choice(list(Route)))
        self.live.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def varied(self, request):
        return request

    def drop(self, sequence):
        pending = sequence.admitted and self.scheduler.table.pending_steps[sequence.req_index]
        if sequence.admitted and not pending and self.random.random() < 0.3:  # a lease or a read outlives it
            self.holds.append(self.held_by(sequence))
            self.pool.hold(self.holds[-1])
        self.scheduler.remove(sequence)
        self.live.remove(sequence)
        self.cached_tokens += sequence.cached_tokens or 0

    def arrive(self, sequence):
        """A peer sends what `regions` says, and no more."""
        prompt_len = len(sequence.tokens)
        sequence.tokens.append(next_token(sequence.tokens))
        if sequence.tokens[-1] == STOP or len(sequence.tokens) == sequence.request.max_len:
            self.drop(sequence)
        elif sequence.status is Status.REVOKED or self.random.random() < 0.2:
            self.scheduler.recompute(sequence)
        else:
            size = self.config.page_size
            sent = self.tables.regions(sequence.pages, 0, -(-prompt_len // size), prompt_len)
            assert sent == sequence.pages[: len(sent)], "reserved a page that does not move"
            self.write(sequence, sent, range(self.scheduler.computed(sequence), prompt_len), sequence.tokens)
            self.receive(sequence)

    def receive(self, sequence):
        self.scheduler.receive(sequence)

    def check_lease(self, sequence):
        """A prefill worker still has every page that its peer will ask for."""
        prompt_len = len(sequence.request.tokens)
        for table, kind in enumerate(self.tables.kinds):
            first = kind.regions(prompt_len, self.config.page_size).start * self.config.page_size
            self.read(sequence.pages, table, range(first, prompt_len - 1), sequence.tokens)

    def read(self, pages, table, indices, tokens):
        slots = [self.slot(pages, table, index) for index in indices]
        for index, slot in zip(indices, slots, strict=True):
            assert slot[0] != PADDING_PAGE
            assert self.memory[slot] == self.meaning(table, tokens, index)
        return {page for page, _ in slots}

    def write(self, sequence, pages, indices, tokens):
        others = {page for other in self.holders() if other is not sequence for page in other.pages}
        shared = others.union(*self.holds, self.pool._key_by_page)
        for table in range(self.tables.count):
            for index in indices:
                slot = self.slot(pages, table, index)
                if slot[0] != PADDING_PAGE:
                    assert slot[0] not in shared, "wrote to a shared page"
                    assert slot[0] in sequence.pages, "wrote to a page that it had given back"
                    self.memory[slot] = self.meaning(table, tokens, index) if tokens else "a rejected draft token"

    def holders(self):
        return {*self.live, *(sequence for schedule, *_ in self.pending_steps for sequence in schedule.batch)}

    def launch(self, schedule):
        """The device runs a step at once, on its own record of each request, which the scheduler's may trail."""
        scheduler_output = schedule.scheduler_output
        for new_request in scheduler_output.new_requests:
            self.device_pages[new_request.req_index] = []
            self.device_tokens[new_request.req_index] = new_request.tokens.tolist(), new_request.computed
        for grant in scheduler_output.grants:
            pages = self.device_pages[grant.req_index]
            assert grant.first <= len(pages)
            assert grant.first % self.tables.count == len(grant.pages) % self.tables.count == 0
            pages[grant.first : grant.first + len(grant.pages)] = grant.pages
        counts = scheduler_output.entries.num_scheduled_tokens
        assert sum(counts[counts > 1]) <= schedule.num_prompt_tokens <= self.config.chunk_size
        if schedule.batch:
            ran = [self.run(scheduler_output, entry, sequence) for entry, sequence in enumerate(schedule.batch)]
            self.pending_steps.append((schedule, *zip(*ran, strict=True)))

    def run(self, scheduler_output, index, sequence):
        """One request's new tokens, and the pages that it read."""
        entry = Entries(*scheduler_output.table[:, index].tolist())
        pages = self.device_pages[entry.req_indices]
        tokens, start = self.device_tokens[entry.req_indices]
        assert real_pages(pages) == real_pages(sequence.pages), "the device's tables are out of date"
        read = set()
        for table, kind in enumerate(self.tables.kinds):
            read |= self.read(pages, table, range(kind.first_live_token(start), min(start, self.capacity)), tokens)

        end = start + entry.num_scheduled_tokens + entry.num_draft_tokens
        assert not entry.num_draft_tokens or end <= self.capacity
        draft_slots = self.needs.lookahead if entry.next_tree_size else self.needs.draft_slots_ahead
        last = min(end + draft_slots, self.capacity) - 1
        assert all(self.slot(pages, table, last)[0] != PADDING_PAGE for table in range(self.tables.count))
        self.write(sequence, pages, range(start, end + self.needs.lookahead), None)  # as a padded graph does

        only_step = self.scheduler.table.pending_steps[entry.req_indices] == 1
        if entry.samples and only_step and self.may_withdraw(sequence) and self.random.random() < 0.05:
            self.scheduler.table.shorten(scheduler_output, index, 0)  # its grammar was late
            return [], read
        accepted = self.random.randint(0, entry.num_draft_tokens)
        before = len(tokens)
        for _ in range((1 + accepted) * entry.samples):
            tokens.append(next_token(tokens))
        computed = start + entry.num_scheduled_tokens + accepted
        self.write(sequence, pages, range(start, min(computed, self.capacity)), tokens)
        self.device_tokens[entry.req_indices] = tokens, computed
        return tokens[before:], read

    def may_withdraw(self, sequence):
        return True

    def wait(self, keep):
        table = self.scheduler.table
        while len(self.pending_steps) > keep:
            schedule, results, reads = self.pending_steps.pop(0)
            for sequence, read in zip(schedule.batch, reads, strict=True):
                assert read <= set(sequence.pages), "let go of a page that a pending step reads"
            tokens = np.array([[*each, *[STOP] * (1 + NUM_DRAFT_TOKENS - len(each))] for each in results])
            counts = np.array([max(len(each), 1) for each in results])
            committed = self.scheduler.commit(schedule, tokens, counts)
            entries = schedule.scheduler_output.entries
            for entry in np.flatnonzero(committed.live):
                sequence = schedule.batch[entry]
                accept_probs = [self.random.random() for _ in range(NUM_DRAFT_TOKENS)]
                table.tree_sizes[sequence.req_index] = entries.next_tree_size[entry]
                table.accept_probs[sequence.req_index] = sorted(accept_probs, reverse=True)
                if sequence.finished:
                    assert sequence.tokens == plain(sequence.request)
                    self.drop(sequence)
                elif entries.samples[entry] and sequence.route is Route.OUTBOUND:
                    self.check_lease(sequence)
                    self.drop(sequence)

    def step(self):
        self.launch(self.scheduler.resume())
        self.wait(keep=2 * self.overlap)
        schedule = self.scheduler.schedule()
        self.launch(schedule)
        self.revoked += len(schedule.revoked)
        if schedule.preempted:
            assert not any(each.status is Status.RESERVED for each in self.live), "a reservation outlasted a stream"
        self.wait(keep=int(self.overlap and bool(schedule.batch)))

    def check_pages(self):
        lists = [*map(self.held_by, self.holders()), *self.holds]
        holders = Counter(page for pages in lists for page in pages)
        assert holders == self.pool._holders
        every_page = list(range(PADDING_PAGE + 1, self.pool.total + 1))
        assert sorted([*self.pool._free, *self.pool._cached, *holders]) == every_page
        free = set(self.pool._free)
        self.memory = {slot: contents for slot, contents in self.memory.items() if slot[0] not in free}

    def check_statuses(self):
        table = self.scheduler.table
        for sequence in self.holders():
            assert (sequence.status is Status.WAITING) == (sequence in self.scheduler.waiting)
            assert (sequence.status is Status.LEAVING) == (sequence not in self.live)
            assert sequence.admitted == bool(sequence.pages) == (sequence in table.sequences.values())
            assert (sequence.status is Status.RUNNING) == (sequence.admitted and table.running[sequence.req_index])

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
        for sequence in [each for each in self.live if each.receiving and r.random() < 0.4]:
            self.arrive(sequence)
        self.step()
        self.check_pages()
        self.check_statuses()

    def run_to_the_end(self):
        for _ in range(120):
            self.tick(busy=True)
        for _ in range(5000):
            if self.live or self.holds or self.pending_steps:
                self.tick(busy=False)
        assert not self.live
        assert self.pool.held == 0
