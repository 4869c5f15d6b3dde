"""All that worked with release c524d3b still works. A later version may add to it, but not take away.

`record.py` wrote `data/` by running that release's own commands, with the helpers that these tests use. Do not edit
the recordings to make a test pass. Record them again only to move on to a new release.
"""

import json
import logging

import pytest

from pdspec.launch.cli import main
from tests.release.deployment import DATA, deployment, recorded, speculate, write_checkpoint, write_target
from tests.release.surface import observe
from tests.support.cluster import colocated, fixed_tree


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("release") / "target")


@pytest.fixture(scope="module")
def head(target):
    """Laid out as the release's `train-draft` writes it."""
    return write_checkpoint(target.with_name("head"), recorded("head"))


@pytest.fixture(scope="module")
def servers(target, head):
    with deployment(target, head) as servers:
        yield servers


@pytest.fixture(scope="module")
def seen(servers):
    return observe(servers)


@pytest.mark.parametrize("command", recorded("flags"))
def test_every_flag_is_accepted(command, capsys):
    usage = recorded("flags")[command]
    refused = {}
    for flag in usage["flags"]:
        status = main(f"{command} {usage['required']} {flag} --dry-run".split())
        output = capsys.readouterr()
        if status:
            refused[flag] = output.out + output.err
    assert refused == {}


@pytest.mark.parametrize("heading", recorded("http"))
def test_routes_fields_and_metrics_are_kept(seen, heading):
    missing = set(recorded("http")[heading]) - seen[heading]
    assert sorted(missing) == []


def test_config_files_take_effect(servers):
    balancer = servers["balancer"]
    assert [model["id"] for model in balancer.ok("/v1/models")["data"]] == ["released"]
    assert balancer.call("/admin/requests")[0] == 200
    for worker in balancer.workers():
        assert worker["kv_pages"]["total"] == 16384 // 8
        assert worker["transfer_backend"] == "zmq"


def test_a_head_is_accepted_at_the_same_steps(servers, target, head):
    assert speculate(servers["balancer"]) == recorded("acceptance")
    with colocated(target, fixed_tree(head, 3, 4, 12)) as server:
        assert speculate(server) == recorded("acceptance")


def test_a_head_that_reads_other_layers_fails_that_test(target, tmp_path):
    layout = recorded("head")
    layer_ids = "eagle_aux_hidden_state_layer_ids"
    del layout["config"]["eagle_config"]
    layout["config"][layer_ids] = [layer - 1 for layer in layout["config"][layer_ids]]
    head = write_checkpoint(tmp_path / "head", layout)
    with colocated(target, fixed_tree(head, 3, 4, 12)) as server:
        results = speculate(server)
    for result, expected in zip(results, recorded("acceptance"), strict=True):
        assert result["output_ids"] == expected["output_ids"]
        assert result["step_lengths"] != expected["step_lengths"]


def test_a_cost_cache_is_read_or_measured_again(target, head, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level(logging.INFO, "pdspec")
    released = recorded("costs")
    folder = tmp_path / "pdspec"
    folder.mkdir()
    left_behind = folder / f"costs-{released['key'][:16]}.json"
    left_behind.write_bytes((DATA / "costs.json").read_bytes())

    def start_measures():
        caplog.clear()
        with colocated(target, f"--speculative-draft-model-path {head}") as server:
            assert len(server.ids("Hello", 8)) == 8
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
        return "Measured step costs" in caplog.text

    # The key names the machine and the settings, so the recorded file is stale here.
    assert start_measures()
    (own,) = set(folder.iterdir()) - {left_behind}
    own_key = json.loads(own.read_text())["key"]

    own.write_text(json.dumps(released))
    assert start_measures()
    assert json.loads(own.read_text())["key"] == own_key

    own.write_text(json.dumps(released | {"key": own_key}))
    assert not start_measures()
