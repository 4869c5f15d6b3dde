"""Decides a step's speculation: each request's guesses, and whether the draft model works for it."""

from dataclasses import dataclass

from pdspec.core.config import TreeShape
from pdspec.scheduling.budget import Budget
from pdspec.scheduling.sequence import Route, Sequence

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
    def __init__(self, needs: DraftNeeds, budget: Budget | None = None) -> None:
        """Without a budget, every guess is verified and every tree is grown whole."""
        self.needs = needs
        self.budget = budget
        self.enabled = True  # an operator's switch
        self.depth = self.deepest = needs.tree.steps if needs.tree else 0  # of the trees that were last ordered

    def wanted(self, sequence: Sequence) -> bool:
        return self.enabled and sequence.route is Route.LOCAL and sequence.request.sampling.max_guesses > 0

    def starts_drafting(self, sequence: Sequence) -> bool:
        """For a request that is not decoding yet."""
        paying = not self.budget or self.budget.drafting
        return paying and self._can_draft(sequence) and sequence.lag(self.needs.lead) <= _MOST_LAG

    def absorbs(self, sequence: Sequence, drafts: bool) -> bool:
        return drafts or not self.needs.lead or sequence.route is Route.OUTBOUND  # so that handed-over pages are whole

    def guesses(self, decoding: list[Sequence], pool_tokens: int, prompt_rows: int) -> list[int]:
        offers = [self._offer(sequence, pool_tokens) for sequence in decoding]
        if not self.budget or not offers:
            return [len(offer) for offer in offers]
        return self.budget.share(offers, sum(sequence.computed for sequence in decoding), prompt_rows)

    def drafters(self, decoding: list[Sequence]) -> set[Sequence]:
        """Those that get a new tree. Sets `depth`."""
        self.depth = self.deepest
        lags = {s: lag for s in decoding if self._can_draft(s) and (lag := s.lag(self.needs.lead)) <= _MOST_LAG}
        pays = [True] * len(lags)
        if self.budget and lags:
            context, rooms = sum(s.computed for s in lags), [s.room for s in lags]
            self.depth, pays = self.budget.choose(context, list(lags.values()), rooms)
        chosen, rows = set(), 0
        for (sequence, lag), paying in zip(lags.items(), pays, strict=True):
            if paying and (lag <= 1 or (rows := rows + lag) <= _MOST_LAG):
                chosen.add(sequence)
        return chosen

    def _can_draft(self, sequence: Sequence) -> bool:
        return self.wanted(sequence) and len(sequence.tokens) < self.needs.context_length

    def _offer(self, sequence: Sequence, pool_tokens: int) -> list[float]:
        """The chances of the guesses that it could have verified."""
        chances = sequence.offered
        if sequence.flights:  # its tree is still growing, so the last one's chances stand in, or else a guess at them
            count = sequence.flights[-1].drafts
            chances = [*chances, *(0.6 / rank for rank in range(1 + len(chances), 1 + count))][:count]
        most = min(sequence.request.sampling.max_guesses * self.enabled, pool_tokens - sequence.longest)
        if self.budget:  # a fixed tree stays whole to the end, so that its steps do not depend on what is in flight
            most = min(most, sequence.room - sequence.promised - 1)
        return chances[: max(most, 0)]
