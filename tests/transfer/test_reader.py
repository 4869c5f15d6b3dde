"""Batches, deadlines and measurements, over a link whose speed the test sets. The clock moves only when told to."""

import logging
import queue
import threading
from types import SimpleNamespace

import pytest

from pdspec.core.errors import TransferError
from pdspec.core.messages import Endpoint, KvTransfer, Pulled
from pdspec.transfer import reader
from pdspec.transfer.links import LinkInfo
from pdspec.transfer.receiver import KvReceiver
from tests.support.client import wait_until

PEER = Endpoint("test", "prefill-host", "boot", b"")
PAGE_BYTES = 1 << 20
BATCH_PAGES = 8
TIMEOUT = 20


class FakeTransport:
    """A transport and its one connection. Each call waits until the test lets it end."""

    def __init__(self):
        self.now = 0.0
        self.seconds_per_page = 0.001
        self.link = LinkInfo("a test link", gpu=True, advice="try another")
        self.calls = []
        self.allowed = threading.Semaphore(0)
        self.error = None
        self.peer_alive = True
        self.checks = 0
        self.closed = False

    def connect(self, peer):
        return self

    def read(self, remote, local):
        self.calls.append(list(local))
        assert self.allowed.acquire(timeout=60)
        self.now += self.seconds_per_page * len(local)
        if self.error:
            raise TransferError(self.error)

    def alive(self):
        self.checks += 1
        return self.peer_alive

    def close(self):
        self.closed = True


class Pool:
    total = 8 * BATCH_PAGES

    def __init__(self):
        self.held = set()
        self.hold = self.held.update
        self.release = self.held.difference_update


class Decode:
    """A KvReceiver, driven as the engine drives it."""

    def __init__(self, transport):
        self.transport = transport
        self.pool = Pool()
        self.ended = queue.SimpleQueue()
        self.receiver = KvReceiver(transport, self.pool, 1, PAGE_BYTES, TIMEOUT, self.ended.put)

    def pull(self, id, pages):
        sequence = SimpleNamespace(id=id, tokens=[0] * len(pages), pages=list(pages), computed=0, hits=0)
        self.receiver.pull(sequence, KvTransfer(PEER, 0, tuple(pages), first_token=1))

    def await_call(self, number):
        wait_until(lambda: len(self.transport.calls) >= number)

    def end_reads(self, count):
        for _ in range(count):
            self.receiver.end(self.ended.get(timeout=60))
        return self.receiver.finished()

    def probe(self):
        self.transport.allowed.release(1000)
        self.receiver.probe("probe", PEER)
        assert self.end_reads(1) == [Pulled("probe", "")]


@pytest.fixture
def decode(monkeypatch):
    transport = FakeTransport()
    monkeypatch.setattr(reader, "time", SimpleNamespace(monotonic=lambda: transport.now))
    monkeypatch.setattr(reader, "_CHECK_SECONDS", 0.01)
    decode = Decode(transport)
    yield decode
    transport.allowed.release(1000)
    decode.receiver.close()


def queue_behind_one_read(decode, requests):
    """Requests r0, r1, ... of three pages each, from page 10 on."""
    decode.pull("first", [1])
    decode.await_call(1)
    for number in range(requests):
        decode.pull(f"r{number}", range(10 + 3 * number, 13 + 3 * number))


def test_queued_reads_go_as_one_call_within_the_bound(decode):
    queue_behind_one_read(decode, 4)
    decode.receiver.abandon("r1")
    decode.transport.allowed.release(3)
    assert decode.end_reads(4) == [Pulled(id, "") for id in ("first", "r0", "r2", "r3")]
    assert decode.transport.calls == [[1], [10, 11, 12, 16, 17, 18], [19, 20, 21]]
    assert decode.receiver.bytes_received == 10 * PAGE_BYTES
    assert decode.receiver.seconds == pytest.approx(decode.transport.now)
    assert not decode.pool.held


