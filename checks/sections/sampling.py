"""Sampling options, side by side in one batch, with and without trees."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from checks import engines
from checks.acceptance import expect_acceptance
from checks.engines import NGRAM, PLAIN, eagle3
from checks.host import require
from checks.judge import Judge
from checks.model import made_up, token_texts
from checks.responses import generate, uneven_requests, with_options
from checks.run import Run

# A few tokens that keep coming back, so that penalties decide between them.
_FEW = {"bias_tokens": tuple(range(0, 48, 4)), "bias_values": (9.0,) * 12}
OPTIONS: dict[str, dict[str, Any]] = {
    "temperature": {"temperature": 1.0},
    "top-k": {"temperature": 2.0, "top_k": 5},
    "top-p": {"temperature": 0.8, "top_p": 0.5},
    "min-p": {"temperature": 1.5, "min_p": 0.3},
    "all filters": {"temperature": 1.2, "top_k": 200, "top_p": 0.9, "min_p": 0.02, "logprobs": 0},
    "repetition penalty": _FEW | {"repetition_penalty": 1.5},
    "frequency and presence penalties": _FEW
    | {
        "frequency_penalty": 1.0,
        "presence_penalty": 2.0,
        "logprobs": 3,
    },
    "min_tokens": {
        "bias_tokens": (7,),
        "bias_values": (40.0,),
        "stop_token_ids": (7,),
        "min_new_tokens": 9,
    },
    "logprobs": {"logprobs": 20},
}

# The grammar takes a character from each class in turn, so another node's mask is wrong.
_CLASSES = ("abcdefghijklm", "0123456789", "nopqrstuvwxyz")
_ROUNDS = 12
_PATTERN = f"({''.join(f'[{each}]' for each in _CLASSES)}){{{_ROUNDS}}}"


def check_options(run: Run) -> None:
    model = made_up(run)
    judge = Judge(run, model)
    each = 3
    groups = {}
    for seed, (name, options) in enumerate(OPTIONS.items()):
        groups[name] = uneven_requests(model, each, seed, **options)
    groups["prompt logprobs"] = [
        dataclasses.replace(request, echo_from=request.prompt_len - 10)
        for request in uneven_requests(model, each, seed=len(OPTIONS), logprobs=2)
    ]
    requests = [request for group in groups.values() for request in group]

    for drafter, flags in (("plain", PLAIN), ("EAGLE-3", eagle3(model.head))):
        responses = engines.serve(run, model, flags, requests)
        for index, name in enumerate(groups):
            judge.check(f"{drafter}, {name}", responses[index * each : (index + 1) * each])


def check_grammar(run: Run) -> None:
    require("llguidance")
    from llguidance import LLMatcher

    model = made_up(run)
    texts = token_texts(model.config.vocab_size)
    judge = Judge(run, model, _Masks(texts))
    options = {
        "grammar": LLMatcher.grammar_from_regex(_PATTERN),
        "stop_token_ids": (model.eos,),
        "temperature": 0.7,
        "max_new_tokens": len(_CLASSES) * _ROUNDS + 1,
    }
    constrained = [with_options(each, **options) for each in uneven_requests(model, 8, seed=0)]
    requests = [*constrained, *uneven_requests(model, 8, seed=1)]

    with engines.start(run, engines.small_config(run, model, NGRAM)) as engine:
        first = generate(engine, requests)
        # The n-gram drafter has now seen text that the grammar allows.
        again = generate(engine, requests)
    judge.check("new text", first)
    judge.check("repeated text", again)
    # The grammar refuses most of the head's draft tokens.
    drafted = engines.serve(run, model, eagle3(model.head), requests)
    judge.check("EAGLE-3", drafted)
    expect_acceptance(run, "EAGLE-3, beside the grammar", drafted[len(constrained) :])

    responses = [each for each in (*first, *again, *drafted) if each.request.sampling.grammar]
    outputs = ["".join(texts[token] for token in response.tokens) for response in responses]
    matches = all(re.fullmatch(f"{_PATTERN}</s>", output) for output in outputs)
    run.expect(matches, f"{len(responses)} responses must match {_PATTERN}")
    deepest = max(len(step) for response in responses for step in response.steps)
    claim = f"a constrained step gave {deepest} tokens, and one must give 3 or more"
    run.expect(deepest >= 3, claim)


class _Masks:
    """What the grammar allows, worked out without llguidance."""

    def __init__(self, texts: list[str]) -> None:
        self._lengths = torch.tensor([len(text) for text in texts])
        phases = range(len(_CLASSES))
        self._fits = [torch.tensor([_fits(text, phase) for text in texts]) for phase in phases]

    def __call__(self, tokens: Sequence[int]) -> Tensor:
        masks = []
        written = 0
        for token in tokens:
            left = len(_CLASSES) * _ROUNDS - written
            mask = self._fits[written % len(_CLASSES)] & (self._lengths <= left)
            mask[-1] = left == 0  # the end token
            masks.append(mask)
            written += int(self._lengths[token])
        return torch.stack(masks)


def _fits(text: str, phase: int) -> bool:
    return all(letter in _CLASSES[place % len(_CLASSES)] for place, letter in enumerate(text, phase))
