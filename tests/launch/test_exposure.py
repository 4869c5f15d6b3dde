import pytest

from pdspec.launch.cli import main

WARNING = "any client with the API key can also use /admin"
# Half of a TLS pair ends each launch before it binds a socket, so nothing leaves loopback.
ENDS_EARLY = "--ssl-certfile absent.pem"


@pytest.fixture(autouse=True)
def no_secrets(monkeypatch):
    monkeypatch.delenv("PDSPEC_API_KEY", raising=False)
    monkeypatch.delenv("PDSPEC_CLUSTER_TOKEN", raising=False)


@pytest.mark.parametrize("command", ["up", "serve --model any", "lb", "lb --dry-run"])
@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ("--host 0.0.0.0 --api-key sesame", True),
        ("--host :: --api-key sesame --cluster-token sesame", True),
        ("--host 0.0.0.0 --api-key sesame --cluster-token other", False),
        ("--host 0.0.0.0", False),
        ("--api-key sesame", False),
        ("--host localhost --api-key sesame", False),
        ("--host ::1 --api-key sesame", False),
    ],
)
def test_a_key_that_is_also_the_cluster_token_is_a_warning_off_loopback(command, flags, warns, caplog):
    assert main(f"{command} {flags} {ENDS_EARLY}".split()) == 2
    assert (WARNING in caplog.text) == warns
    assert "sesame" not in caplog.text


def test_keys_from_the_environment_count_and_a_worker_of_up_is_silent(monkeypatch, caplog):
    monkeypatch.setenv("PDSPEC_API_KEY", "sesame")
    assert main(f"serve --model any --host 0.0.0.0 --supervised-socket 9 {ENDS_EARLY}".split()) == 2
    assert WARNING not in caplog.text
    assert main(f"lb --host 0.0.0.0 {ENDS_EARLY}".split()) == 2
    monkeypatch.setenv("PDSPEC_CLUSTER_TOKEN", "other")
    assert main(f"lb --host 0.0.0.0 {ENDS_EARLY}".split()) == 2
    assert caplog.text.count(WARNING) == 1
