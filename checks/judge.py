"""Decides whether answers are right, up to rounding.

Two correct runs in bf16 part ways at the first near-tie, so they cannot be compared token by token. Instead the oracle
reads each answer in float32, and every token must be one that the sampler could have drawn from logits within a
tolerance of the oracle's. The tolerance is measured: it is a multiple of the oracle's own error in bf16.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from checks.model import Model, device_of
from checks.oracle import Oracle
from checks.responses import Answer
from checks.run import Run
from pdspec.core.request import Sampling
from pdspec.kernels.reference.sampler import gumbel

_TIE_FACTOR = 2  # times the oracle's largest error: each of two logits may be off by that much
_LOGPROB_FACTOR = 3  # times its root-mean-square error

GrammarMasks = Callable[[Sequence[int]], Tensor]  # for an answer's tokens, bool [tokens, vocabulary]: what was allowed


class Judge:
    def __init__(self, run: Run, model: Model, grammar_masks: GrammarMasks | None = None) -> None:
        self._run = run
        self._oracle = Oracle(model, device_of(run))
        self._grammar_masks = grammar_masks

    @torch.inference_mode()
    def check(self, name: str, answers: Sequence[Answer]) -> None:
        exact, errors, largest = self._read(answers)
        tolerance = _TIE_FACTOR * largest
        typical = math.sqrt(sum(error**2 for error in errors) / len(errors))

        problems = []
        ratios = []
        for index, (answer, logits, error) in enumerate(zip(answers, exact, errors, strict=True)):
            if problem := _wrong_ending(answer) or self._wrong_token(answer, logits, tolerance):
                problems.append(f"request {index}, of {answer.request.prompt_len} prompt tokens: {problem}")
            if answer.request.sampling.logprobs >= 0:
                ratios.append(_logprob_error(answer, logits) / max(error, typical))

        tokens = sum(len(answer.tokens) for answer in answers)
        claim = f"{name}: {tokens} tokens are the oracle's, or within {tolerance:.2f} of a tie"
        if problems:
            claim += f"; not in {len(problems)} of {len(answers)} answers, as in {problems[0]}"
        self._run.expect(not problems, claim)
        if ratios:
            claim = f"{name}: logprobs err by {max(ratios):.2f} times plain bf16's error, of {_LOGPROB_FACTOR} allowed"
            self._run.expect(all(ratio <= _LOGPROB_FACTOR for ratio in ratios), claim)

    def _read(self, answers: Sequence[Answer]) -> tuple[list[Tensor], list[float], float]:
        """Each answer's float32 logits and bf16's root-mean-square error in them, and its largest error in any."""
        exact = []
        errors = []
        largest = 0.0
        for answer in answers:
            request = answer.request
            tokens = [*request.tokens, *answer.tokens]
            count = len(tokens) - (request.echo_from or request.prompt_len)
            exact.append(self._oracle.logits(tokens, count, torch.float32))
            difference = self._oracle.logits(tokens, count, torch.bfloat16) - exact[-1]
            errors.append(float(difference.square().mean().sqrt()))
            largest = max(largest, float(difference.abs().max()))
        return exact, errors, largest

    def _wrong_token(self, answer: Answer, logits: Tensor, tolerance: float) -> str | None:
        sampling = answer.request.sampling
        tokens = torch.tensor(answer.tokens, device=logits.device)
        scores = _apply_options(answer, logits[-len(tokens) :])
        if sampling.grammar:
            assert self._grammar_masks
            scores.masked_fill_(~self._grammar_masks(answer.tokens).to(logits.device), -torch.inf)

        drawable = rivals = scores
        if sampling.temperature:
            tolerance /= sampling.temperature
            scores = scores / sampling.temperature
            positions = answer.request.prompt_len + torch.arange(len(tokens), device=logits.device)
            vocabulary = torch.arange(logits.shape[1], device=logits.device)
            noisy = scores + gumbel(torch.full_like(positions, sampling.seed), positions, vocabulary)
            # The token must be one that the filters may have kept, and must beat all that they surely kept.
            drawable = noisy.masked_fill(scores < _filter_floor(scores, sampling, -tolerance), -torch.inf)
            rivals = noisy.masked_fill(scores < _filter_floor(scores, sampling, tolerance), -torch.inf)

        own = drawable.gather(1, tokens[:, None])[:, 0]
        best, expected = rivals.max(1)
        wrong = (own == -torch.inf) | (own < best - tolerance)
        if not wrong.any():
            return None
        at = int(wrong.nonzero()[0])
        return f"token {at} is {answer.tokens[at]}, which is {best[at] - own[at]:.2f} behind {int(expected[at])}"


def _wrong_ending(answer: Answer) -> str | None:
    sampling = answer.request.sampling
    *before, last = answer.tokens
    if any(token in sampling.stop_token_ids for token in before):
        return "it goes on past a stop token"
    length = len(answer.tokens)
    if length > sampling.max_new_tokens or (length < sampling.max_new_tokens and last not in sampling.stop_token_ids):
        return f"it has {length} tokens for {sampling.max_new_tokens}"
    return None


def _apply_options(answer: Answer, logits: Tensor) -> Tensor:
    """[tokens, vocabulary]: after the bias, the penalties and min_tokens."""
    sampling = answer.request.sampling
    scores = logits.clone()
    if sampling.bias_tokens:
        scores[:, list(sampling.bias_tokens)] += torch.tensor(sampling.bias_values, device=logits.device)

    drawn = functional.one_hot(torch.tensor(answer.tokens, device=logits.device), logits.shape[1])
    counts = drawn.cumsum(0) - drawn  # of each token in the answer so far
    seen = counts > 0
    seen[:, list(set(answer.request.tokens))] = True
    repetition = sampling.repetition_penalty
    scores = torch.where(seen, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    scores -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)

    if sampling.min_new_tokens:
        scores[: sampling.min_new_tokens, list(sampling.stop_token_ids)] = -torch.inf
    return scores


def _filter_floor(scores: Tensor, sampling: Sampling, slack: float) -> Tensor:
    """[tokens, 1]: the least score that top-k, top-p and min-p keep, if the others' scores are off by `slack`.

    A positive `slack` gives the highest floor that rounding could make, and a negative one the lowest.
    """
    ordered = scores.sort(1, descending=True).values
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


def _logprob_error(answer: Answer, logits: Tensor) -> float:
    """Root mean square, over each token's logprob, each alternative's, and each alternative's rank."""
    request = answer.request
    tokens = [*request.tokens, *answer.tokens][-len(logits) :]
    wanted = request.sampling.logprobs
    if len(answer.scores) != len(tokens) or any(len(score.top_tokens) != wanted for score in answer.scores):
        return math.inf
    columns = [[token, *score.top_tokens] for token, score in zip(tokens, answer.scores, strict=True)]
    given = torch.tensor([[score.logprob, *score.top_logprobs] for score in answer.scores], device=logits.device)
    logprobs = logits.log_softmax(1)
    by_token = given - logprobs.gather(1, torch.tensor(columns, device=logits.device))
    by_rank = given[:, 1:] - logprobs.topk(wanted).values
    return float(torch.cat([by_token, by_rank], 1).square().mean().sqrt().nan_to_num(math.inf, math.inf))
