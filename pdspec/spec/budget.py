"""How much to speculate: which draft tokens the next step verifies, and how deep to draft after it.

Both choices weigh tokens against time at one rate: the tokens a second that decoding has lately
achieved. A draft token, or a level of drafting, is taken when the tokens expected of it are worth
more than its time.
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

_MIN_ACCEPT_PROB = 0.02  # a draft token with less is not even weighed
_ACCEPTANCE_SAMPLES = 32  # trees remembered for each depth
_SAMPLE_EVERY = 6  # steps
_PROBE_SHARE = 0.01  # of the time, for checking on a draft model that has been found not to pay
_PROBE_STEPS = 4  # that a probe can pay for before it starts
_HORIZON = 128  # the tokens over which catching up must pay for itself
_SMOOTHING = 0.05  # the weight of the latest step in a moving mean


@dataclass(slots=True)
class _Speedup:
    """Moving means of a step's tokens and time, as multiples of a plain decode step's."""

    tokens: float = 1.0
    time: float = 1.0


class StepForecast(NamedTuple):
    """What the budget expects of the step whose draft tokens it has just allocated."""

    seconds: float = 0.0
    accepted_tokens: float = 0.0
    saved_seconds: float = 0.0  # by the accepted tokens, less the time of verifying


class Budget:
    """In its methods, `plain` is the load of the same batch without speculation."""

    def __init__(self, costs: CostModel, depths: Sequence[int] = (), topk: int = 1) -> None:
        """`depths` are those, above 0, that a draft model can be run to."""
        self.costs = costs
        self.forecast = StepForecast()
        # Whether the trees that the next step grows should be given to `add_acceptance_sample`.
        self.sampling_acceptance = False
        self._depths = sorted(depths)
        self._topk = topk
        # By depth. Entry n of a sample is the tokens expected of a tree's first n draft tokens.
        self._samples: dict[int, deque[list[float]]] = {}
        for depth in (0, *depths):
            self._samples[depth] = deque(maxlen=_ACCEPTANCE_SAMPLES)
        self._speedups: defaultdict[int, _Speedup] = defaultdict(_Speedup)
        self._steps = 0
        self._depth = 0  # the best one; 0 while the draft model does not pay
        self._batch_size = 0  # at which that depth was chosen
        self._saved_per_token = 0.0  # seconds, by drafting to that depth
        self._probing = False
        self._probe_credit = 0.0  # seconds

    @property
    def drafting(self) -> bool:
        """Whether the draft model should read new prompts."""
        return bool(self._depth or not self._steps)

    def allocate(self, accept_probs: Floats, context: int, num_prompt_tokens: int = 0) -> Ints:
        """How many draft tokens of each request to verify. Zero is a real choice.

        `accept_probs` is [requests, draft tokens]: in falling order, and then zeros.
        """
        requests = len(accept_probs)
        plain = Load(requests, requests, context)
        without_drafts = Load(requests, requests + num_prompt_tokens, context)
        base_seconds = self.costs.seconds(without_drafts)
        num_draft_tokens = np.zeros(requests, np.int64)
        accepted = 0.0
        added_seconds = 0.0
        saved_seconds = 0.0

        is_candidate = accept_probs > _MIN_ACCEPT_PROB
        owners = is_candidate.nonzero()[0]  # [candidates]: the request of each
        if len(owners):
            candidates = accept_probs[is_candidate]
            order = np.argsort(-candidates, kind="stable")
            # Entry n of these is for verifying the n + 1 likeliest candidates of the batch.
            expected = candidates[order].cumsum()
            seconds = self.costs.with_more_tokens(without_drafts, len(order))
            extra_seconds = np.maximum(seconds - base_seconds, 0)
            rate = self._tokens_per_second(plain)
            net_gain = expected - rate * extra_seconds
            best = int(net_gain.argmax())
            if net_gain[best] > 0:
                num_draft_tokens = np.bincount(owners[order[: best + 1]], minlength=requests)
                accepted = float(expected[best])
                added_seconds = float(extra_seconds[best])
                saved_seconds = accepted / rate - added_seconds

        self.forecast = StepForecast(base_seconds + added_seconds, accepted, saved_seconds)
        if not num_prompt_tokens:
            overhead = added_seconds + self._drafting_seconds(plain, self._depth)
            speedup = self._speedup(plain)
            speedup.tokens += _SMOOTHING * (1 + accepted / requests - speedup.tokens)
            speedup.time += _SMOOTHING * (1 + overhead / base_seconds - speedup.time)
        return num_draft_tokens

    def choose_depth(self, context: int, draft_backlogs: Ints, tokens_left: Ints) -> tuple[int, Flags]:
        """The depth to draft to, and which requests draft. `tokens_left` is what each may yet generate."""
        requests = len(draft_backlogs)
        plain = Load(requests, requests, context)
        deepest = self._depths[-1]
        self._steps += 1
        if len(self._samples[deepest]) < _ACCEPTANCE_SAMPLES:  # too few to choose by
            self.sampling_acceptance = True
            self._depth = deepest
            return deepest, np.ones(requests, bool)

        self.sampling_acceptance = self._steps % _SAMPLE_EVERY == 0
        if self.sampling_acceptance or self._probing or requests != self._batch_size:
            self._weigh_depths(plain)
        if not self._depth:
            return deepest, self._probe(plain, draft_backlogs)

        savings = self._saved_per_token * np.minimum(tokens_left, _HORIZON)
        pays = self._catch_up_seconds(draft_backlogs) <= savings
        if not self.sampling_acceptance:
            return self._depth, pays
        # A sampled tree goes one level further, or the budget could never learn that this pays.
        deeper = (depth for depth in self._depths if depth > self._depth)
        return next(deeper, deepest), pays

    def add_acceptance_sample(self, accept_probs: Mapping[int, list[float]]) -> None:
        """One request's tree as it would have been at each depth; at 0, without the draft model."""
        for depth, samples in self._samples.items():
            if depth in accept_probs:
                samples.append(list(accumulate(accept_probs[depth], initial=0.0)))
        if self._probing:  # a probe that pays for itself goes on, until drafting resumes
            plain = Load(self._batch_size, self._batch_size)
            prices = self._prices(plain)
            with_model = _net_gain(self._samples[self._depths[-1]][-1], prices)
            without_model = _net_gain(self._samples[0][-1], prices)
            self._probe_credit += max(with_model - without_model, 0) / self._tokens_per_second(plain)

    def _speedup(self, plain: Load) -> _Speedup:
        """Kept for each half doubling of the batch, as a gain at one size says little of another."""
        return self._speedups[round(2 * math.log2(plain.requests))]

    def _tokens_per_second(self, plain: Load) -> float:
        speedup = self._speedup(plain)
        return plain.requests * max(speedup.tokens / speedup.time, 1) / self.costs.seconds(plain)

    def _prices(self, plain: Load) -> list[float]:
        """What each request pays, in tokens, if all verify 0, 1, 2... draft tokens."""
        base_seconds = self.costs.seconds(plain)
        request_rate = self._tokens_per_second(plain) / plain.requests
        max_nodes = max(len(sample) for samples in self._samples.values() for sample in samples)
        prices = []
        for nodes in range(1, max_nodes + 1):
            load = plain._replace(num_tokens=plain.num_tokens * nodes)
            prices.append(request_rate * (self.costs.seconds(load) - base_seconds))
        return prices

    def _weigh_depths(self, plain: Load) -> None:
        """Settles on the depth whose samples gain the most tokens, net of drafting and verifying."""
        prices = self._prices(plain)
        rate = self._tokens_per_second(plain)
        gains = {}
        for depth, samples in self._samples.items():
            if samples:
                mean_gain = sum(_net_gain(sample, prices) for sample in samples) / len(samples)
                drafting_price = rate / plain.requests * self._drafting_seconds(plain, depth)
                gains[depth] = mean_gain - drafting_price
        self._batch_size = plain.requests
        self._depth = max(gains, key=gains.__getitem__)
        gain = gains[self._depth] - gains[0]
        self._saved_per_token = gain / (rate * self._speedup(plain).tokens)
        if self._depth:
            self._probing = False

    def _probe(self, plain: Load, draft_backlogs: Ints) -> Flags:
        """Now and then one request drafts all the same, as the text may have become easier to predict."""
        chosen = int(draft_backlogs.argmin())
        tree_seconds = self._drafting_seconds(Load(1, 1), self._depths[-1])
        probe_seconds = float(self._catch_up_seconds(draft_backlogs)[chosen]) + tree_seconds
        credit_needed = probe_seconds
        if not self._probing:
            credit_needed += _PROBE_STEPS * tree_seconds
        self._probe_credit += _PROBE_SHARE * self.costs.seconds(plain)
        self._probing = self._probe_credit >= credit_needed
        self.sampling_acceptance = self._probing

        drafting = np.zeros(len(draft_backlogs), bool)
        if self._probing:
            self._probe_credit -= probe_seconds
            drafting[chosen] = True
        return drafting

    def _drafting_seconds(self, plain: Load, depth: int) -> float:
        return self.costs.speed * depth * self.costs.draft.at(plain.requests * self._topk)

    def _catch_up_seconds(self, draft_backlogs: Ints) -> Seconds:
        seconds = self.costs.speed * self.costs.draft.along(draft_backlogs)
        return np.where(draft_backlogs > 1, seconds, 0.0)


def _net_gain(expected: Sequence[float], prices: Sequence[float]) -> float:
    """Of a tree cut to its best size, given the expected tokens and the price of each size."""
    return max(map(float.__sub__, expected, prices))
