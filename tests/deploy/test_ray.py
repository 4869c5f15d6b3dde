import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.client import wait_until
from tests.support.processes import Process, gone

TWO_NODES = """
import sys
from ray.cluster_utils import Cluster

options = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=options)
cluster.add_node(**options)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


def test_two_nodes_serve_and_serve_again_after_a_worker_is_killed(tiny):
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
        with subprocess.Popen([sys.executable, "-c", TWO_NODES], env=os.environ | quiet, **pipes) as nodes:
            address = next(line.strip() for line in nodes.stdout if line.startswith("127.0.0.1:"))

            def workers():
                descendants = psutil.Process(nodes.pid).children(recursive=True)
                return {
                    word[-6:]: process
                    for process in descendants
                    if not gone([process])
                    for word in process.cmdline()
                    if word.startswith("--disaggregation-mode")
                }

            command = f"pdspec up --model {tiny} --max-total-tokens 2048 --ray-address {address}"
            with Process(command, env=quiet) as cluster:
                expected = cluster.wait_for_all_roles().ids("Hello")
                first = workers()
                # Each is under its own node.
                assert len({process.parent().ppid() for process in first.values()}) == 2
                first["decode"].kill()
                wait_until(lambda: "Restarting" in cluster.log())
                wait_until(lambda: len(cluster.workers()) == 2 and not cluster.ok("/server_info")["problems"], 120)
                assert cluster.ids("Hello") == expected
                assert cluster.total("handoff_bytes") > 0
                assert cluster.workers()[1]["transfer_backend"] == "nixl"
                last = workers()
                cluster.process.terminate()
                assert cluster.process.wait(60) == 0
                wait_until(lambda: gone(last.values()))
