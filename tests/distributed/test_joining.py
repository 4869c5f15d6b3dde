"""Who may join a worker, and what each side is told. Both sides are in this process, on loopback."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdspec.core.config import Security
from pdspec.core.errors import ConfigError, PdspecError
from pdspec.distributed import handshake, link, nodes
from pdspec.distributed.channel import Channel, Heartbeat, Join, Leave, encode
from pdspec.distributed.relay import Relay
from pdspec.launch.cli import main
from pdspec.launch.flags import serve_parser
from pdspec.launch.hosts import admit_nodes, shared_settings
from pdspec.launch.settings import engine_config
from tests.support.client import wait_until
from tests.support.cluster import TOKEN
from tests.support.processes import free_port


class Worker(contextlib.ExitStack):
    """The nodes of one worker, as far as their meeting."""

    def __init__(self):
        super().__init__()
        self.address = ("127.0.0.1", free_port())
        self.line = f"--model m --tp-size 6 --nnodes 3 --dist-init-addr 127.0.0.1:{self.address[1]}"

    def flags(self, extra=""):
        args = serve_parser().parse_args(f"{self.line} {extra}".split())
        return engine_config(args, args.disaggregation_mode), args

    def lead(self):
        leader = admit_nodes(*self.flags(), Security(cluster_token=TOKEN))
        self.callback(leader.stop)
        return leader

    def join(self, node_rank, extra="", token=TOKEN, seconds=30):
        config, args = self.flags(f"--node-rank {node_rank} {extra}")
        relay = Relay.join(self.address, node_rank, token, shared_settings(config, args), seconds)
        self.callback(relay.close)
        relay.start(config)
        return relay


@pytest.fixture
def worker():
    with Worker() as worker:
        yield worker


def test_nodes_start_in_any_order_and_may_differ_in_what_is_their_own(worker):
    own = "--model /elsewhere --base-gpu-id 2 --threads 3 --host 0.0.0.0 --port 9 --log-level debug"
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(worker.join, 2, own)
        with pytest.raises(TimeoutError):
            early.result(0.3)
        leader = worker.lead()
        worker.join(1)
        assert leader.wait(30) == "127.0.0.1"
        early.result()
    assert [node.number for node in leader] == [1, 2]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"token": "another"}, "the cluster token is missing or wrong"),
        ({"token": ""}, "the cluster token is missing or wrong"),
        ({"extra": "--page-size 8"}, "--page-size is 16 on node 0 and 8 on node 1"),
        ({"extra": "--ep-size 2 --quantization int8"}, "--quantization is absent on .* int8 on node 1; --ep-size is 1"),
        ({"extra": "--nnodes 2"}, "--nnodes is 3 on node 0 and 2 on node 1"),
        ({"extra": "--disaggregation-mode decode"}, "--disaggregation-mode is null on node 0 and decode on node 1"),
        ({"extra": "--speculative-draft-model d"}, "a draft model is absent on node 0 and given on node 1"),
    ],
)
def test_a_wrong_node_is_told_why_and_the_right_one_can_still_join(worker, options, named):
    leader = worker.lead()
    with pytest.raises(ConfigError, match=named):
        worker.join(1, **options)
    worker.join(1)
    worker.join(2)
    leader.wait(30)


def test_another_release_is_named(worker, monkeypatch):
    worker.lead()
    monkeypatch.setattr("pdspec.__version__", "9.9")
    with pytest.raises(ConfigError, match=r"pdspec is .* on node 0 and 9\.9 "):
        worker.join(1)


def test_a_node_rank_is_taken_until_its_node_goes(worker):
    leader = worker.lead()
    first = worker.join(1)
    with pytest.raises(ConfigError, match=r"--node-rank 1 has already joined, from 127\.0\.0\.1"):
        worker.join(1)
    with pytest.raises(PdspecError, match=r"no node with --node-rank 2 joined within --dist-timeout.*already joined"):
        leader.wait(0.01)
    first.close()
    wait_until(lambda: not list(leader))
    relays = [worker.join(1), worker.join(2)]
    leader.wait(30)
    with pytest.raises(ConfigError, match="--node-rank 2 has already joined"):
        worker.join(2)
    assert not any(relay.ended.done() for relay in relays)


def test_strangers_neither_join_nor_keep_a_node_out(worker, monkeypatch):
    monkeypatch.setattr(nodes, "_MAX_UNPROVEN", 4)
    leader = worker.lead()
    idle = [worker.enter_context(socket.create_connection(worker.address, 3)) for _ in range(10)]
    while idle[0].recv(100):  # until it has made way, which is before its own time is up
        pass
    with socket.create_connection(worker.address, 30) as sock, contextlib.suppress(ConnectionError):
        sock.sendall(encode(Join(1, tuple(shared_settings(*worker.flags()).items()))) + encode(Leave()))
        while sock.recv(100):
            pass
    assert not list(leader)
    assert not leader.leaving.done()
    worker.join(1)
    worker.join(2)
    leader.wait(30)


def test_the_token_is_never_sent_and_a_proof_is_good_only_once(worker):
    class Recording(socket.socket):
        sent = b""

        def sendall(self, data):
            self.sent += data
            super().sendall(data)

    worker.lead()
    with Recording() as first, socket.create_connection(worker.address, 30) as second:
        first.connect(worker.address)
        handshake.check_node_zero(first, TOKEN)
        assert TOKEN.encode() not in first.sent
        second.sendall(first.sent)
        with second.makefile("rb") as stream:
            assert stream.read().endswith(bytes(32))


@pytest.mark.parametrize(
    ("opening", "named"),
    [
        (b"SSH-2.0-OpenSSH_9.2p1\r\n", "is not node 0 of a pdspec worker"),
        (handshake._GREETING + b"n" * 32, "cannot prove that it has the cluster token"),
    ],
)
def test_a_node_joins_only_a_node_zero_that_proves_the_token(worker, opening, named):
    def echo_the_proof(listener):
        with listener.accept()[0] as sock, contextlib.suppress(ConnectionError):
            sock.sendall(opening)
            sock.sendall(sock.recv(64, socket.MSG_WAITALL)[32:])

    with socket.create_server(worker.address) as listener:
        threading.Thread(target=echo_the_proof, args=[listener], daemon=True).start()
        with pytest.raises(ConfigError, match=named):
            worker.join(1)


def test_silence_ends_a_link_and_heartbeats_keep_it(worker, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 1.0)
    monkeypatch.setattr(link, "_HEARTBEAT_SECONDS", 0.02)
    leader = worker.lead()
    relay = worker.join(1)
    with socket.create_connection(worker.address) as sock:
        handshake.check_node_zero(sock, TOKEN)
        Channel(sock).send(encode(Join(2, tuple(shared_settings(*worker.flags()).items()))))
        leader.wait(30)
        leader.set_serving()
        sock.sendall(encode(Heartbeat()))
        sound, silent = leader
        assert silent.gone.wait(30)
    assert silent.loss == "node 2 (127.0.0.1) is lost, as it has sent nothing for 1 s"
    assert not sound.gone.wait(0.3)
    assert not relay.ended.done()


@pytest.mark.parametrize(
    ("flags", "status", "named"),
    [
        ("--node-rank 1", 1, "no answer within --dist-timeout (0.01 s)"),
        ("--node-rank 0", 1, "no node with --node-rank 1 joined within --dist-timeout (0.01 s)"),
        ("--node-rank 2", 2, "--node-rank 2 must be under --nnodes, which is 2"),
        ("--tp-size 3", 2, "--nnodes 2 does not divide --tp-size 3"),
        ("--dist-init-addr=", 2, "--nnodes 2 needs --dist-init-addr"),
        ("--dist-init-addr 127.0.0.1", 2, "--dist-init-addr 127.0.0.1 is not a host and a port"),
        ("--dist-init-addr 127.0.0.1:70000", 2, "is not a host and a port"),
        ("--dist-init-addr ::1:5000", 2, "is not a host and a port"),
        ("--dist-init-addr 192.0.2.1:5000", 2, "must be an address of the host that has --node-rank 0"),
    ],
)
def test_a_launch_that_cannot_meet_says_why(tiny, capsys, flags, status, named):
    line = f"serve --model {tiny} --port 0 --tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:{free_port()}"
    assert main(f"{line} --dist-timeout 0.01 {flags}".split()) == status
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "named"),
    [("", "--nnodes needs --ray-address"), ("--ray-address auto --node-rank 1", "Ray chooses them")],
)
def test_up_spreads_a_worker_only_over_ray(capsys, flags, named):
    assert main(f"up --tp-size 2 --nnodes 2 --dry-run {flags}".split()) == 2
    assert named in capsys.readouterr().out
