"""How long a step takes. Measured at start-up on the batches of cost_shapes.py, and refitted live."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdspec.core.step import Ints

Seconds = NDArray[np.float64]

_SPEED_RATE = 0.15  # how fast all costs follow the machine, which changes with its other load
_SHAPE_RATE = 0.02  # how fast one part of a curve follows its own errors
_CONTRAST_RATE = 0.06  # how fast the curves follow the ratio of two steps in a row
_SMALL_SHARE = 0.1  # of a step. A smaller difference in drafting says little of what drafting costs
_ERROR_RATE = 0.05  # how fast the reported error follows the latest step's
_OUTLIER = 0.3  # a step that something else interrupted counts as at most this far off


class Load(NamedTuple):
    """What a step's time depends on."""

    requests: int
    num_tokens: int
    context: int = 0  # the requests' lengths, summed
    drafting: int = 0  # the requests that get a new tree
    depth: int = 0  # of those trees
    draft_backlog: int = 0  # tokens that the draft model first catches up on


@dataclass
class Curve:
    """Seconds by tokens: straight between measured points, and in proportion beyond the last."""

    num_tokens: list[int]
    seconds: list[float]

    def at(self, num_tokens: int) -> float:
        if not num_tokens or not self.num_tokens:
            return 0.0
        if num_tokens > self.num_tokens[-1]:
            return self.seconds[-1] * num_tokens / self.num_tokens[-1]
        seconds = 0.0
        for point, weight in self._neighbours(num_tokens):
            seconds += self.seconds[point] * weight
        return seconds

    def along(self, num_tokens: Ints) -> Seconds:
        """`at`, for many counts above 0."""
        if not self.num_tokens:
            return np.zeros(len(num_tokens))
        interpolated = np.interp(num_tokens, self.num_tokens, self.seconds)
        beyond_last = np.maximum(num_tokens / self.num_tokens[-1], 1)
        seconds: Seconds = interpolated * beyond_last
        return seconds

    def stretch(self, num_tokens: int, log_factor: float) -> None:
        """Scales the points around `num_tokens`, each as far as it counts there."""
        if not (num_tokens and self.num_tokens):
            return
        for point, weight in self._neighbours(min(num_tokens, self.num_tokens[-1])):
            self.seconds[point] *= math.exp(log_factor * weight)
        # Twice the tokens never take more than twice as long. A point that was timed too high
        # would otherwise stay so, as the budget would never go there.
        for point in range(1, len(self.num_tokens)):
            if self.num_tokens[point] == 2 * self.num_tokens[point - 1]:
                self.seconds[point] = min(self.seconds[point], 2 * self.seconds[point - 1])

    def _neighbours(self, num_tokens: int) -> list[tuple[int, float]]:
        """The points to interpolate between, with their weights."""
        high = bisect.bisect_left(self.num_tokens, num_tokens)
        if high == 0:
            return [(0, 1.0)]
        low = high - 1
        gap = self.num_tokens[high] - self.num_tokens[low]
        fraction = (num_tokens - self.num_tokens[low]) / gap
        return [(low, 1 - fraction), (high, fraction)]


class _Graphs(NamedTuple):
    """The graphs that have room for some number of requests, smallest first."""

    sizes: list[tuple[int, int]]  # (tokens, requests)
    num_tokens: Ints  # and a last 0, for a step that fits none
    spare: Ints  # the most tokens beyond one for each request that a graph, or a smaller one, has


class _Observed(NamedTuple):
    """A step that was timed."""

    padded: Load
    miss: float  # the logarithm of its time over the prediction, at a `speed` of 1
    level_shares: tuple[float, float]  # of the prediction: the first level's, and all other drafting's


def _no_curve() -> Curve:
    return Curve([], [])


