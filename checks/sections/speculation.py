"""The drafters: right tokens, and drafts that are accepted."""

import itertools

from checks import engines
from checks.acceptance import expect_acceptance, expect_same_acceptance
from checks.engines import EAGER, NGRAM, NO_OVERLAP, eagle3
from checks.judge import Judge
from checks.model import made_up
from checks.responses import Response, generate, uneven_requests
from checks.run import Run

ADAPTIVE = "--speculative-adaptive"


def check_eagle3(run: Run) -> None:
    model = made_up(run)
    judge = Judge(run, model)
    flags = f"{eagle3(model.head)} {NO_OVERLAP}"
    requests = uneven_requests(model, 24, seed=0)
    requests += uneven_requests(model, 8, seed=1, logprobs=5)

    eager = engines.serve(run, model, f"{flags} {EAGER}", requests)
    judge.check("eager", eager)
    expect_acceptance(run, "eager", eager)

    with engines.start(run, engines.small_config(run, model, flags)) as engine:
        together = generate(engine, requests)
        alone = generate(engine, uneven_requests(model, 12, seed=2), at_once=1)
        to_sample = uneven_requests(model, 16, seed=3, temperature=0.6, top_p=0.9)
        sampled = generate(engine, to_sample, at_once=5)
    for name, responses in (("graphs", together), ("one at a time", alone), ("sampled", sampled)):
        judge.check(name, responses)
        expect_acceptance(run, name, responses)
    expect_same_acceptance(run, "graphs and eager", together, eager)

    # The budget follows the clock, so only its tokens can be checked.
    adaptive = engines.serve(run, model, f"{eagle3(model.head)} {ADAPTIVE}", requests)
    judge.check("under the budget", adaptive)


def check_ngram(run: Run) -> None:
    model = made_up(run)
    judge = Judge(run, model)
    requests = uneven_requests(model, 16, seed=0, logprobs=5)
    # Text of two tokens, in an order that the noise decides.
    # Trees branch, and any branch may be the one accepted.
    two_tokens = {"bias_tokens": (5, 9), "bias_values": (40.0, 40.0)}
    branching = uneven_requests(model, 24, seed=1, temperature=2.0, logprobs=5, **two_tokens)

    with engines.start(run, engines.small_config(run, model, NGRAM)) as engine:
        first = generate(engine, requests)
        again = generate(engine, requests)
        branched = generate(engine, branching, at_once=8)
    judge.check("new text", first)
    judge.check("repeated text", again)
    repeated = [_while_equal(ours, theirs) for ours, theirs in zip(again, first, strict=True)]
    expect_acceptance(run, "repeated text", repeated, least=2.0)
    judge.check("branching text", branched)
    expect_acceptance(run, "branching text", branched, least=1.5)

    fused = engines.serve(run, model, eagle3(model.head, "EAGLE3,NGRAM"), requests)
    judge.check("with EAGLE-3", fused)
    expect_acceptance(run, "with EAGLE-3", fused)
    judge.check("under the budget", engines.serve(run, model, f"{NGRAM} {ADAPTIVE}", branching))


def _while_equal(response: Response, earlier: Response) -> Response:
    """The steps of `response` until a near-tie takes it off the earlier text that it copies."""
    steps = []
    tokens = iter(earlier.tokens)
    for step in response.steps:
        steps.append(step)
        if step != tuple(itertools.islice(tokens, len(step))):
            break
    return Response(response.request, [*steps, ()])  # the last step is not counted
