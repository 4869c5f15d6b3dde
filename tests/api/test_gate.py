"""What every response passes: its count, its log line, CORS and the key."""

import dataclasses
import logging

import pytest

from pdspec.api.frontend import Frontend
from pdspec.core.config import Security
from pdspec.core.errors import OverloadedError
from tests.support import cluster as clusters
from tests.support.client import Client, generate_body, wait_until
from tests.support.cluster import PLAIN, TOKEN, split
from tests.support.raw_client import connect, post_head, read_response

KEY = "an-api-key"
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def server(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clusters, "Security", lambda **given: dataclasses.replace(Security(**given), api_key=KEY))
        with split(tiny, PLAIN, balancer=f"--allowed-origins {ORIGIN}") as server:
            yield server


def with_headers(server, **headers):
    client = Client(server.url)
    client.headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return client


def test_either_header_may_hold_the_key(server):
    assert with_headers(server, x_api_key=KEY).call("/v1/models")[0] == 200
    assert with_headers(server, x_api_key=KEY, authorization="Bearer none").call("/v1/models")[0] == 200
    assert with_headers(server, x_api_key="none", authorization=f"Bearer {KEY}").call("/v1/models")[0] == 200
    assert with_headers(server, x_api_key=KEY).call("/admin/requests")[0] == 401
    status, response = with_headers(server, x_api_key="none").call("/v1/models")
    assert status == 401
    assert "x-api-key" in response["error"]["message"]


def test_every_response_is_counted_by_route_and_status(server, monkeypatch):
    def counts(route, status, send):
        before = server.metric("http_responses_total", route=route, status=str(status))
        send()
        wait_until(lambda: server.metric("http_responses_total", route=route, status=str(status)) == before + 1, 5)

    def fail_with(error):
        def fail(*args):
            raise error

        with monkeypatch.context() as patch:
            patch.setattr(Frontend, "_admit", fail)
            server.call("/generate", generate_body("a"))

    head = post_head("/generate", 100).replace(b"\r\n", f"\r\nx-api-key: {KEY}\r\n".encode(), 1)
    counts("/generate", 200, lambda: list(server.stream("/generate", generate_body("a", 2))))
    counts("/v1/completions", 400, lambda: server.call("/v1/completions", {}))
    counts("/generate", 401, lambda: Client(server.url).call("/generate", {}))
    counts("/v1/models/{id}", 404, lambda: server.call("/v1/models/some/name"))
    counts("other", 404, lambda: server.call("/made/up"))
    counts("/generate", 429, lambda: fail_with(OverloadedError("full")))
    counts("/generate", 499, lambda: connect(server, head).close())
    counts("/generate", 500, lambda: fail_with(ZeroDivisionError()))
    assert "made/up" not in server.ok("/metrics")


def test_every_route_has_its_own_label(server):
    for path in server.ok("/openapi.json")["paths"]:
        Client(server.url).call(path.replace("{id}", "a"))
        assert server.metric("http_responses_total", route=path)


def test_refusals_with_the_only_decode_worker_cordoned_are_counted_and_logged(server, caplog):
    caplog.set_level(logging.INFO, "pdspec")
    server.ok("/admin/configure", {"url": server.urls[1], "cordon": True})
    try:
        wait_until(lambda: not server.ready())
        for index in range(5):
            client = with_headers(server, x_api_key=TOKEN, x_request_id=f"refused-{index}")
            assert client.call("/generate", generate_body("a"))[0] == 503
        assert server.metric("http_responses_total", route="/generate", status="503") == 5
        assert server.metric("http_responses_total", route="/ready", status="503")
    finally:
        server.ok("/admin/configure", {"url": server.urls[1], "cordon": False})
        wait_until(server.ready)
    lines = [record for record in caplog.records if record.name == "pdspec.api.gate"]
    assert [record.request for record in lines] == [f"refused-{index}" for index in range(5)]
    assert "cordoned" in lines[0].getMessage()


def preflight(server, origin):
    head = f"OPTIONS /v1/messages HTTP/1.1\r\nOrigin: {origin}\r\nAccess-Control-Request-Method: POST\r\n"
    with connect(
        server, f"{head}Access-Control-Request-Headers: x-api-key, anthropic-version\r\n\r\n".encode()
    ) as sock:
        return read_response(sock)[0]


def test_a_preflight_needs_no_key(server):
    assert preflight(server, ORIGIN) == 200
    assert preflight(server, "https://other.example") == 400


@pytest.mark.parametrize(
    ("key", "body", "status"), [(KEY, generate_body("a") | {"stream": True}, 200), (KEY, {}, 400), ("none", {}, 401)]
)
def test_a_named_origin_may_read_streams_and_errors(server, key, body, status):
    for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.example", None)):
        response = with_headers(server, x_api_key=key, origin=origin).send("/generate", body).getresponse()
        response.read()
        assert (response.status, response.getheader("access-control-allow-origin")) == (status, allowed)
        assert "X-Request-Id" in response.getheader("access-control-expose-headers")
