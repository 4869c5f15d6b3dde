import contextlib
import queue
import secrets
import signal
import socket
import struct
import subprocess
import sys
import threading

import pytest
import torch
import zmq

from pdspec.core.config import TransferConfig
from pdspec.core.errors import TransferError
from pdspec.core.layout import Span
from pdspec.core.messages import Endpoint
from pdspec.transfer import reader, staging
from pdspec.transfer.reader import KvReader, Read
from pdspec.transfer.select import open_transport
from pdspec.transfer.staging import StagedPages
from tests.support.client import wait_until
from tests.support.processes import HAS_NIXL, TRANSPORTS


class Side:
    def __init__(self, backend, pages=80, page_bytes=300_000):
        self.pool = torch.randint(0, 256, (pages, page_bytes), dtype=torch.uint8)
        boot_id = secrets.token_hex(8)
        self.transport = open_transport(TransferConfig(backend, timeout=5), self.pool, boot_id)
        self.endpoint = Endpoint(backend, "127.0.0.1", boot_id, self.transport.metadata)
        self.ended = queue.SimpleQueue()
        self.reader = KvReader(self.transport, self.ended.put)

    def read(self, source, remote, local):
        self.reader.start(Read("", source, remote, local))
        return self.ended.get(timeout=20).error


@pytest.fixture
def side():
    sides = []

    def open_side(*args, **options):
        sides.append(Side(*args, **options))
        return sides[-1]

    yield open_side
    for each in sides:
        each.reader.close()
        each.transport.close()


@pytest.mark.parametrize("backend", TRANSPORTS)
def test_scattered_pages_arrive_and_no_others_change(side, backend):
    source = side(backend)
    receiver = side(backend)
    remote = torch.randperm(80)[:70].tolist()
    local = torch.randperm(80)[:70].tolist()
    expected = receiver.pool.clone()
    expected[local] = source.pool[remote]
    assert receiver.read(source.endpoint, remote, local) is None
    assert torch.equal(receiver.pool, expected)


@pytest.mark.parametrize("backend", TRANSPORTS)
def test_a_bad_read_fails_and_the_next_one_works(side, backend):
    source = side(backend, 4)
    other = side(backend, 4, 1000)
    receiver = side(backend, 4)
    assert receiver.read(source.endpoint, [4], [0])
    assert receiver.read(other.endpoint, [1], [0])
    assert receiver.read(source.endpoint, [3], [0]) is None
    assert torch.equal(receiver.pool[0], source.pool[3])


def test_zmq_serves_only_those_who_know_its_secret_and_survives_noise(side):
    source = side("zmq", 4)
    receiver = side("zmq", 4)
    (port,) = struct.unpack_from("<H", source.endpoint.metadata)
    with socket.create_connection(("127.0.0.1", port)) as noise:
        noise.sendall(bytes(range(256)) * 10)
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(f"tcp://127.0.0.1:{port}")
        for frames in ([bytes(16), bytes(4), bytes(8)], [b""], [b"a", b"b", b"c"]):
            stranger.send_multipart(frames)
            assert stranger.recv_multipart() == [b""]
    assert receiver.read(source.endpoint, [1], [2]) is None


def test_zmq_notices_a_peer_that_has_gone(side):
    source = side("zmq", 4)
    receiver = side("zmq", 4)
    assert receiver.read(source.endpoint, [1], [2]) is None
    source.transport.close()
    assert "lost" in receiver.read(source.endpoint, [1], [2])


def test_a_stuck_peer_holds_up_only_itself(side):
    stuck = side("zmq", 4)
    healthy = side("zmq", 4)
    receiver = side("zmq", 4)
    released = threading.Event()
    connect = receiver.transport.connect

    def connect_or_hang(peer):
        if peer == stuck.endpoint and released.wait(20):
            raise TransferError("gone")
        return connect(peer)

    receiver.transport.connect = connect_or_hang
    receiver.reader.start(Read("stuck", stuck.endpoint, [0], [0]))
    assert receiver.read(healthy.endpoint, [1], [1]) is None
    released.set()
    assert receiver.ended.get(timeout=20).error == "gone"