def test_a_failed_call_fails_each_read_in_it_and_closes_the_connection(decode):
    queue_behind_one_read(decode, 2)
    decode.transport.allowed.release()
    decode.await_call(2)
    decode.transport.error = "the link is down"
    decode.transport.allowed.release()
    assert [event.error for event in decode.end_reads(3)] == ["", "the link is down", "the link is down"]
    assert decode.transport.closed
    assert not decode.pool.held


def test_a_stuck_peer_fails_all_its_requests_and_holds_one_batch(decode):
    queue_behind_one_read(decode, 10)
    decode.transport.allowed.release()
    decode.await_call(2)
    decode.transport.now += TIMEOUT - 1
    assert decode.end_reads(1) == [Pulled("first", "")]

    decode.transport.now += 2
    events = decode.receiver.finished()
    assert len(events) == 10
    assert all("--disaggregation-transfer-timeout" in event.error for event in events)
    assert decode.pool.held == set(range(10, 16))
    assert decode.receiver.stalled_pages == 6
    decode.pull("late", [50])
    assert "stuck" in decode.receiver.finished()[0].error

    decode.transport.allowed.release()
    decode.end_reads(2)
    assert not decode.pool.held


def test_a_slow_link_that_makes_progress_fails_nobody(decode):
    """A full batch would take 32 s, and the last request waits for two minutes."""
    decode.transport.seconds_per_page = 4
    decode.pull("first", [1])
    decode.await_call(1)
    decode.pull("long", range(10, 34))
    decode.pull("last", [40, 41, 42, 43, 44])
    calls = 0
    while sum(map(len, decode.transport.calls[:calls])) < 30:
        calls += 1
        decode.await_call(calls)
        assert len(decode.transport.calls[calls - 1]) * decode.transport.seconds_per_page < TIMEOUT
        assert decode.receiver.finished() == []
        decode.transport.allowed.release()
    assert decode.end_reads(5) == [Pulled(id, "") for id in ("first", "long", "last")]


def test_an_idle_peer_is_neither_stuck_nor_dropped(decode):
    decode.probe()
    decode.transport.now += 100 * TIMEOUT
    checks = decode.transport.checks
    wait_until(lambda: decode.transport.checks > checks + 1)
    decode.pull("next", [1])
    assert decode.end_reads(1) == [Pulled("next", "")]
    assert not decode.transport.closed


def test_a_gone_peer_is_closed_but_not_under_a_read(decode):
    decode.pull("first", [1])
    decode.await_call(1)
    decode.transport.peer_alive = False
    decode.transport.now += 2 * TIMEOUT
    assert decode.receiver.finished()[0].error
    decode.receiver.abandon("first")
    assert not decode.transport.closed
    decode.transport.allowed.release()
    wait_until(lambda: decode.transport.closed)


@pytest.mark.parametrize(
    ("speed", "link", "level", "ending"),
    [
        (50e9, {}, logging.INFO, "at 50 GB/s, through a test link"),
        (
            0.3e9,
            {},
            logging.WARNING,
            "at 0.3 GB/s, through a test link: a GPU computes KV faster than that; try another",
        ),
        (0.3e9, {"gpu": False}, logging.INFO, "at 0.3 GB/s, through a test link"),
        (9e9, {"obstacles": ("it rains",)}, logging.WARNING, "CUDA IPC cannot be used, as it rains"),
    ],
)
def test_a_pair_is_measured_once_and_a_slow_one_is_a_warning(decode, caplog, speed, link, level, ending):
    decode.transport.seconds_per_page = PAGE_BYTES / speed
    decode.transport.link = decode.transport.link._replace(**link)
    with caplog.at_level(logging.INFO, "pdspec"):
        decode.probe()
        decode.probe()
    (record,) = (record for record in caplog.records if "prefill-host" in record.message)
    assert record.levelno == level
    assert record.message.endswith(ending)
    assert {page for call in decode.transport.calls for page in call} == {0}
    assert decode.receiver.bytes_received == 0
