"""A worker over several hosts, as real processes."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.client import generate_body, random_prompt, wait_until
from tests.support.cluster import PLAIN, TOKEN, colocated
from tests.support.hosts import hosts
from tests.support.processes import TRANSPORTS, Process, free_port, gone

ENVIRONMENT = {"PDSPEC_CLUSTER_TOKEN": TOKEN}


def serve(model, role, flags=""):
    return f"pdspec serve --model {model} --max-total-tokens 4096 --threads 1 --disaggregation-mode {role} {flags}"


def two_nodes(host, port):
    return f"--tp-size 2 --nnodes 2 --dist-init-addr {host}:{port}"


def output_ids(responses):
    return [response["output_ids"] for response in responses]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_two_ranks_in_two_namespaces_transfer_kv_to_one_rank(tiny, transport):
    flags = f"--dtype float32 {PLAIN} --disaggregation-transfer-backend {transport}"
    bodies = [generate_body(random_prompt(length), 20) for length in (17, 70)]
    with colocated(tiny, flags) as server:
        expected = output_ids(server.all_at_once(bodies))

    with hosts(3) as (first, second, third), contextlib.ExitStack() as stack:
        # One launch line, with no address of node 1 in it.
        line = serve(tiny, "prefill", f"{flags} {two_nodes(first.address, 5000)} --host {first.address}")
        node_1 = stack.enter_context(second.start(f"{line} --node-rank 1", env=ENVIRONMENT))
        node_0 = stack.enter_context(first.start(f"{line} --node-rank 0", env=ENVIRONMENT))
        decode = stack.enter_context(
            third.start(serve(tiny, "decode", f"{flags} --host {third.address}"), env=ENVIRONMENT)
        )
        urls = f"--prefill {node_0.url} --decode {decode.url}"
        balancer = stack.enter_context(Process(f"pdspec lb {urls} --no-prefill-fallback", env=ENVIRONMENT))
        for process in (node_0, node_1, decode, balancer):
            process.wait_ready()
        assert output_ids(balancer.all_at_once(bodies)) == expected
        assert balancer.total("handoff_bytes") > 0 == balancer.total("handoff_failures")
        assert node_1.call("/generate", bodies[0]) == (404, "This is node 1 of a worker. Send requests to node 0.\n")

        ranks = node_0.family() + node_1.family()
        node_1.process.terminate()
        assert node_0.process.wait(20) == node_1.process.wait(20) == 0
        assert "Node 1 has been told to stop" in node_0.log()
        assert gone(ranks)


def test_killing_a_rank_moves_its_streams_to_another_worker_of_that_layout(tiny):
    flags = "--disaggregation-transfer-backend zmq"
    bodies = [generate_body(random_prompt(20, seed), 150, temperature=20, sampling_seed=seed) for seed in range(4)]
    with contextlib.ExitStack() as stack:

        def start(command):
            return stack.enter_context(Process(command, env=ENVIRONMENT))

        def start_decode():
            line = serve(tiny, "decode", f"{flags} {PLAIN} {two_nodes('127.0.0.1', free_port())}")
            return [start(f"{line} --node-rank {node_rank}") for node_rank in (0, 1)]

        prefill = start(serve(tiny, "prefill", f"{flags} {PLAIN} --tp-size 2"))
        doomed = start_decode()
        spare = start_decode()
        urls = f"--prefill {prefill.url} --decode {doomed[0].url} {spare[0].url}"
        balancer = start(f"pdspec lb {urls} --policy round_robin --local-prefill-tokens 0")
        for process in (prefill, *doomed, *spare, balancer):
            process.wait_ready()
        wait_until(lambda: len(balancer.workers()) == 3 and not balancer.ok("/server_info")["problems"])

        call_every_port(doomed)
        expected = output_ids(balancer.all_at_once(bodies))
        assert balancer.total("handoff_bytes") > 0 == balancer.total("handoff_failures")
        assert balancer.metric("failovers_total") == 0

        _, rank_1 = doomed[1].family()
        streams = [balancer.stream("/generate", body) for body in bodies]
        with ThreadPoolExecutor(len(streams)) as pool:
            list(pool.map(read_into_decode, streams))
            rank_1.kill()
            assert output_ids(pool.map(last, streams)) == expected
        assert balancer.metric("failovers_total") > 0
        assert [node.process.wait(20) for node in doomed] == [1, 1]

        # A node whose rank 0 has gone does not stay either.
        ranks = spare[1].family()
        spare[0].process.kill()
        assert spare[1].process.wait(20) == 1
        assert "node 0 (127.0.0.1) is lost" in spare[1].log()
        wait_until(lambda: gone(ranks))


def read_into_decode(stream):
    next(event for event in stream if len(event["output_ids"]) > 5)


def last(stream):
    return list(stream)[-1]


def call_every_port(nodes):
    """As a port scanner or a misdirected probe would. Among them are gloo's, and the one for joining."""
    for process in (process for node in nodes for process in node.family()):
        for connection in process.net_connections():
            if connection.status == psutil.CONN_LISTEN:
                address = ("127.0.0.1", connection.laddr.port)
                socket.create_connection(address).close()
                with socket.create_connection(address) as sock:
                    sock.sendall(b"GET / HTTP/1.1\r\n\r\n" * 10)


def test_nodes_with_different_weights_both_name_the_file(tiny, tiny_draft):
    flags = two_nodes("127.0.0.1", free_port())
    with (
        Process(serve(tiny, "null", flags)) as node_0,
        Process(serve(tiny_draft, "null", f"{flags} --node-rank 1")) as node_1,
    ):
        for node in (node_0, node_1):
            assert node.process.wait(120) == 2
            assert "the nodes' model files differ: the model's model.safetensors is " in node.log()
            assert "Traceback" not in node.log()