@pytest.mark.parametrize("backend", [*TRANSPORTS, "staged"])
def test_spans_of_pages_arrive_between_pools_of_different_page_sizes(side, backend):
    transport = "zmq" if backend == "staged" else backend
    source = side(transport, 4, 1000)
    receiver = side(transport, 4, 600)
    if backend == "staged":  # as a GPU's pages go
        source.transport._pages = StagedPages(source.pool)
        receiver.transport._pages = StagedPages(receiver.pool)
    expected = receiver.pool.clone()
    expected[[0, 2], 10:110] = source.pool[[3, 1], 900:]
    expected[[0, 2], 300:] = source.pool[[3, 1], :300]
    connection = receiver.transport.connect(source.endpoint, [Span(900, 10, 100), Span(0, 300, 300)])
    connection.read([3, 1], [0, 2])
    connection.close()
    assert torch.equal(receiver.pool, expected)


SERVE_POOLS = """
import sys, torch
from pdspec.core.config import TransferConfig
from pdspec.transfer.select import open_transport
pool = torch.ones(4, 1000, dtype=torch.uint8)
transports = [open_transport(TransferConfig(backend), pool, "child") for backend in sys.argv[1:]]
print(*(transport.metadata.hex() for transport in transports), flush=True)
sys.stdin.read()
"""


def watch(transport):
    """The calls that are made on its connections, with their results."""
    calls = []
    connect = transport.connect

    def watched(peer):
        connection = connect(peer)
        alive = connection.alive
        close = connection.close

        def watched_alive():
            calls.append(alive())
            return calls[-1]

        def watched_close():
            close()
            calls.append("closed")

        connection.alive = watched_alive
        connection.close = watched_close
        return connection

    transport.connect = watched
    return calls


def test_a_killed_peers_connection_is_closed_with_no_further_read(side, monkeypatch):
    monkeypatch.setattr(reader, "_CHECK_SECONDS", 0.02)
    backends = ["zmq", "nixl"] if HAS_NIXL else ["zmq"]
    receivers = [side(backend, 4, 1000) for backend in backends]
    calls = [watch(receiver.transport) for receiver in receivers]
    command = [sys.executable, "-c", SERVE_POOLS, *backends]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        for receiver, metadata in zip(receivers, peer.stdout.readline().split(), strict=True):
            assert receiver.read(Endpoint("", "127.0.0.1", "child", bytes.fromhex(metadata)), [1], [2]) is None
        pools = [receiver.pool.clone() for receiver in receivers]
        wait_until(lambda: all(len(each) > 2 for each in calls))
        assert all(set(each) == {True} for each in calls)
        peer.send_signal(signal.SIGKILL)
    wait_until(lambda: all(each[-2:] == [False, "closed"] for each in calls))
    wait_until(lambda: not any(receiver.reader._peers for receiver in receivers))
    assert all(torch.equal(receiver.pool, pool) for receiver, pool in zip(receivers, pools, strict=True))


@pytest.mark.skipif(not HAS_NIXL, reason="NIXL is for Linux")
def test_nixl_knows_a_peer_on_its_own_machine(side):
    source = side("nixl", 4)
    receiver = side("nixl", 4)
    with contextlib.closing(receiver.transport.connect(source.endpoint)) as connection:
        assert connection.link.description == "UCX, within one machine"


def test_staging_works_with_the_pools_device_current(monkeypatch):
    current = []
    seen = []

    @contextlib.contextmanager
    def using(device):
        current.append(device)
        yield
        current.pop()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.empty, torch.Tensor.copy_):
                seen.append(list(current))
            return function(*args, **(kwargs or {}))

    monkeypatch.setattr(staging, "using", using)
    pages = StagedPages(torch.zeros(2, 8, dtype=torch.uint8))
    with Watch():
        pages.fetch([1], [(0, 8)])
        with pages.fill([1], [(0, 8)]):
            pass
    assert seen == [[pages.pool.device]] * 4
