"""Decides a step's speculation: how many draft tokens each request verifies, and who drafts next."""

import numpy as np

from pdspec.core.draft_needs import DraftNeeds
from pdspec.core.step import Flags, Ints, SchedulerOutput
from pdspec.scheduling.table import RequestTable
from pdspec.spec.budget import Budget
from pdspec.spec.cost import Load

_MAX_BACKLOG = 2048  # tokens that a draft model catches up on in one step
_REFIT_EVERY = 8  # steps, of those with no speculation. They say little that is new, and a refit takes host time


class Speculation:
    """Each array that it returns has an entry for each of `req_indices`."""

    def __init__(self, needs: DraftNeeds, max_draft_tokens: int, budget: Budget | None = None) -> None:
        """Without a budget, every draft token is verified and every tree is grown to full depth."""
        self.needs = needs
        self.max_draft_tokens = max_draft_tokens  # in any drafter's tree
        self.budget = budget
        self.enabled = True  # an operator's switch
        self.deepest = needs.tree.steps if needs.tree else 0
        self.depth = self.deepest  # of the trees that were last scheduled
        self._plain_steps = 0

    def wanted(self, table: RequestTable, req_indices: Ints) -> Flags:
        """Whether neither the request nor the operator has turned speculation off."""
        return (table.max_draft_tokens[req_indices] > 0) & self.enabled

    def starts_drafting(self, table: RequestTable, req_indices: Ints) -> Flags:
        """Whether the draft model reads the prompt of each request that is not decoding yet."""
        pays = not self.budget or self.budget.drafting
        return self._can_draft(table, req_indices, table.draft_backlog(req_indices)) & pays

    def num_draft_tokens(
        self, table: RequestTable, req_indices: Ints, pool_tokens: int, num_prompt_tokens: int
    ) -> Ints:
        """How many of each request's proposed draft tokens to verify."""
        if not self.max_draft_tokens or not self.enabled:
            return np.zeros(len(req_indices), np.int64)
        no_trees = not np.count_nonzero(table.tree_sizes)
        if self.budget and no_trees and not num_prompt_tokens and self.budget.repeats_plain_step(len(req_indices)):
            return np.zeros(len(req_indices), np.int64)
        context = int(table.computed[req_indices].sum())
        if self.budget and no_trees:
            return self.budget.allocate(np.empty((len(req_indices), 0), np.float32), context, num_prompt_tokens)
        sizes = np.minimum(table.tree_sizes, table.max_draft_tokens)[req_indices]
        sizes = np.minimum(sizes, pool_tokens - table.longest(req_indices))
        if not self.budget:
            # A fixed tree is not cut near a response's end, so steps do not depend on what is pending.
            return np.maximum(sizes, 0)
        sizes = np.minimum(sizes, table.room(req_indices) - 1)
        usable = np.arange(self.max_draft_tokens) < sizes[:, None]  # [requests, draft tokens]
        accept_probs = table.accept_probs[req_indices] * usable
        return self.budget.allocate(accept_probs, context, num_prompt_tokens)

    def drafters(self, table: RequestTable, req_indices: Ints, num_prompt_tokens: int) -> Flags:
        """Whether the draft model grows each request a new tree. Sets `depth`."""
        self.depth = self.deepest
        requests = len(req_indices)
        if not self.needs.tree or (self.budget and self.budget.rests(requests)):
            return np.zeros(requests, bool)
        draft_backlogs = table.draft_backlog(req_indices)
        chosen = self._can_draft(table, req_indices, draft_backlogs)
        if self.budget and np.count_nonzero(chosen):
            plain = Load(requests, requests, int(table.computed[req_indices].sum()))
            tokens_left = (table.max_len - table.length)[req_indices[chosen]]
            full_or_none = False
            if self.budget.costs.graphs:  # see runner.graphs.buckets
                full_or_none = bool(num_prompt_tokens or np.count_nonzero(table.has_options(req_indices)))
            self.depth, pays = self.budget.choose_depth(plain, draft_backlogs[chosen], tokens_left, full_or_none)
            chosen[chosen.nonzero()] = pays
        if not self.needs.draft_slots_ahead:
            return chosen
        catching_up = chosen & (draft_backlogs > 1)
        backlog_so_far = (draft_backlogs * catching_up).cumsum()
        deferred = catching_up & (backlog_so_far > _MAX_BACKLOG)
        return chosen & ~deferred

    def observe_step_time(self, table: RequestTable, scheduler_output: SchedulerOutput, seconds: float) -> None:
        """Refits the cost model to a decode step that has just been read."""
        if not self.budget:
            return
        entries = scheduler_output.entries
        drafting = int(np.count_nonzero(entries.next_tree_size))
        if not drafting and not np.count_nonzero(entries.num_draft_tokens):
            self._plain_steps += 1
            if self._plain_steps % _REFIT_EVERY != 1:
                return
        requests = len(entries.req_indices)
        num_tokens = requests + int(entries.num_draft_tokens.sum())
        context = int(table.computed[entries.req_indices].sum())
        draft_backlog = 0
        if self.needs.draft_slots_ahead:
            catching_up = (entries.next_tree_size > 0) & (entries.draft_backlog > 1)
            draft_backlog = int(entries.draft_backlog[catching_up].sum())
        load = Load(requests, num_tokens, context, drafting, scheduler_output.depth, draft_backlog)
        self.budget.costs.observe(load, seconds)

    def _can_draft(self, table: RequestTable, req_indices: Ints, draft_backlogs: Ints) -> Flags:
        fits = table.length[req_indices] < self.needs.context_length
        return self.wanted(table, req_indices) & fits & (draft_backlogs <= _MAX_BACKLOG)
