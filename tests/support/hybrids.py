"""Small hybrid models with long contexts, and responses that show every bit of their states."""

import dataclasses
import functools

from pdspec.core.request import Request, Sampling
from pdspec.engine import offline
from tests.conformance import cases
from tests.support.client import random_prompt


@functools.cache
def write(name, root, context_length=4096):
    """A conformance case, with room for more tokens."""
    case = cases.CASES[name]
    case = dataclasses.replace(case, options=case.options | {"max_position_embeddings": context_length})
    return cases.write_case(case, root / f"{name}-{context_length}")


def request_of(prompt, num_tokens, temperature=100.0, **options):
    """So hot that a random draft is accepted. The tokens then say little, so it asks for logprobs, which are raw."""
    if isinstance(prompt, int):
        prompt = random_prompt(prompt)
    return Request(tuple(prompt), len(prompt), Sampling(num_tokens, temperature, logprobs=0, **options))


def responses(engine, requests):
    """For each request, its tokens with their logprobs."""
    found = [[] for _ in requests]
    for event in offline.generate(engine, ((str(index), request) for index, request in enumerate(requests))):
        found[int(event.id)] += zip(event.tokens, (each.logprob for each in event.token_logprobs), strict=True)
    while engine.turn():
        pass
    assert engine.stats.held_pages == 0
    return found


def from_http(response):
    """The same, of a response of /generate."""
    return [(token, logprob) for logprob, token, _ in response["meta_info"]["output_token_logprobs"]]
