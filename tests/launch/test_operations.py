"""Signals, restarts, membership and trust, with real processes."""

import contextlib
import json
import socket
import ssl
import urllib.request

import grpc
import pytest
import trustme

from pdspec.rpc import worker_pb2, worker_pb2_grpc
from tests.support.client import generate_body, wait_until
from tests.support.processes import Process, gone

SMALL = "--max-total-tokens 8192 --threads 1 --speculative-algorithm NONE"
LONG = generate_body(["a"] * 16, 500)


def finishes(events):
    return [event["meta_info"]["finish_reason"]["type"] for event in events if event["meta_info"]["finish_reason"]]


def test_up_restarts_a_dead_worker_under_a_stream_logs_one_id_everywhere_and_drains(tiny):
    flags = "--log-format json --api-key client-key --cluster-token the-token"
    with Process(f"pdspec up --model {tiny} {SMALL} {flags}", key="client-key") as cluster:
        cluster.wait_for_all_roles().headers["X-Request-Id"] = "my-id"
        expected = cluster.ids("a", 500)
        events = cluster.stream("/generate", LONG)
        next(events)
        (decode,) = (process for process in cluster.family() if "--disaggregation-mode=decode" in process.cmdline())
        assert not any("the-token" in word for word in decode.cmdline())
        decode.kill()
        assert {tuple(e["output_ids"]) for e in events if e["meta_info"]["finish_reason"]} == {tuple(expected)}
        assert cluster.call("/admin/requests")[0] == 401
        entries = [json.loads(line) for line in cluster.log().splitlines() if line.startswith("{")]
        assert {e["process"] for e in entries if e.get("request_id") == "my-id"} == {"balancer", "prefill", "decode"}
        shown = cluster.log() + cluster.ok("/metrics") + str(cluster.ok("/server_info"))
        assert "the-token" not in shown and "client-key" not in shown

        events = cluster.stream("/generate", LONG)
        processes = cluster.family()
        next(events)
        processes[-1].suspend()  # so that the stream outlasts the checks
        cluster.process.terminate()
        wait_until(lambda: not cluster.ready())
        assert cluster.call("/generate", LONG)[0] == 503
        processes[-1].resume()
        assert finishes(events) == ["length"] * 16
        assert cluster.process.wait(30) == 0 and gone(processes)


# A step of three tokens is slow, and one of four hangs.
STALLING_HOOK = """
import time
from pdspec.runner.runner import Runner

begin = Runner.begin

def stalling_begin(self, scheduler_output):
    num_tokens = int(scheduler_output.entries.num_scheduled_tokens[0])
    time.sleep({3: 0.7, 4: 99}.get(num_tokens, 0))
    return begin(self, scheduler_output)

Runner.begin = stalling_begin
"""


def test_a_stalled_engine_ends_its_worker_and_logs_where_it_was(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STALLING_HOOK)
    command = f"pdspec serve --model {tiny} {SMALL} --watchdog-timeout 1.5"
    with Process(command, env={"PYTHONPATH": str(tmp_path)}) as worker:
        worker.wait_ready()
        for _ in range(3):  # slow steps, which together outlast the timeout
            assert worker.ids([7] * 3)
        connection = worker.send("/generate", generate_body([123] * 4) | {"rid": "frozen"})
        assert worker.process.wait(20) == 1
        connection.close()
        for part in ("frozen#", "4 + 0 ", "in turn"):
            assert part in worker.log()
        assert "123, 123" not in worker.log()


def test_workers_are_added_and_removed_over_tls_with_the_token(tiny, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    tls = f"--ssl-certfile {tmp_path}/own.pem --ssl-keyfile {tmp_path}/own.pem"
    token = {"PDSPEC_CLUSTER_TOKEN": "t"}
    with contextlib.ExitStack() as stack:
        command = f"pdspec serve --model {tiny} {SMALL} {tls} --disaggregation-transfer-backend zmq"
        urls = []
        for role in ("prefill", "decode"):
            worker = stack.enter_context(Process(f"{command} --disaggregation-mode {role}", env=token))
            urls.append(worker.url.replace("http", "https"))
        balancer = stack.enter_context(Process(f"pdspec lb --ssl-ca-certs {tmp_path}/ca.pem", key="t", env=token))
        stranger = stack.enter_context(Process(f"pdspec lb --decode {urls[1]}", env=token))
        wait_until(balancer.alive)
        for url in urls:
            balancer.ok("/admin/add_worker", {"url": url})
        # A request cannot name its own peer.
        own_peer = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 9}
        balancer.wait_ready().ok("/generate", generate_body("abc") | own_peer)
        assert balancer.total("handoff_bytes") > 0
        wait_until(lambda: "TLS failed" in stranger.log())

        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        with urllib.request.urlopen(f"{urls[1]}/server_info", context=context) as response:
            port = json.load(response)["grpc_port"]
        with socket.create_connection(("127.0.0.1", port)) as noise:
            noise.sendall(bytes(range(256)))
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        with (
            grpc.secure_channel(f"127.0.0.1:{port}", credentials) as channel,
            pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"),
        ):
            worker_pb2_grpc.WorkerStub(channel).Describe(worker_pb2.Empty())

        balancer.ok("/admin/remove_worker", {"url": urls[1]})
        assert balancer.call("/generate", generate_body("abc"))[0] == 503
