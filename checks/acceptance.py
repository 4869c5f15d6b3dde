"""A fault in speculation leaves the text right, and shows only as drafts that are not accepted."""

import statistics
from collections.abc import Sequence

from checks.responses import Answer
from checks.run import Run

# The made-up head reaches about 2.5 tokens a step, and 2.3 when sampling.
# With its KV, hidden states or positions wrong, it stays under 1.5.
EAGLE3_LEAST = 1.8
# Runs that have parted at near-ties are different samples of one distribution. This is several standard errors.
_SPREAD = 0.15


def acceptance_length(answers: Sequence[Answer]) -> float:
    """The mean tokens in a decode step. An answer's last step is left out, since its end cuts it short."""
    return _mean_length([step for answer in answers for step in answer.steps[1:-1]])


def expect_acceptance(run: Run, name: str, answers: Sequence[Answer], least: float = EAGLE3_LEAST) -> None:
    length = acceptance_length(answers)
    run.expect(length >= least, f"{name}: the acceptance length is {length:.2f}, and must be {least:g} or more")


def expect_first_drafts(run: Run, name: str, answers: Sequence[Answer]) -> None:
    """After a hand-over, the first tree grows from the hidden state that came with the pages."""
    length = _mean_length([answer.steps[1] for answer in answers])
    least = 1.5  # one step of each answer is a small sample
    run.expect(length >= least, f"{name}: the first decode step gives {length:.2f} tokens, and must give {least:g}")


def expect_same_acceptance(run: Run, name: str, answers: Sequence[Answer], others: Sequence[Answer]) -> None:
    ours = acceptance_length(answers)
    theirs = acceptance_length(others)
    claim = f"{name}: acceptance lengths of {ours:.2f} and {theirs:.2f} must be within {_SPREAD:.0%}"
    run.expect(abs(ours / theirs - 1) <= _SPREAD, claim)


def _mean_length(steps: Sequence[Sequence[int]]) -> float:
    return statistics.fmean(map(len, steps))
