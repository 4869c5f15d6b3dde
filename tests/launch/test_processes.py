"""The commands as a user runs them, as real processes."""

import contextlib
import socket

import pytest

from tests.support.client import Client, generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, colocated
from tests.support.processes import TRANSPORTS, Process, gone

SMALL = "--max-total-tokens 2048"


def test_a_failed_start_leaves_nothing(tiny):
    with Process(f"pdspec up --model {tiny} --context-length 9999") as cluster:
        processes = wait_until(lambda: len(cluster.family()) == 3 and cluster.family())
        assert cluster.process.wait(60) == 1
        assert gone(processes)
        assert "--context-length is 9999" in cluster.log()
        assert "Traceback" not in cluster.log()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_three_commands_in_any_order_and_a_worker_that_restarts(tiny, tmp_path, transport):
    worker = f"pdspec.launch_server --model {tiny} {SMALL} --api-key k --disaggregation-transfer-backend {transport}"
    no_hub = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    prompt = random_prompt(50)
    with contextlib.ExitStack() as stack, colocated(tiny, PLAIN) as plain:
        prefill, decode = (
            stack.enter_context(Process(f"{worker} --disaggregation-mode {role}", key="k"))
            for role in ("prefill", "decode")
        )
        command = f"pdspec.mini_lb --prefill {prefill.url} --decode {decode.url} --api-key k"
        balancer = stack.enter_context(Process(command, key="k", env=no_hub)).wait_ready()
        assert balancer.ids(prompt) == plain.ids(prompt)
        assert not any(f" {module}\n" in balancer.log() for module in ("torch", "transformers", "huggingface_hub"))
        assert [Client(server.url, "wrong").call("/server_info")[0] for server in (balancer, decode)] == [401, 401]
        assert "balancer" in decode.call("/generate", generate_body(prompt))[1]["error"]["message"]
        for port in (balancer.port, decode.port, decode.ok("/server_info")["grpc_port"]):
            with socket.create_connection(("127.0.0.1", port)) as noise:
                noise.sendall(bytes(range(256)))

        prefill.process.kill()
        wait_until(lambda: prefill.url in str(balancer.ok("/server_info")["problems"]), 1)
        assert balancer.ids(prompt[1:]) == plain.ids(prompt[1:])
        assert balancer.metric("placements_total", route="no_prefill") == 1
        stack.enter_context(Process(f"{worker} --disaggregation-mode prefill", prefill.port))
        wait_until(lambda: not balancer.ok("/server_info")["problems"], 60)
        assert balancer.ids(prompt[::-1]) == plain.ids(prompt[::-1])
        assert balancer.metric("placements_total", route="split") == 2
        assert balancer.total("handoff_failures") == 0

        stack.callback(balancer.send("/generate", generate_body([[i] for i in range(200)], 500)).close)
        wait_until(lambda: decode.total("running_requests"))
        balancer.process.kill()
        decode.wait_idle()
        decode.process.terminate()
        assert decode.process.wait(30) == 0


def test_a_colocated_server_with_dummy_weights_and_a_fixed_seed(tiny):
    command = f"pdspec serve --model {tiny} --load-format dummy --random-seed 1"
    with Process(command) as first, Process(command) as second:
        outputs = [[server.wait_ready().ids("Hi", temperature=1) for _ in range(2)] for server in (first, second)]
        assert outputs[0] == outputs[1]
        assert outputs[0][0] != outputs[0][1]
        assert first.ok("/server_info")["kv_pages"]["total"] > 1000
