"""Requests for the made-up model, and an engine's responses."""

import dataclasses
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from checks.model import Model
from pdspec.core import messages as m
from pdspec.core.request import Logprob, Request, Sampling
from pdspec.engine import offline
from pdspec.engine.engine import Engine

# The made-up head lacks each token's own key, which matters in a shorter context.
_SHORTEST_PROMPT = 40


@dataclass
class Response:
    request: Request
    # The tokens that each step committed.
    steps: list[tuple[int, ...]] = field(default_factory=list)
    # Of the echoed prompt, and then of the output.
    token_logprobs: list[Logprob] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return [token for step in self.steps for token in step]

    def add(self, event: m.Tokens) -> None:
        self.steps.append(tuple(event.tokens))
        self.token_logprobs += [*event.echoed, *event.token_logprobs]


def random_request(vocab_size: int, length: int, seed: int, sampling: Sampling) -> Request:
    prompt = random.Random(seed).choices(range(vocab_size - 1), k=length)
    return Request(tuple(prompt), length, sampling)


def uneven_requests(model: Model, count: int, seed: int, **options: Any) -> list[Request]:
    """Greedy, unless `options` say otherwise.

    Most prompts are short, since one wrong key shows most in a short context.
    """
    generator = random.Random(seed)
    sizes = model.sizes
    spread = sizes.prompt - _SHORTEST_PROMPT
    requests = []
    for _ in range(count):
        length = _SHORTEST_PROMPT + int(spread * generator.random() ** 3)
        tokens = generator.randint(sizes.output // 2, sizes.output)
        own_seed = generator.randrange(-(2**63), 2**63)
        sampling = Sampling(tokens, seed=own_seed, **options)
        requests.append(random_request(model.config.vocab_size, length, own_seed, sampling))
    return requests


def with_options(request: Request, **options: Any) -> Request:
    sampling = dataclasses.replace(request.sampling, **options)
    return dataclasses.replace(request, sampling=sampling)


def generate(engine: Engine, requests: Sequence[Request], at_once: int = 256) -> list[Response]:
    # An id is never used twice on one engine.
    prefix = random.getrandbits(64)
    by_id = {f"{prefix:x}-{index}": request for index, request in enumerate(requests)}
    responses = {id: Response(request) for id, request in by_id.items()}
    for event in offline.generate(engine, by_id.items(), at_once):
        responses[event.id].add(event)
    while engine.turn():  # with overlap, a step is still pending
        pass
    return list(responses.values())
