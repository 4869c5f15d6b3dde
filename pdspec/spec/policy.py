"""Decides a step's speculation: each request's guesses, and whether the draft model works for it."""

from dataclasses import dataclass

import numpy as np

from pdspec.core.config import TreeShape
from pdspec.core.step import Flags, Ints
from pdspec.scheduling.table import RequestTable
from pdspec.spec.budget import Budget

_MOST_LAG = 2048  # rows that a draft model catches up on in one step


@dataclass(frozen=True, slots=True)
class DraftNeeds:
    """What a draft model asks of the scheduler."""

    tree: TreeShape | None = None
    lookahead: int = 0  # slots that it writes past a step's last row
    overhang: int = 0  # tokens after a page that its KV depends on
    lead: int = 0  # slots that its KV runs ahead. Such a model needs only tokens, so it may also lag
    context_length: int = 0  # beyond this it is not asked for guesses


class Speculation:
    """Arrays have an entry for each of `seats`."""

    def __init__(self, needs: DraftNeeds, most_guesses: int, budget: Budget | None = None) -> None:
        """Without a budget, every guess is verified and every tree is grown whole."""
        self.needs = needs
        self.most_guesses = most_guesses  # in any drafter's tree
        self.budget = budget
        self.enabled = True  # an operator's switch
        self.deepest = needs.tree.steps if needs.tree else 0
        self.depth = self.deepest  # of the trees that were last ordered

    def wanted(self, table: RequestTable, seats: Ints) -> Flags:
        return (table.max_guesses[seats] > 0) & self.enabled

    def starts_drafting(self, table: RequestTable, seats: Ints) -> Flags:
        """For requests that are not decoding yet."""
        paying = not self.budget or self.budget.drafting
        return self._can_draft(table, seats, table.lag(seats)) & paying

    def guesses(self, table: RequestTable, seats: Ints, pool_tokens: int, prompt_rows: int) -> Ints:
        """How many of each one's offers to verify."""
        if not self.most_guesses or not self.enabled:
            return np.zeros(len(seats), np.int64)
        sizes = np.minimum(table.offer_sizes, table.max_guesses)[seats]
        sizes = np.minimum(sizes, pool_tokens - table.longest(seats))
        if not self.budget:  # a fixed tree stays whole to the end, so that its steps do not depend on what is pending
            return np.maximum(sizes, 0)
        sizes = np.minimum(sizes, table.room(seats) - 1)
        offers = table.offers[seats] * (np.arange(self.most_guesses) < sizes[:, None])
        return self.budget.share(offers, int(table.computed[seats].sum()), prompt_rows)

    def drafters(self, table: RequestTable, seats: Ints) -> Flags:
        """Whether each gets a new tree. Sets `depth`."""
        self.depth = self.deepest
        if not self.needs.tree:
            return np.zeros(len(seats), bool)
        lags = table.lag(seats)
        chosen = self._can_draft(table, seats, lags)
        if self.budget and chosen.any():
            able = seats[chosen]
            context = int(table.computed[able].sum())
            self.depth, pays = self.budget.choose(context, lags[chosen], (table.max_len - table.length)[able])
            chosen[chosen.nonzero()] = pays
        catching_up = chosen & (lags > 1)
        return chosen & ~(catching_up & ((lags * catching_up).cumsum() > _MOST_LAG))

    def _can_draft(self, table: RequestTable, seats: Ints, lags: Ints) -> Flags:
        return self.wanted(table, seats) & (table.length[seats] < self.needs.context_length) & (lags <= _MOST_LAG)
