"""Decides whether responses are right, up to rounding.

Two correct runs in bf16 diverge at the first near-tie, so they cannot be compared token by token.
Instead the oracle reads each response in float32, and every token must be one that the sampler
could have drawn from logits within a tolerance of the oracle's. The tolerance is measured: it is a
multiple of the oracle's own error in bf16.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from checks.model import Model, device_of
from checks.oracle import Oracle
from checks.responses import Response
from checks.run import Run
from pdspec.core.request import Sampling
from pdspec.kernels.reference.sampler import gumbel

_TIE_FACTOR = 2  # times the oracle's largest error: each of two logits may be off by that much
_LOGPROB_FACTOR = 3  # times its root-mean-square error

# From a response's tokens to bool [tokens, vocabulary]: what the grammar allowed at each.
GrammarMasks = Callable[[Sequence[int]], Tensor]


class _Reference(NamedTuple):
    """The oracle's view of one response."""

    logits: Tensor  # float32 [echoed and output tokens, vocabulary]
    rms_error: float  # this and the next are of the oracle's own logits in bf16
    largest_error: float


class Judge:
    def __init__(self, run: Run, model: Model, grammar_masks: GrammarMasks | None = None) -> None:
        self._run = run
        self._oracle = Oracle(model, device_of(run))
        self._grammar_masks = grammar_masks

    @torch.inference_mode()
    def check(self, name: str, responses: Sequence[Response]) -> None:
        references = [self._reference(response) for response in responses]
        self._check_tokens(name, responses, references)
        self._check_logprobs(name, responses, references)

    def _reference(self, response: Response) -> _Reference:
        request = response.request
        tokens = [*request.tokens, *response.tokens]
        count = len(tokens) - (request.echo_from or request.prompt_len)
        exact = self._oracle.logits(tokens, count, torch.float32)
        error = self._oracle.logits(tokens, count, torch.bfloat16) - exact
        return _Reference(
            logits=exact,
            rms_error=float(error.square().mean().sqrt()),
            largest_error=float(error.abs().max()),
        )

    def _check_tokens(
        self,
        name: str,
        responses: Sequence[Response],
        references: Sequence[_Reference],
    ) -> None:
        tolerance = _TIE_FACTOR * max(reference.largest_error for reference in references)
        problems = []
        for index, response in enumerate(responses):
            logits = references[index].logits
            problem = _wrong_ending(response) or self._wrong_token(response, logits, tolerance)
            if problem:
                prompt_len = response.request.prompt_len
                problems.append(f"request {index}, of {prompt_len} prompt tokens: {problem}")

        num_tokens = sum(len(response.tokens) for response in responses)
        claim = f"{name}: {num_tokens} tokens are the oracle's, or within {tolerance:.2f} of a tie"
        if problems:
            claim += f"; not in {len(problems)} of {len(responses)} responses, as in {problems[0]}"
        self._run.expect(not problems, claim)

    def _check_logprobs(
        self,
        name: str,
        responses: Sequence[Response],
        references: Sequence[_Reference],
    ) -> None:
        typical = math.sqrt(statistics.fmean(each.rms_error**2 for each in references))
        ratios = []
        for response, reference in zip(responses, references, strict=True):
            if response.request.sampling.logprobs >= 0:
                error = _logprob_error(response, reference.logits)
                ratios.append(error / max(reference.rms_error, typical))
        if ratios:
            claim = f"{name}: logprobs err by {max(ratios):.2f} times plain bf16's error, of {_LOGPROB_FACTOR} allowed"
            self._run.expect(all(ratio <= _LOGPROB_FACTOR for ratio in ratios), claim)

    def _wrong_token(self, response: Response, logits: Tensor, tolerance: float) -> str | None:
        sampling = response.request.sampling
        tokens = torch.tensor(response.tokens, device=logits.device)
        logits = _apply_options(response, logits[-len(tokens) :])  # [tokens, vocabulary]
        if sampling.grammar:
            assert self._grammar_masks
            allowed = self._grammar_masks(response.tokens).to(logits.device)
            logits.masked_fill_(~allowed, -torch.inf)

        drawable = rivals = logits
        if sampling.temperature:
            tolerance /= sampling.temperature
            logits = logits / sampling.temperature
            offsets = torch.arange(len(tokens), device=logits.device)
            positions = response.request.prompt_len + offsets
            seeds = torch.full_like(positions, sampling.seed)
            vocabulary = torch.arange(logits.shape[1], device=logits.device)
            noisy = logits + gumbel(seeds, positions, vocabulary)
            # The token must be one that the filters may have kept, and must beat all that they
            # surely kept.
            lowest_floor = _filter_floor(logits, sampling, -tolerance)
            highest_floor = _filter_floor(logits, sampling, tolerance)
            drawable = noisy.masked_fill(logits < lowest_floor, -torch.inf)
            rivals = noisy.masked_fill(logits < highest_floor, -torch.inf)

        own = drawable.gather(1, tokens[:, None])[:, 0]  # [tokens]
        best, expected = rivals.max(1)
        wrong = (own == -torch.inf) | (own < best - tolerance)
        if not wrong.any():
            return None
        at = int(wrong.nonzero()[0])
        gap = best[at] - own[at]
        return f"token {at} is {response.tokens[at]}, which is {gap:.2f} behind {int(expected[at])}"


