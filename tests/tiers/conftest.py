import pytest

from tests.support.tiers import always_read


@pytest.fixture(autouse=True)
def reads_always_pay(monkeypatch):
    always_read(monkeypatch)
