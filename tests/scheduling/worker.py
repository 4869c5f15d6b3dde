"""A scheduler on a device that only counts: each step gives a request all the tokens that it may have."""

import numpy as np

from pdspec.cache.full import FullAttention
from pdspec.cache.pages import PagePool
from pdspec.cache.tables import PageTables
from pdspec.core.config import SchedulerConfig, TreeShape
from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.request import Request, Sampling
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.sequence import Route, Sequence
from pdspec.spec.policy import Speculation

PAGE_SIZE = 16
CONTEXT_LENGTH = 1 << 17
FULL = FullAttention()


class Worker:
    def __init__(self, pool_tokens, chunk=512, max_running=64, num_draft_tokens=0, kinds=(FULL,)):
        needs = DraftNeeds()
        if num_draft_tokens:
            needs = DraftNeeds(TreeShape(4, 4, 1 + num_draft_tokens), 12, tokens_after_page=1, context_length=10**6)
        config = SchedulerConfig(PAGE_SIZE, max_running, None, chunk)
        self.pool = PagePool(pool_tokens // PAGE_SIZE * len(kinds))
        speculation = Speculation(needs, num_draft_tokens)
        self.scheduler = Scheduler(config, self.pool, speculation, PageTables(PAGE_SIZE, kinds), CONTEXT_LENGTH)
        self.steps = 0
        self.added = 0
        self.most_held = 0
        self.schedule = None
        self.admitted = {}  # this and the next two have the step at which each request did
        self.started = {}
        self.ended = {}

    def add(self, prompt, new_tokens=1, route=Route.LOCAL, client="", prefix=()):
        self.added += 1
        tokens = (*prefix, *[self.added] * prompt)
        sequence = Sequence("", Request(tokens, len(tokens), Sampling(new_tokens), client=client), route)
        self.scheduler.add(sequence)
        return sequence

    def step(self, count=1):
        table = self.scheduler.table
        for _ in range(count):
            self.steps += 1
            table.tree_sizes[:] = table.accept_probs.shape[1]
            self.schedule = schedule = self.scheduler.schedule()
            self.most_held = max(self.most_held, self.pool.held)
            for sequence in schedule.admitted:
                self.admitted.setdefault(sequence, self.steps)
            if schedule.batch:
                ones = np.ones(len(schedule.batch), np.int64)
                self.scheduler.commit(schedule, ones[:, None], ones)
            for sequence in schedule.batch:
                if sequence.has_output:
                    self.started.setdefault(sequence, self.steps)
                if sequence.finished:
                    self.ended[sequence] = self.steps
                    self.scheduler.remove(sequence)

    def finish(self, *sequences):
        while not all(sequence.finished for sequence in sequences):
            self.step()
            assert self.steps < 20_000
