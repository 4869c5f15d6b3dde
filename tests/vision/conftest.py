import pytest

from tests.conformance import cases


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    """Gives a conformance case's checkpoints, by its name."""
    return lambda name: cases.write(name, tmp_path_factory.getbasetemp())
