"""Batches, deadlines and measurements, over a link whose speed the test sets. The clock moves only when told to."""

import logging
import queue
import threading
from types import SimpleNamespace

import pytest

from pdspec.core.errors import TransferError
from pdspec.core.messages import Endpoint, Handoff, Pulled
from pdspec.transfer import reader as puller
from pdspec.transfer.links import LinkInfo
from pdspec.transfer.receiver import Arrivals
from tests.support.client import wait_until

PEER = Endpoint("test", "prefill-host", "boot", b"")
PAGE_BYTES = 1 << 20
BATCH_PAGES = 8
TIMEOUT = 20


class Link:
    """A transport and its one connection. Each post waits until the test lets it end."""

    def __init__(self):
        self.now = 0.0
        self.seconds_per_page = 0.001
        self.link = LinkInfo("a test link", gpu=True, advice="try another")
        self.posts = []
        self.allowed = threading.Semaphore(0)
        self.error = None
        self.peer_alive = True
        self.checks = 0
        self.closed = False

    def connect(self, peer):
        return self

    def read(self, remote, local):
        self.posts.append(list(local))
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
    """Arrivals, driven as the engine drives it."""

    def __init__(self, link):
        self.link = link
        self.pool = Pool()
        self.ended = queue.SimpleQueue()
        self.arrivals = Arrivals(link, self.pool, 1, PAGE_BYTES, TIMEOUT, self.ended.put)

    def pull(self, id, pages):
        sequence = SimpleNamespace(id=id, tokens=[0] * len(pages), pages=list(pages), computed=0, hits=0)
        self.arrivals.pull(sequence, Handoff(PEER, 0, tuple(pages), first_token=1))

    def await_post(self, number):
        wait_until(lambda: len(self.link.posts) >= number)

    def end_reads(self, count):
        for _ in range(count):
            self.arrivals.end(self.ended.get(timeout=60))
        return self.arrivals.finished()

    def probe(self):
        self.link.allowed.release(1000)
        self.arrivals.probe("probe", PEER)
        assert self.end_reads(1) == [Pulled("probe", "")]


@pytest.fixture
def decode(monkeypatch):
    link = Link()
    monkeypatch.setattr(puller, "time", SimpleNamespace(monotonic=lambda: link.now))
    monkeypatch.setattr(puller, "_CHECK_SECONDS", 0.01)
    decode = Decode(link)
    yield decode
    link.allowed.release(1000)
    decode.arrivals.close()


def queue_behind_one_read(decode, requests):
    """Requests r0, r1, ... of three pages each, from page 10 on."""
    decode.pull("first", [1])
    decode.await_post(1)
    for number in range(requests):
        decode.pull(f"r{number}", range(10 + 3 * number, 13 + 3 * number))


def test_queued_reads_go_as_one_post_within_the_bound(decode):
    queue_behind_one_read(decode, 4)
    decode.arrivals.abandon("r1")
    decode.link.allowed.release(3)
    assert decode.end_reads(4) == [Pulled(id, "") for id in ("first", "r0", "r2", "r3")]
    assert decode.link.posts == [[1], [10, 11, 12, 16, 17, 18], [19, 20, 21]]
    assert decode.arrivals.bytes_received == 10 * PAGE_BYTES
    assert decode.arrivals.seconds == pytest.approx(decode.link.now)
    assert not decode.pool.held


def test_a_failed_post_fails_each_read_in_it_and_closes_the_connection(decode):
    queue_behind_one_read(decode, 2)
    decode.link.allowed.release()
    decode.await_post(2)
    decode.link.error = "the link is down"
    decode.link.allowed.release()
    assert [event.error for event in decode.end_reads(3)] == ["", "the link is down", "the link is down"]
    assert decode.link.closed
    assert not decode.pool.held


def test_a_stuck_peer_fails_all_its_requests_and_holds_one_batch(decode):
    queue_behind_one_read(decode, 10)
    decode.link.allowed.release()
    decode.await_post(2)
    decode.link.now += TIMEOUT - 1
    assert decode.end_reads(1) == [Pulled("first", "")]

    decode.link.now += 2
    events = decode.arrivals.finished()
    assert len(events) == 10
    assert all("--disaggregation-transfer-timeout" in event.error for event in events)
    assert decode.pool.held == set(range(10, 16))
    assert decode.arrivals.stalled_pages == 6
    decode.pull("late", [50])
    assert "stuck" in decode.arrivals.finished()[0].error

    decode.link.allowed.release()
    decode.end_reads(2)
    assert not decode.pool.held


def test_a_slow_link_that_makes_progress_fails_nobody(decode):
    """A whole batch would take 32 s, and the last request waits for two minutes."""
    decode.link.seconds_per_page = 4
    decode.pull("first", [1])
    decode.await_post(1)
    decode.pull("long", range(10, 34))
    decode.pull("last", [40, 41, 42, 43, 44])
    posts = 0
    while sum(map(len, decode.link.posts[:posts])) < 30:
        posts += 1
        decode.await_post(posts)
        assert len(decode.link.posts[posts - 1]) * decode.link.seconds_per_page < TIMEOUT
        assert decode.arrivals.finished() == []
        decode.link.allowed.release()
    assert decode.end_reads(5) == [Pulled(id, "") for id in ("first", "long", "last")]


def test_an_idle_peer_is_neither_stuck_nor_dropped(decode):
    decode.probe()
    decode.link.now += 100 * TIMEOUT
    checks = decode.link.checks
    wait_until(lambda: decode.link.checks > checks + 1)
    decode.pull("next", [1])
    assert decode.end_reads(1) == [Pulled("next", "")]
    assert not decode.link.closed


def test_a_gone_peer_is_closed_but_not_under_a_read(decode):
    decode.pull("first", [1])
    decode.await_post(1)
    decode.link.peer_alive = False
    decode.link.now += 2 * TIMEOUT
    assert decode.arrivals.finished()[0].error
    decode.arrivals.abandon("first")
    assert not decode.link.closed
    decode.link.allowed.release()
    wait_until(lambda: decode.link.closed)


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
    decode.link.seconds_per_page = PAGE_BYTES / speed
    decode.link.link = decode.link.link._replace(**link)
    with caplog.at_level(logging.INFO, "pdspec"):
        decode.probe()
        decode.probe()
    (record,) = (record for record in caplog.records if "prefill-host" in record.message)
    assert record.levelno == level
    assert record.message.endswith(ending)
    assert {page for post in decode.link.posts for page in post} == {0}
    assert decode.arrivals.bytes_received == 0
