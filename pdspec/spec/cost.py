"""How long a step takes. Measured at start-up on the batches of shapes.py, and refitted from live steps."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdspec.core.step import Ints

Seconds = NDArray[np.float64]

_SPEED_RATE = 0.15  # how fast the whole model follows the machine, which changes with its other load
_SHAPE_RATE = 0.02  # and how fast one part of it follows its own errors
_OUTLIER = 0.3  # a step that something else interrupted counts as at most this far off


class Load(NamedTuple):
    """What a step's time depends on."""

    requests: int
    rows: int
    context: int = 0  # the requests' lengths, summed
    draft_rows: int = 0  # in each pass of the draft model
    depth: int = 0  # its passes
    lag: int = 0  # rows that it first catches up on


@dataclass
class Curve:
    """Seconds by rows: straight between measured points, and in proportion beyond the last."""

    rows: list[int]
    seconds: list[float]

    def at(self, rows: int) -> float:
        if not rows or not self.rows:
            return 0.0
        if rows > self.rows[-1]:
            return self.seconds[-1] * rows / self.rows[-1]
        return sum(self.seconds[point] * weight for point, weight in self._around(rows))

    def along(self, rows: Ints) -> Seconds:
        """`at`, for many counts above 0."""
        if not self.rows:
            return np.zeros(len(rows))
        seconds: Seconds = np.interp(rows, self.rows, self.seconds) * np.maximum(rows / self.rows[-1], 1)
        return seconds

    def stretch(self, rows: int, by: float) -> None:
        for point, weight in self._around(min(rows, self.rows[-1])) if rows and self.rows else ():
            self.seconds[point] *= math.exp(by * weight)
        # Twice the rows never take more than twice as long. A point that was timed too high would otherwise stay so,
        # as the budget would never go there.
        for point in range(1, len(self.rows)):
            if self.rows[point] == 2 * self.rows[point - 1]:
                self.seconds[point] = min(self.seconds[point], 2 * self.seconds[point - 1])

    def _around(self, rows: int) -> list[tuple[int, float]]:
        if not (high := bisect.bisect_left(self.rows, rows)):
            return [(0, 1.0)]
        along = (rows - self.rows[high - 1]) / (self.rows[high] - self.rows[high - 1])
        return [(high - 1, 1 - along), (high, along)]


@dataclass
class CostModel:
    verify: Curve
    draft: Curve = field(default_factory=lambda: Curve([], []))
    per_request: float = 0.0
    per_key: float = 0.0  # to read one token's KV
    per_pair: float = 0.0  # for one row to attend to one key
    graphs: Sequence[tuple[int, int]] = ()  # (rows, requests), rising: a step costs what its graph does
    speed: float = 1.0  # scales all the above
    error: float = 0.0
    _fitting: dict[int, "_Graphs"] = field(default_factory=dict, init=False, repr=False, compare=False)

    def seconds(self, load: Load) -> float:
        rows = self._padded(load)
        attention = load.context * (self.per_key + self.per_pair * load.rows / load.requests)
        return self.speed * (self.verify.at(rows) + self.per_request * load.requests + attention + self._drafting(load))

    def with_more_rows(self, load: Load, most: int) -> Seconds:
        """`seconds` with 1, 2, ... `most` rows added to the load."""
        rows = np.arange(load.rows + 1, load.rows + most + 1)
        padded = rows
        if self.graphs:
            graphs = self._graphs_for(load.requests)
            graph_rows = graphs.rows[graphs.spare.searchsorted(rows - load.requests)]
            padded = np.maximum(graph_rows, rows)
        fixed = self.per_request * load.requests + load.context * self.per_key + self._drafting(load)
        return self.speed * (self.verify.along(padded) + rows * (load.context * self.per_pair / load.requests) + fixed)

    def observe(self, load: Load, seconds: float) -> None:
        predicted = self.seconds(load)
        self.error += 0.05 * (abs(predicted - seconds) / seconds - self.error)
        miss = max(-_OUTLIER, min(math.log(seconds / predicted), _OUTLIER))
        drafting = self.speed * self._drafting(load) / predicted
        self.speed *= math.exp(_SPEED_RATE * miss)
        self.verify.stretch(self._padded(load), _SHAPE_RATE * miss * (1 - drafting))
        self.draft.stretch(load.draft_rows, _SHAPE_RATE * miss * drafting)

    def _drafting(self, load: Load) -> float:
        return load.depth * self.draft.at(load.draft_rows) + self.draft.at(load.lag)

    def _padded(self, load: Load) -> int:
        if not self.graphs:
            return load.rows
        graphs = self._graphs_for(load.requests)
        return max(int(graphs.rows[graphs.spare.searchsorted(load.rows - load.requests)]), load.rows)

    def _graphs_for(self, requests: int) -> "_Graphs":
        if requests not in self._fitting:
            sizes = np.array([size for size in self.graphs if size[1] >= requests], np.int64).reshape(-1, 2)
            spare = np.maximum.accumulate(sizes[:, 0] - sizes[:, 1])
            self._fitting[requests] = _Graphs(np.append(sizes[:, 0], 0), spare)
        return self._fitting[requests]


class _Graphs(NamedTuple):
    """Those that have room for some number of requests, smallest first."""

    rows: Ints  # and a last 0, for a step that fits none
    spare: Ints  # the most rows beyond one for each request that a graph, or a smaller one, has
