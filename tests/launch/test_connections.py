"""A client that stops sending or reading loses its connection, and an idle one keeps it."""

import asyncio
import contextlib
import gc
import json
import socket
import time
import weakref

import pytest

from pdspec.launch import connections
from tests.support.client import generate_body, wait_until
from tests.support.cluster import PLAIN, colocated
from tests.support.raw_client import connect, post_head, read_response

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
PATIENCE = 0.3


@pytest.fixture(scope="module")
def cluster(tiny):
    with colocated(tiny, PLAIN) as server:
        # Connections inherit this, so that the kernel takes little of a response.
        server._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        server.generate("a", 1)
        yield server


@pytest.fixture
def server(cluster, monkeypatch):
    monkeypatch.setattr(connections, "_PATIENCE_SECONDS", PATIENCE)
    monkeypatch.setattr("pdspec.api.responses._GRACE_SECONDS", 0)
    return cluster


def connection_of(server, sock):
    """The server's side of it, for as long as it is open."""
    open_now = list(server._server.server_state.connections)
    return next((each for each in open_now if each.client == sock.getsockname()), None)


def assert_reset(sock):
    """Without reading, as that would let a plain close go through."""
    wait_until(lambda: sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), 20)


def large_response(**fields):
    body = {"prompt": "a" * 400, "echo": True, "n": 8, "logprobs": 5, "max_tokens": 1} | fields
    raw = json.dumps(body).encode()
    return post_head("/v1/completions", len(raw)) + raw


@pytest.mark.parametrize(
    "sent",
    [
        b"POST /gen",
        b"POST /generate HTTP/1.1\r\nHost: a\r\n",
        post_head("/generate", 100) + b'{"text": ',
        post_head("/nowhere", 100) + b"refused before its end",
        HEALTH + b"GET /hea",
    ],
)
def test_a_client_that_stops_sending_is_dropped(server, sent):
    with connect(server, sent) as sock:
        assert_reset(sock)


def test_a_trickle_is_dropped_but_a_slow_link_is_not(server, monkeypatch):
    monkeypatch.setattr(connections, "_PATIENCE_SECONDS", 0.6)
    body = json.dumps(generate_body("a", 1)).encode().ljust(1500)

    def send_slowly():
        with connect(server, post_head("/generate", len(body))) as sock:
            for start in range(0, len(body), 100):
                sock.sendall(body[start : start + 100])
                time.sleep(0.05)
            return read_response(sock)[0]

    with pytest.raises(ConnectionError):
        send_slowly()
    monkeypatch.setattr(connections, "_PROGRESS_BYTES", 100)
    assert send_slowly() == 200


def test_endless_headers_are_refused(server, monkeypatch):
    monkeypatch.setattr(connections, "_MAX_HEAD_BYTES", 1000)
    with connect(server, b"GET /health HTTP/1.1\r\n" + b"A: b\r\n" * 200) as sock:
        assert read_response(sock)[0] == 400


@pytest.mark.parametrize("fields", [{}, {"stream": True, "timeout": 1}], ids=["finished", "stream"])
def test_a_client_that_never_reads_is_dropped(server, caplog, fields):
    with connect(server, large_response(**fields)) as sock:
        assert_reset(sock)
        wait_until(lambda: not connection_of(server, sock))
    assert not server.frontend.live
    assert "ASGI" not in caplog.text


def test_a_slow_reader_gets_all_of_a_finished_response(server, monkeypatch):
    monkeypatch.setattr(connections, "_PATIENCE_SECONDS", 0.6)
    with connect(server, large_response()) as sock:
        received = b""
        for _ in range(15):
            received += sock.recv(1 << 20)
            time.sleep(0.1)
        assert connection_of(server, sock).transport.get_write_buffer_size()
        while b'"usage"' not in received:
            received += sock.recv(1 << 20)


def test_an_idle_connection_is_kept_for_the_whole_timeout(server):
    with connect(server, HEALTH) as sock:
        assert read_response(sock)[0] == 200
        time.sleep(2 * PATIENCE)
        connection = connection_of(server, sock)
        assert 600 < connection.timeout_keep_alive_task.when() - connection.loop.time() < 620
        sock.sendall(HEALTH)
        assert read_response(sock)[0] == 200


def test_an_idle_connection_is_closed_after_it(tiny):
    with colocated(tiny, PLAIN, balancer="--timeout-keep-alive 0.4") as server, contextlib.ExitStack() as stack:
        began = time.monotonic()
        silent = stack.enter_context(connect(server))
        used = stack.enter_context(connect(server, HEALTH))
        assert read_response(used)[0] == 200
        used.sendall(b"\r\n")  # no request, but it stops uvicorn's own timer
        assert used.recv(1) == b""
        assert time.monotonic() - began > 0.39
        assert silent.recv(1) == b""


def test_a_closed_connection_is_freed_though_its_handler_outlived_it(cluster):
    with connect(cluster, HEALTH) as sock:
        assert read_response(sock)[0] == 200
        connection = weakref.ref(connection_of(cluster, sock))
        app = connection()._app

        async def outlive_the_connection(*arguments):
            await app(*arguments)
            while connection() in connection().connections:
                await asyncio.sleep(0.01)

        connection()._app = outlive_the_connection
        sock.sendall(HEALTH)
        assert read_response(sock)[0] == 200

    def is_freed():
        gc.collect()
        return connection() is None

    wait_until(is_freed, 20)