def _wrong_ending(response: Response) -> str | None:
    sampling = response.request.sampling
    *before, last = response.tokens
    if any(token in sampling.stop_token_ids for token in before):
        return "it goes on past a stop token"
    length = len(response.tokens)
    ended_early = length < sampling.max_new_tokens and last not in sampling.stop_token_ids
    if ended_early or length > sampling.max_new_tokens:
        return f"it has {length} tokens for {sampling.max_new_tokens}"
    return None


def _apply_options(response: Response, logits: Tensor) -> Tensor:
    """[tokens, vocabulary]: after the bias, the penalties and min_tokens."""
    sampling = response.request.sampling
    logits = logits.clone()
    if sampling.bias_tokens:
        biases = torch.tensor(sampling.bias_values, device=logits.device)
        logits[:, list(sampling.bias_tokens)] += biases

    tokens = torch.tensor(response.tokens, device=logits.device)
    drawn = functional.one_hot(tokens, logits.shape[1])
    counts = drawn.cumsum(0) - drawn  # of each token in the output so far
    seen = counts > 0
    seen[:, list(set(response.request.tokens))] = True
    repetition = sampling.repetition_penalty
    penalised = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(seen, penalised, logits)
    logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)

    if sampling.min_new_tokens:
        logits[: sampling.min_new_tokens, list(sampling.stop_token_ids)] = -torch.inf
    return logits


def _filter_floor(logits: Tensor, sampling: Sampling, slack: float) -> Tensor:
    """[tokens, 1]: the least logit that top-k, top-p and min-p keep, if others are off by `slack`.

    A positive `slack` gives the highest floor that rounding could make, and a negative the lowest.
    """
    ordered = logits.sort(1, descending=True).values
    floor = torch.full_like(ordered[:, :1], -torch.inf)
    if sampling.top_k:
        floor = ordered[:, sampling.top_k - 1, None]
    if sampling.top_p < 1:
        weights = ordered.masked_fill(ordered < floor, -torch.inf).double().softmax(1)
        tail = 1 - (weights.cumsum(1) - weights)  # the weight of a token and all below it
        kept = (tail > (1 - sampling.top_p) * math.exp(slack)).sum(1, keepdim=True)
        floor = floor.maximum(ordered.gather(1, (kept - 1).clamp(min=0)))
    if sampling.min_p:
        floor = floor.maximum(ordered[:, :1] + math.log(sampling.min_p))
    return floor + slack


def _logprob_error(response: Response, logits: Tensor) -> float:
    """Root mean square, over each token's logprob and its top logprobs, by token and by rank."""
    request = response.request
    entries = response.token_logprobs
    tokens = [*request.tokens, *response.tokens][-len(logits) :]
    num_top = request.sampling.logprobs
    if len(entries) != len(tokens) or any(len(entry.top_tokens) != num_top for entry in entries):
        return math.inf

    # Both are [tokens, 1 + num_top].
    ids = [[token, *entry.top_tokens] for token, entry in zip(tokens, entries, strict=True)]
    values = [[entry.logprob, *entry.top_logprobs] for entry in entries]
    given = torch.tensor(values, device=logits.device)
    exact = logits.log_softmax(1)
    by_token = given - exact.gather(1, torch.tensor(ids, device=logits.device))
    by_rank = given[:, 1:] - exact.topk(num_top).values
    error = torch.cat([by_token, by_rank], 1).square().mean().sqrt()
    return float(error.nan_to_num(math.inf, math.inf))
