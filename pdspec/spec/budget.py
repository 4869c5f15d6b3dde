"""How much to speculate: which draft tokens the next step verifies, and how deep to draft after it.

Both choices weigh tokens against time at one rate: the tokens a second that decoding has lately
achieved. A draft token, or a level of drafting, is taken when the tokens expected of it are worth
more than its time.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pdspec.core.step import Flags, Floats, Ints
from pdspec.spec.cost import CostModel, Load, Seconds

_MIN_ACCEPT_PROB = 0.02  # a draft token with less is not even weighed
_ACCEPTANCE_SAMPLES = 32  # trees remembered
_SAMPLE_EVERY = 6  # steps, at the most often
_SAMPLE_SHARE = 0.01  # of the tokens, that may be lost by growing sampled trees deeper than pays
_LOSING = 0.95  # a speed-up under which the samples must be out of date
_PROBE_SHARE = 0.005  # of the time, for checking on a draft model that has been found not to pay
_PROBE_STEPS = 4  # that a probe can pay for before it starts, if it must first catch up
_PAUSE_EVERY = 8  # steps, at the most often
_PAUSE_SHARE = 0.005  # of the time, that may be lost by pausing a draft model that pays, to see what it costs
# What trees add to the host's work, which a step's measured time leaves out.
# It is so many seconds, or this share of their requests' part of the step if that is more.
_HOST_SECONDS = 2e-4
_HOST_SHARE = 0.05
_FORECAST_LASTS = 16  # plain steps of one batch size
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


class _Choice(NamedTuple):
    """What the samples say of one batch."""

    depth: int  # the best one; 0 while the draft model does not pay
    full_depth_pays: bool = True
    saved_per_token: float = 0.0  # seconds, by drafting to the best depth
    sample_every: float = _SAMPLE_EVERY
    pause_every: float = math.inf


class Budget:
    """In its methods, `plain` is the load of the same batch without speculation."""

    def __init__(self, costs: CostModel, depths: Sequence[int] = (), overlap: bool = False) -> None:
        """`depths` are those, above 0, that a draft model can be run to. `overlap` hides the host's time."""
        self.costs = costs
        self.depths = sorted(depths)
        self.forecast = StepForecast()
        # Whether the next step's trees, then of full depth, should be given to `add_acceptance_samples`.
        self.sampling_acceptance = False
        # [trees, 1 + depths, nodes]: the tokens expected of a tree at each depth, as it is cut to each size.
        self._samples: Floats = np.zeros((0, 0, 0), np.float32)
        self._overlap = overlap
        self._speedups: defaultdict[int, _Speedup] = defaultdict(_Speedup)
        self._choice = _Choice(self.depths[-1] if depths else 0)
        self._weighed: tuple[int, int] | None = None  # the requests that it was made for, and how many could draft
        self._size_class = 0  # of the latest batch
        self._plain_requests = 0  # of the forecast, if it is for a step with only a token for each
        self._since_forecast = 0  # steps
        self._since_sample = 0
        self._since_pause = 0
        self._drafting_seconds = 0.0  # in the latest step
        self._probed: tuple[Load, int] | None = None  # the latest probe's step, and how many requests drafted
        self._probe_credit = 0.0  # seconds
        self._probe_price = 0.0  # the credit at which the next probe may start

    @property
    def drafting(self) -> bool:
        """Whether the draft model should read new prompts."""
        return bool(self._choice.depth)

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

        if accept_probs.size and np.count_nonzero(is_candidate := accept_probs > _MIN_ACCEPT_PROB):
            owners = is_candidate.nonzero()[0]  # [candidates]: the request of each
            candidates = accept_probs[is_candidate]
            order = np.argsort(-candidates, kind="stable")
            # Entry n of these is for verifying the n + 1 likeliest candidates of the batch.
            expected = candidates[order].cumsum()
            seconds = self.costs.with_more_tokens(without_drafts, np.arange(1, len(order) + 1))
            trees = np.count_nonzero(is_candidate[:, 0])
            extra_seconds = np.maximum(seconds - base_seconds, 0) + self._host_seconds(base_seconds, trees / requests)
            rate = self._tokens_per_second(plain)
            net_gain = expected - rate * extra_seconds
            best = int(net_gain.argmax())
            if net_gain[best] > 0:
                num_draft_tokens = np.bincount(owners[order[: best + 1]], minlength=requests)
                accepted = float(expected[best])
                added_seconds = float(extra_seconds[best])
                saved_seconds = accepted / rate - added_seconds

        self.forecast = StepForecast(base_seconds + added_seconds, accepted, saved_seconds)
        self._plain_requests = 0 if accepted or num_prompt_tokens else requests
        self._since_forecast = 0
        if not num_prompt_tokens:
            self._track_speedup(requests, accepted, (added_seconds + self._drafting_seconds) / base_seconds)
        return num_draft_tokens

    def repeats_plain_step(self, requests: int) -> bool:
        """For a decode step with no trees: whether the last forecast still holds. If not, call `allocate`."""
        self._since_forecast += 1
        if requests != self._plain_requests or self._drafting_seconds or self._since_forecast > _FORECAST_LASTS:
            return False
        self._track_speedup(requests, 0.0, 0.0)
        return True

    def rests(self, requests: int) -> bool:
        """Whether the draft model sits out the next step, whatever it holds. If not, call `choose_depth`."""
        if self._probe_credit >= self._probe_price or _size_class(requests) != self._size_class:
            return False
        if not self._weighed:  # new samples have come
            return False
        self.sampling_acceptance = False
        self._probe_credit += _PROBE_SHARE * self.forecast.seconds
        return True

    def choose_depth(
        self, plain: Load, draft_backlogs: Ints, tokens_left: Ints, full_or_none: bool = False
    ) -> tuple[int, Flags]:
        """The depth to draft to, and which of the requests that can draft do so.

        `tokens_left` is what each may yet generate. `full_or_none` is for a step that has no graphs of other depths.
        """
        able = len(draft_backlogs)
        deepest = self.depths[-1]
        self._size_class = _size_class(plain.requests)
        if len(self._samples) < _ACCEPTANCE_SAMPLES:  # too few to choose by
            self.sampling_acceptance = True
            self._drafting_seconds = self._tree_seconds(plain, able, deepest)
            return deepest, np.ones(able, bool)

        if self._weighed != (plain.requests, able):
            self._choice = self._weigh_depths(plain, able)
            self._weighed = plain.requests, able
        choice = self._choice
        if not choice.depth:
            self._drafting_seconds = 0.0
            return deepest, self._probe(plain, draft_backlogs)
        self._probed = None
        self._probe_credit = 0.0
        self._probe_price = 0.0

        self._since_pause += 1
        if self._since_pause > choice.pause_every:  # only steps that differ can refit the costs
            self._since_pause = 0
            self.sampling_acceptance = False
            return deepest, np.zeros(able, bool)

        depth = choice.depth
        if full_or_none:
            depth = deepest if choice.full_depth_pays else 0
        self._drafting_seconds = self._tree_seconds(plain, able, depth)
        self.sampling_acceptance = self._sample_is_due(plain)
        if self.sampling_acceptance:
            depth = deepest  # or the budget could never learn that a deeper tree pays
        if not depth:
            return deepest, np.zeros(able, bool)
        if not np.count_nonzero(draft_backlogs):
            return depth, np.ones(able, bool)
        savings = choice.saved_per_token * np.minimum(tokens_left, _HORIZON)
        return depth, self.costs.catch_up_seconds(draft_backlogs) <= savings

    def add_acceptance_samples(self, accept_probs: Floats) -> None:
        """[trees, 1 + depths, draft tokens]: each tree without the draft model, and then at each of `depths`."""
        trees, depths, num_draft_tokens = accept_probs.shape
        expected = np.zeros((trees, depths, 1 + num_draft_tokens), np.float32)
        expected[:, :, 1:] = accept_probs.cumsum(2)
        earlier = self._samples if len(self._samples) else expected[:0]
        self._samples = np.concatenate([earlier, expected])[-_ACCEPTANCE_SAMPLES:]
        self._weighed = None
        if self._probed:  # a probe that pays for itself goes on, until drafting resumes
            plain, drafting = self._probed
            self._probe_credit += max(float(self._saved_seconds(expected, plain, drafting)[-1]), 0)

    def _speedup(self, requests: int) -> _Speedup:
        return self._speedups[_size_class(requests)]

    def _track_speedup(self, requests: int, accepted: float, added_share: float) -> None:
        speedup = self._speedup(requests)
        speedup.tokens += _SMOOTHING * (1 + accepted / requests - speedup.tokens)
        speedup.time += _SMOOTHING * (1 + added_share - speedup.time)

    def _tokens_per_second(self, plain: Load) -> float:
        speedup = self._speedup(plain.requests)
        return plain.requests * max(speedup.tokens / speedup.time, 1) / self.costs.seconds(plain)

    def _host_seconds(self, step_seconds: float, share_with_trees: float) -> float:
        if self._overlap:
            return 0.0
        return max(_HOST_SECONDS, _HOST_SHARE * share_with_trees * step_seconds)

    def _sample_is_due(self, plain: Load) -> bool:
        speedup = self._speedup(plain.requests)
        self._since_sample += 1
        if self._since_sample < self._choice.sample_every and speedup.tokens >= _LOSING * speedup.time:
            return False
        self._since_sample = 0
        return True

    def _saved_seconds(self, samples: Floats, plain: Load, drafting: int) -> Seconds:
        """[depths]: what a step saves by the draft model, if `drafting` requests have trees like these.

        Each tree is cut to its best size. That is net of verifying, but not of drafting.
        """
        sizes = np.arange(samples.shape[2])
        seconds = self.costs.with_more_tokens(plain, drafting * sizes)
        seconds = np.maximum(seconds, seconds[0])
        worth = samples * (drafting / self._tokens_per_second(plain))
        saved = (worth - seconds).max(2).sum(0) / len(samples)
        by_model: Seconds = saved[1:] - saved[0]
        return by_model

    def _weigh_depths(self, plain: Load, able: int) -> _Choice:
        """Settles on the depth whose samples save the most time, net of drafting and verifying."""
        saved = self._saved_seconds(self._samples, plain, able).tolist()
        first, further = self.costs.level_seconds(plain._replace(drafting=able))
        plain_seconds = self.costs.seconds(plain)
        fixed = first + self._host_seconds(plain_seconds, able / plain.requests)
        gains = {0: 0.0}
        for depth, seconds in zip(self.depths, saved, strict=True):
            gains[depth] = seconds - fixed - (depth - 1) * further
        best = max(gains, key=gains.__getitem__)
        at_full_depth = gains[self.depths[-1]]

        speedup = self._speedup(plain.requests)
        step_seconds = speedup.time * plain_seconds
        return _Choice(
            depth=best,
            full_depth_pays=at_full_depth > 0,
            saved_per_token=gains[best] / (able * speedup.tokens),
            sample_every=max((gains[best] - at_full_depth) / (_SAMPLE_SHARE * step_seconds), _SAMPLE_EVERY),
            pause_every=max(gains[best] / (_PAUSE_SHARE * step_seconds), _PAUSE_EVERY),
        )

    def _probe(self, plain: Load, draft_backlogs: Ints) -> Flags:
        """Now and then a step drafts all the same, as the text may have become easier to predict.

        Every request whose draft KV is level takes part: a graph drafts for all of its requests
        anyway, and elsewhere they share a pass. If none is, the one that is least behind catches up.
        """
        drafting = draft_backlogs <= 1
        catch_up_seconds = 0.0
        if not np.count_nonzero(drafting):
            drafting[draft_backlogs.argmin()] = True
            catch_up_seconds = float(self.costs.catch_up_seconds(draft_backlogs[drafting])[0])
        count = int(np.count_nonzero(drafting))
        tree_seconds = self._tree_seconds(plain, count, self.depths[-1])
        host_seconds = self._host_seconds(self.forecast.seconds, count / plain.requests)
        tree_seconds += 2 * host_seconds  # one step grows the trees, and one verifies them
        probe_seconds = catch_up_seconds + tree_seconds
        self._probe_price = probe_seconds
        if catch_up_seconds:
            self._probe_price += _PROBE_STEPS * tree_seconds

        self._probe_credit += _PROBE_SHARE * self.forecast.seconds
        self.sampling_acceptance = self._probe_credit >= self._probe_price
        if not self.sampling_acceptance:
            return np.zeros(len(drafting), bool)
        self._probe_credit -= probe_seconds
        self._probe_price = tree_seconds
        self._probed = plain, count
        return drafting

    def _tree_seconds(self, plain: Load, drafting: int, depth: int) -> float:
        if not depth:
            return 0.0
        first, further = self.costs.level_seconds(plain._replace(drafting=drafting))
        return first + (depth - 1) * further


def _size_class(requests: int) -> int:
    """One for each half doubling of the batch, as a gain at one size says little of another."""
    return round(2 * math.log2(requests))
