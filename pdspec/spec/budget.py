"""How much to speculate: which guesses get a row in the next step, and how deep the draft model looks after it.

Both choices weigh tokens against time at one exchange rate: the tokens a second that decoding has lately achieved.
A guess, or a level of drafting, is taken when the tokens expected of it are worth more than its time.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pdspec.core.step import Flags, Floats, Ints
from pdspec.spec.cost import CostModel, Load, Seconds

_HOPELESS = 0.02  # a guess with less chance is not even weighed
_SURVEYED = 32  # trees remembered for each depth
_SURVEY_EVERY = 6  # steps
_PROBE_SHARE = 0.01  # of the time, for checking on a draft model that has been found not to pay
_PROBE_STEPS = 4  # that a probe can pay for before it starts
_HORIZON = 128  # the tokens over which catching up must pay for itself


@dataclass(slots=True)
class _Pace:
    """A step's tokens and time lately, as multiples of a plain step's."""

    tokens: float = 1.0
    time: float = 1.0


class Bargain(NamedTuple):
    """What the budget expects of the step that it has just shared out."""

    seconds: float = 0.0
    tokens: float = 0.0  # accepted guesses
    saved_seconds: float = 0.0  # by those, less the time of their rows


class Budget:
    def __init__(self, costs: CostModel, depths: Sequence[int] = (), topk: int = 1) -> None:
        """`depths` are those, above 0, that a draft model can be run to."""
        self.costs = costs
        self.last = Bargain()
        self.surveying = False  # whether the trees that the next step grows should be given to `survey`
        self._depths, self._topk = sorted(depths), topk
        self._trees: dict[int, deque[list[float]]] = {depth: deque(maxlen=_SURVEYED) for depth in (0, *depths)}
        self._paces: defaultdict[int, _Pace] = defaultdict(_Pace)
        self._steps = self._requests = self._depth = 0
        self._probing = False
        self._gain = 0.0  # seconds saved on each token by drafting
        self._credit = 0.0  # seconds for probing

    def share(self, offers: Floats, context: int, prompt_rows: int = 0) -> Ints:
        """How many guesses of each request to verify. Zero is a real choice.

        `offers` is [requests, guesses]: each request's chances in falling order, and then zeros.
        """
        requests = len(offers)
        plain = Load(requests, requests, context)
        rate = self._rate(plain)
        unguessed = plain._replace(rows=requests + prompt_rows)
        base = self.costs.seconds(unguessed)
        shares = np.zeros(requests, np.int64)
        gained = added = 0.0

        hopeful = offers > _HOPELESS
        owners = hopeful.nonzero()[0]
        if len(owners):
            chances = offers[hopeful]
            order = np.argsort(-chances, kind="stable")
            expected = chances[order].cumsum()
            extra = np.maximum(self.costs.with_more_rows(unguessed, len(order)) - base, 0)
            worth = expected - rate * extra
            best = int(worth.argmax())
            if worth[best] > 0:
                shares = np.bincount(owners[order[: best + 1]], minlength=requests)
                gained = float(expected[best])
                added = float(extra[best])

        self.last = Bargain(base + added, gained, max(gained / rate - added, 0))
        if not prompt_rows:
            pace = self._pace(plain)
            pace.tokens += 0.05 * (1 + gained / requests - pace.tokens)
            pace.time += 0.05 * (1 + (added + self._drafting(plain, self._depth)) / base - pace.time)
        return shares

    def choose(self, context: int, lags: Ints, rooms: Ints) -> tuple[int, Flags]:
        """The depth to draft to, and which requests do, given how far each one's draft lags and has left to go."""
        plain = Load(len(lags), len(lags), context)
        deepest = self._depths[-1]
        self._steps += 1
        if len(self._trees[deepest]) < _SURVEYED:  # too little is known yet
            self.surveying = True
            self._depth = deepest
            return deepest, np.ones(len(lags), bool)
        self.surveying = self._steps % _SURVEY_EVERY == 0
        if self.surveying or self._probing or plain.requests != self._requests:
            self._weigh_depths(plain)
        if not self._depth:
            return deepest, self._probe(plain, lags)
        pays = self._catching_up(lags) <= self._gain * np.minimum(rooms, _HORIZON)
        deeper = next((depth for depth in self._depths if depth > self._depth), deepest)
        return deeper if self.surveying else self._depth, pays

    @property
    def drafting(self) -> bool:
        """Whether the draft model should read new prompts."""
        return bool(self._depth or not self._steps)

    def survey(self, chances: Mapping[int, list[float]]) -> None:
        """One request's guesses as they would have been at each depth; at 0, those that need no draft model."""
        for depth, trees in self._trees.items():
            if depth in chances:
                trees.append(list(accumulate(chances[depth], initial=0.0)))
        if self._probing:  # a probe that earns its keep goes on, until the draft model is back at work
            plain = Load(self._requests, self._requests)
            prices = self._prices(plain)
            with_model, without = (_worth(self._trees[depth][-1], prices) for depth in (self._depths[-1], 0))
            self._credit += max(with_model - without, 0) / self._rate(plain)

    def _pace(self, plain: Load) -> _Pace:
        """What speculation gains at one batch size says little about another."""
        return self._paces[round(2 * math.log2(plain.requests))]

    def _rate(self, plain: Load) -> float:
        pace = self._pace(plain)
        return plain.requests * max(pace.tokens / pace.time, 1) / self.costs.seconds(plain)

    def _prices(self, plain: Load) -> list[float]:
        """What each request pays, in tokens, if all verify 0, 1, 2... guesses."""
        base, price = self.costs.seconds(plain), self._rate(plain) / plain.requests
        widest = max(len(tree) for trees in self._trees.values() for tree in trees)
        return [price * (self.costs.seconds(plain._replace(rows=plain.rows * (1 + n))) - base) for n in range(widest)]

    def _weigh_depths(self, plain: Load) -> None:
        prices, rate = self._prices(plain), self._rate(plain)
        worth = {
            depth: sum(_worth(tree, prices) for tree in trees) / len(trees)
            - rate / plain.requests * self._drafting(plain, depth)
            for depth, trees in self._trees.items()
            if trees
        }
        self._requests, self._depth = plain.requests, max(worth, key=worth.__getitem__)
        self._gain = (worth[self._depth] - worth[0]) / (rate * self._pace(plain).tokens)
        self._probing &= not self._depth

    def _probe(self, plain: Load, lags: Ints) -> Flags:
        """Now and then one request drafts all the same, since the text may have become easier to guess."""
        chosen = int(lags.argmin())
        one_tree = self._drafting(Load(1, 1), self._depths[-1])
        self._credit += _PROBE_SHARE * self.costs.seconds(plain)
        price = float(self._catching_up(lags)[chosen]) + one_tree
        self.surveying = self._probing = self._credit >= price + (0 if self._probing else _PROBE_STEPS * one_tree)
        drafts = np.zeros(len(lags), bool)
        if self._probing:
            self._credit -= price
            drafts[chosen] = True
        return drafts

    def _drafting(self, plain: Load, depth: int) -> float:
        return self.costs.speed * depth * self.costs.draft.at(plain.requests * self._topk)

    def _catching_up(self, lags: Ints) -> Seconds:
        return np.where(lags > 1, self.costs.speed * self.costs.draft.along(lags), 0.0)


def _worth(expected: Sequence[float], prices: Sequence[float]) -> float:
    """Of a tree cut to its best size, given the tokens expected of each prefix."""
    return max(map(float.__sub__, expected, prices))
