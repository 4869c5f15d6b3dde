import pytest

from tests.conformance import cases


@pytest.fixture(scope="module", params=cases.CASES)
def written(request, tmp_path_factory):
    return cases.write(request.param, tmp_path_factory.getbasetemp())
