"""The values of release c524d3b's chart, and its examples, still mean the same. `make test-deploy` runs this."""

import pytest

from tests.release import chart
from tests.release.deployment import recorded


@pytest.mark.parametrize("case", chart.CASES)
def test_the_releases_values_give_the_same_objects_and_arguments(case):
    missing = set(recorded("chart")[case]) - chart.render("helm/pdspec", case)
    assert sorted(missing) == []
