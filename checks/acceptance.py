"""A fault in speculation leaves the text right, and shows only as rejected draft tokens."""

import statistics
from collections.abc import Sequence

from checks.responses import Response
from checks.run import Run

# The made-up head has an acceptance length of about 2.5, and 2.3 when sampling.
# With its KV, hidden states or positions wrong, it stays under 1.5.
EAGLE3_LEAST = 1.8
# Runs that have parted at near-ties are different samples of one distribution.
# This is several standard errors.
_SPREAD = 0.15


def acceptance_length(responses: Sequence[Response]) -> float:
    """The mean tokens in a decode step, without each response's last, which is cut short."""
    return _mean_length([step for response in responses for step in response.steps[1:-1]])


def expect_acceptance(
    run: Run,
    name: str,
    responses: Sequence[Response],
    least: float = EAGLE3_LEAST,
) -> None:
    length = acceptance_length(responses)
    claim = f"{name}: the acceptance length is {length:.2f}, and must be {least:g} or more"
    run.expect(length >= least, claim)


def expect_first_drafts(run: Run, name: str, responses: Sequence[Response]) -> None:
    """After a KV transfer, the first tree grows from the hidden state that came with the pages."""
    length = _mean_length([response.steps[1] for response in responses])
    least = 1.5  # one step of each response is a small sample
    claim = f"{name}: the first decode step gives {length:.2f} tokens, and must give {least:g}"
    run.expect(length >= least, claim)


def expect_same_acceptance(
    run: Run,
    name: str,
    responses: Sequence[Response],
    others: Sequence[Response],
) -> None:
    ours = acceptance_length(responses)
    theirs = acceptance_length(others)
    claim = f"{name}: acceptance lengths of {ours:.2f} and {theirs:.2f} must be within {_SPREAD:.0%}"
    run.expect(abs(ours / theirs - 1) <= _SPREAD, claim)


def _mean_length(steps: Sequence[Sequence[int]]) -> float:
    return statistics.fmean(map(len, steps))
