import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from pdspec.core.errors import ConfigError
from pdspec.launch import on_ray
from tests.support.client import wait_until
from tests.support.cluster import make_config
from tests.support.processes import Process, gone

HUB = {"HF_TOKEN": "hf_a_made_up_token", "HF_HUB_OFFLINE": "1"}
TWO_NODES = """
import sys
from ray.cluster_utils import Cluster

options = {"num_cpus": int(sys.argv[1]), "object_store_memory": 100 << 20, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=options)
cluster.add_node(**options)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextlib.contextmanager
def up_on_two_nodes(model, flags="", cpus=1):
    """Gives `pdspec up`, and a function that lists a role's `pdspec serve` processes. Only `up` is given HUB."""
    with tempfile.TemporaryDirectory() as home:  # short, for Ray's sockets
        # Without these Ray asks cloud metadata addresses, and listens beyond loopback.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", TWO_NODES, str(cpus)], env=os.environ | quiet, **pipes) as nodes:
            address = next(line.strip() for line in nodes.stdout if line.startswith("127.0.0.1:"))

            def serving(role):
                descendants = psutil.Process(nodes.pid).children(recursive=True)
                flag = f"--disaggregation-mode={role}"
                return [process for process in descendants if not gone([process]) and flag in process.cmdline()]

            command = f"pdspec up --model {model} --max-total-tokens 2048 --ray-address {address} {flags}"
            with Process(command, env=quiet | HUB) as cluster:
                yield cluster.wait_for_all_roles(), serving
                last = serving("prefill") + serving("decode")
                cluster.process.terminate()
                assert cluster.process.wait(60) == 0
                wait_until(lambda: gone(last))
                logs = [path.read_text(errors="replace") for path in Path(home).glob("ray/*/logs/**/*.*")]
                assert any("Serving" in log for log in logs)  # the workers' own are among them
                assert not any(HUB["HF_TOKEN"] in log for log in [*logs, cluster.log()])


def ray_nodes_of(processes):
    return {process.parent().ppid() for process in processes}


def kill_and_await_restart(cluster, process):
    process.kill()
    wait_until(lambda: "Restarting" in cluster.log())
    wait_until(lambda: len(cluster.workers()) == 2 and not cluster.ok("/server_info")["problems"], 120)


def test_two_nodes_serve_and_serve_again_after_a_worker_is_killed(tiny):
    with up_on_two_nodes(tiny) as (cluster, serving):
        expected = cluster.ids("Hello")
        assert len(ray_nodes_of(serving("prefill") + serving("decode"))) == 2
        kill_and_await_restart(cluster, *serving("decode"))
        assert cluster.ids("Hello") == expected
        assert cluster.total("handoff_bytes") > 0
        assert cluster.workers()[1]["transfer_backend"] == "nixl"
        assert "Ray has no GPUs now, so the workers run on CPU" in cluster.log()
        for process in serving("prefill") + serving("decode"):
            assert HUB.items() <= process.environ().items()
            assert HUB["HF_TOKEN"] not in " ".join(process.cmdline())


def test_a_worker_over_both_nodes_is_placed_again_as_a_group(tiny):
    with up_on_two_nodes(tiny, "--tp-size 2 --nnodes 2", cpus=2) as (cluster, serving):
        expected = cluster.ids("Hello")
        first = serving("decode")
        assert len(ray_nodes_of(first)) == len(ray_nodes_of(serving("prefill"))) == 2
        (node_1,) = (process for process in first if "--node-rank=1" in process.cmdline())
        kill_and_await_restart(cluster, node_1)
        assert gone(first)
        assert len(ray_nodes_of(serving("decode"))) == 2
        assert cluster.ids("Hello") == expected
        assert cluster.total("handoff_bytes") > 0 == cluster.total("handoff_failures")


def test_a_path_is_passed_on_only_to_a_node_that_has_it_and_names_none(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", "/the/node/chose")
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    for name in ("HF_HUB_CACHE", "HF_XET_CACHE"):
        monkeypatch.delenv(name, raising=False)
    kept = {"HF_ENDPOINT": "http://127.0.0.1:2", "HF_HUB_CACHE": str(tmp_path)}
    dropped = {"HF_HOME": str(tmp_path), "HF_XET_CACHE": str(tmp_path / "absent")}
    assert on_ray.for_this_node(kept | dropped) == kept


def test_a_head_with_no_cpus_says_what_to_give_and_then_waits_for_nodes(tiny, monkeypatch, caplog):
    head = {"memory": 1e9}  # Ray leaves out a resource of which there is none
    monkeypatch.setattr(on_ray.ray, "cluster_resources", lambda: head)
    monkeypatch.setattr(on_ray.ray, "nodes", lambda: [{"Alive": True, "Resources": head}])
    with pytest.raises(ConfigError, match="give --device cuda, or --device cpu with --threads"):
        on_ray.choose_device()
    with pytest.raises(ConfigError, match=r"no CPUs now.*give --threads"):
        on_ray.share_cluster(make_config(tiny), None, 2)
    assert on_ray.share_cluster(make_config(tiny), 3, 2)[0] == {"CPU": 3}
    assert on_ray.share_cluster(make_config(tiny, "--device cuda"), None, 2)[0] == {"CPU": 1, "GPU": 1}
    assert "The workers need 2 GPUs and Ray has 0, so some wait" in caplog.text
