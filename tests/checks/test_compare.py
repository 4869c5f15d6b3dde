"""The verdict of the benchmarks that compare two checkouts."""

import sys
from pathlib import Path

import pytest

from benchmarks.compare import Checkout, Comparison


@pytest.mark.parametrize(
    ("before", "after", "as_speed", "as_time"),
    [
        ([100, 100, 101], [96, 96, 10], True, True),
        ([100, 100, 101], [94, 94, 200], False, True),
        ([100, 100, 101], [106, 106, 106], True, False),
        ([90, 100, 110], [81, 81, 81], True, True),
        ([90, 100, 110], [79, 79, 79], False, True),
        ([90, 100, 110], [121, 121, 121], True, False),
    ],
)
def test_a_median_may_be_worse_by_5_percent_or_the_old_spread(before, after, as_speed, as_time):
    comparison = Comparison.of(before, after)
    assert comparison.no_slower(higher_is_better=True) == as_speed
    assert comparison.no_slower(higher_is_better=False) == as_time


def test_a_checkout_without_its_own_environment_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="run `make setup`"):
        Checkout.at(tmp_path)
    with pytest.raises(SystemExit, match="and not the package in"):
        Checkout(tmp_path, Path(sys.executable))
