"""Images by URL. Every address here is a server of the test's own."""

import contextlib
import gzip
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pdspec.api.images import fetch, loader
from pdspec.core.errors import ConfigError
from pdspec.launch.flags import lb_parser
from tests.support.cluster import colocated
from tests.support.pictures import image_part, noise, question, saved

CHAT = "/v1/chat/completions"
FILE = saved(noise(12, 8))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        route, _, argument = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(route, 200))
        if route in ("to", "loop"):
            self.send_header("Location", argument or self.path)
        if route == "gzip":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(gzip.compress(FILE) if route == "gzip" else FILE)
            while route in ("endless", "slow"):
                self.wfile.write(bytes(1 << 20 if route == "endless" else 1))
                time.sleep(0.001)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def web_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def listed():
    with web_server() as server:
        yield server


@pytest.fixture(scope="module")
def unlisted():
    with web_server() as server:
        yield server


@pytest.fixture(scope="module")
def server(case, listed):
    with colocated(case("qwen3-vl").target, balancer=f"--allowed-media-domains {listed.host}") as server:
        yield server


def refusal(server, *urls):
    status, response = server.call(CHAT, question(*map(image_part, urls)))
    assert status == 400, response
    return response["error"]["message"]


def test_a_listed_host_is_fetched_from_and_learns_no_key(server, listed):
    expected = server.ok(CHAT, question(FILE))["choices"]
    for path in ("a.png", "to?/a.png", f"to?http://{listed.host}/to?/a.png"):
        assert server.ok(CHAT, question(image_part(f"http://{listed.host}/{path}")))["choices"] == expected
    block = {"type": "image", "source": {"type": "url", "url": f"http://{listed.host}/a.png"}}
    count = server.ok("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": [block]}]})
    assert count["input_tokens"] == server.ok(CHAT, question(FILE))["usage"]["prompt_tokens"]
    assert not any("Authorization" in headers for headers in listed.seen)


def test_no_other_host_is_reached(server, listed, unlisted):
    problem = f"http://{unlisted.host}, which is not among --allowed-media-domains"
    for url in (
        f"http://{unlisted.host}/a.png",
        f"http://{listed.host}@{unlisted.host}/",
        f"http://{unlisted.host}#{listed.host}",
    ):
        assert refusal(server, url) == f"messages.0.content.0: is at {problem}"
    for target in (f"http://{unlisted.host}/a.png", f"//{unlisted.host}/a.png"):
        assert refusal(server, f"http://{listed.host}/to?{target}") == f"messages.0.content.0: redirects to {problem}"
    assert "redirects to ftp://" in refusal(server, f"http://{listed.host}/to?ftp://{listed.host}/a.png")
    assert not unlisted.seen


def test_size_time_and_redirects_are_limited(server, listed, monkeypatch):
    url = f"http://{listed.host}"
    assert "over the limit of 33554432 bytes" in refusal(server, f"{url}/endless")
    assert "redirects more than 3 times" in refusal(server, f"{url}/loop")
    assert "its server answered 404" in refusal(server, f"{url}/missing")
    assert "is not a PNG" in refusal(server, f"{url}/gzip")  # it is never inflated
    assert "could not be fetched" in refusal(server, "http://[")
    monkeypatch.setattr(loader, "MAX_REQUEST_BYTES", 2 * len(FILE))
    assert "takes the request's images over the limit" in refusal(server, f"{url}/a", f"{url}/b", f"{url}/c")
    monkeypatch.setattr(fetch, "FETCH_SECONDS", 0.2)
    assert "was not fetched within 0.2 s" in refusal(server, f"{url}/slow")


def test_a_host_without_a_port_has_them_all(case, listed):
    with colocated(case("qwen3-vl").target, balancer="--allowed-media-domains a.example,127.0.0.1") as server:
        assert server.call(CHAT, question(image_part(f"http://{listed.host}/a.png")))[0] == 200


@pytest.mark.parametrize("value", ["*", "*.example.com", "https://example.com", "example.com/images", ""])
def test_the_flag_takes_only_hosts(value):
    with pytest.raises(ConfigError, match="is not a host"):
        lb_parser().parse_args(["--allowed-media-domains", value])
