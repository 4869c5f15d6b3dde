"""Requests for the made-up model, and what an engine answers."""

import dataclasses
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from checks.model import Model
from pdspec.core import messages as m
from pdspec.core.request import Request, Sampling, Score
from pdspec.engine import offline
from pdspec.engine.engine import Engine

_SHORTEST = 40  # the made-up head lacks each row's own key, which matters in a shorter context


@dataclass
class Answer:
    request: Request
    steps: list[tuple[int, ...]] = field(default_factory=list)  # the tokens that each step committed
    scores: list[Score] = field(default_factory=list)  # of the echoed prompt, then of the answer

    @property
    def tokens(self) -> list[int]:
        return [token for step in self.steps for token in step]

    def add(self, event: m.Tokens) -> None:
        self.steps.append(tuple(event.tokens))
        self.scores += [*event.echoed, *event.scores]


def random_request(vocab_size: int, length: int, seed: int, sampling: Sampling) -> Request:
    prompt = random.Random(seed).choices(range(vocab_size - 1), k=length)
    return Request(tuple(prompt), length, sampling)


def uneven_requests(model: Model, count: int, seed: int, **options: Any) -> list[Request]:
    """Greedy, unless `options` say otherwise. Most prompts are short, since there one wrong key shows most."""
    generator = random.Random(seed)
    sizes = model.sizes
    requests = []
    for _ in range(count):
        length = _SHORTEST + int((sizes.prompt - _SHORTEST) * generator.random() ** 3)
        tokens = generator.randint(sizes.answer // 2, sizes.answer)
        own_seed = generator.randrange(-(2**63), 2**63)
        sampling = Sampling(tokens, seed=own_seed, **options)
        requests.append(random_request(model.config.vocab_size, length, own_seed, sampling))
    return requests


def with_options(request: Request, **options: Any) -> Request:
    return dataclasses.replace(request, sampling=dataclasses.replace(request.sampling, **options))


def generate(engine: Engine, requests: Sequence[Request], at_once: int = 256) -> list[Answer]:
    # An id is never used twice on one engine.
    batch = random.getrandbits(64)
    answers = {f"{batch:x}-{index}": Answer(request) for index, request in enumerate(requests)}
    for event in offline.generate(engine, ((id, answer.request) for id, answer in answers.items()), at_once):
        answers[event.id].add(event)
    while engine.turn():  # with overlap, a step is still in flight
        pass
    return list(answers.values())