@dataclass
class CostModel:
    """A tree's first level has a curve of its own, as it is unlike the others for most drafters.

    It has a block drafter's only pass, and none of an EAGLE head's decode passes. Both draft curves
    are by a level's tokens: `topk` for each request that drafts.
    """

    verify: Curve  # with what a draft model does in every step, even if it grows no tree
    first_level: Curve = field(default_factory=_no_curve)
    further_level: Curve = field(default_factory=_no_curve)
    per_request: float = 0.0
    per_key: float = 0.0  # to read one token's KV
    per_pair: float = 0.0  # for one query to attend to one key
    topk: int = 1
    graphs: Sequence[tuple[int, int]] = ()  # (tokens, requests), rising; a step is padded to one
    speed: float = 1.0  # scales all the times above
    error: float = 0.0  # relative, of recent predictions
    _last: _Observed | None = field(default=None, init=False, repr=False, compare=False)
    _by_requests: dict[int, _Graphs] = field(default_factory=dict, init=False, repr=False, compare=False)

    def seconds(self, load: Load) -> float:
        padded = self._padded(load)
        return self.speed * (self._verifying(load, padded) + sum(self._drafting(padded)))

    def with_more_tokens(self, load: Load, more: Ints) -> Seconds:
        """`seconds` with each of `more` tokens added to a load that drafts nothing."""
        num_tokens = load.num_tokens + more
        padded = num_tokens
        if self.graphs:
            graphs = self._graphs_for(load.requests)
            smallest = graphs.spare.searchsorted(num_tokens - load.requests)
            padded = np.maximum(graphs.num_tokens[smallest], num_tokens)
        attention = num_tokens * (load.context * self.per_pair / load.requests)
        fixed = self.per_request * load.requests + load.context * self.per_key
        return self.speed * (self.verify.along(padded) + attention + fixed)

    def level_seconds(self, load: Load) -> tuple[float, float]:
        """What the first level of the load's trees takes, and what each further level does."""
        num_tokens = self._padded(load).drafting * self.topk
        first = self.first_level.at(num_tokens)
        further = self.further_level.at(num_tokens)
        return self.speed * first, self.speed * further

    def catch_up_seconds(self, draft_backlogs: Ints) -> Seconds:
        """Only a draft model that takes a pass for each level can fall behind, so this is one more."""
        seconds = self.speed * self.further_level.along(draft_backlogs)
        return np.where(draft_backlogs > 1, seconds, 0.0)

    def observe(self, load: Load, seconds: float) -> None:
        """Moves the model towards the time that a step really took."""
        padded = self._padded(load)
        first, further = self._drafting(padded)
        unscaled = self._verifying(load, padded) + first + further
        relative_error = abs(self.speed * unscaled - seconds) / seconds
        self.error += _ERROR_RATE * (relative_error - self.error)

        step = _Observed(padded, math.log(seconds / unscaled), (first / unscaled, further / unscaled))
        miss = _clip(step.miss - math.log(self.speed))
        self.speed *= math.exp(_SPEED_RATE * miss)
        if self._last and self._last.padded.requests == load.requests:
            self._contrast(step, self._last)
        else:
            self.verify.stretch(padded.num_tokens, _SHAPE_RATE * miss)
        self._last = step

    def _contrast(self, step: _Observed, last: _Observed) -> None:
        """Two steps of one batch ran at about one speed, so their ratio tests the parts in which they differ.

        A step alone cannot: `speed` would hide any error in what drafting and verifying add.
        """
        change = _CONTRAST_RATE * _clip(step.miss - last.miss)
        if step.padded.num_tokens != last.padded.num_tokens:
            self.verify.stretch(step.padded.num_tokens, change)
            self.verify.stretch(last.padded.num_tokens, -change)
        if (step.padded.drafting, step.padded.depth) == (last.padded.drafting, last.padded.depth):
            return
        level_tokens = max(step.padded.drafting, last.padded.drafting) * self.topk
        curves = self.first_level, self.further_level
        for curve, share, last_share in zip(curves, step.level_shares, last.level_shares, strict=True):
            more = share - last_share
            curve.stretch(level_tokens, change * more / (more**2 + _SMALL_SHARE**2))

    def _verifying(self, load: Load, padded: Load) -> float:
        overhead = self.per_request * load.requests
        attention = load.context * (self.per_key + self.per_pair * load.num_tokens / load.requests)
        return self.verify.at(padded.num_tokens) + overhead + attention

    def _drafting(self, padded: Load) -> tuple[float, float]:
        """The time of the first level, and of all other drafting."""
        if not padded.drafting:
            return 0.0, 0.0
        num_tokens = padded.drafting * self.topk
        further = (padded.depth - 1) * self.further_level.at(num_tokens)
        catching_up = self.further_level.at(padded.draft_backlog)
        return self.first_level.at(num_tokens), further + catching_up

    def _padded(self, load: Load) -> Load:
        """As its graph runs it. If one request drafts, all of the graph's do."""
        if not self.graphs:
            return load
        graphs = self._graphs_for(load.requests)
        smallest = graphs.spare.searchsorted(load.num_tokens - load.requests)
        if smallest == len(graphs.sizes):
            return load
        num_tokens, requests = graphs.sizes[smallest]
        drafting = requests if load.drafting else 0
        return load._replace(num_tokens=num_tokens, drafting=drafting)

    def _graphs_for(self, requests: int) -> _Graphs:
        if requests not in self._by_requests:
            large_enough = [graph for graph in self.graphs if graph[1] >= requests]
            num_tokens, batch_sizes = np.array(large_enough, np.int64).reshape(-1, 2).T
            spare = np.maximum.accumulate(num_tokens - batch_sizes)
            self._by_requests[requests] = _Graphs(large_enough, np.append(num_tokens, 0), spare)
        return self._by_requests[requests]


def _clip(miss: float) -> float:
    return max(-_OUTLIER, min(miss, _OUTLIER))
