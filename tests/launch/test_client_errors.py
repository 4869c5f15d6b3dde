"""`chat` and `bench` against a server that they cannot use: each names the cause, and fails."""

import contextlib
import dataclasses
import http.server
import io
import json
import threading

import pytest

from pdspec.api.app import create_app
from pdspec.bench import load
from pdspec.launch import chat
from pdspec.launch.cli import main
from pdspec.launch.http import bind, url_of
from tests.support import cluster

BENCH = "bench --num-prompts 1 --prompt-words 2"
each_command = pytest.mark.parametrize("command", ["chat", BENCH])
MODELS = 200, json.dumps({"data": [{"id": "model"}]})


@pytest.fixture(scope="module")
def keyed(tiny):
    def with_key(frontend, security, **options):
        return create_app(frontend, dataclasses.replace(security, api_key="right"), **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "create_app", with_key)
        with cluster.colocated(tiny, cluster.PLAIN) as server:
            yield server.url


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.delenv("PDSPEC_API_KEY", raising=False)

    def run(line, typed="Hello\n", *words):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        status = main([*line.split(), "--max-tokens", "2", *words])
        return status, capsys.readouterr()

    return run


@contextlib.contextmanager
def other_server(get, post):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.respond(*get)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.respond(*post)

        def respond(self, status, body, *headers):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@each_command
def test_a_missing_or_wrong_key_names_the_flag_before_anything_is_typed(run, keyed, command):
    status, printed = run(f"{command} --url {keyed}", "")
    assert (status, printed.err) == (1, f"pdspec: {keyed} needs an API key; give --api-key, or set PDSPEC_API_KEY\n")
    status, printed = run(f"{command} --url {keyed} --api-key wrong", "")
    assert status == 1
    assert "refused the API key; check --api-key" in printed.err
    status, printed = run(f"{command} --url {keyed}", "", "--api-key", "sec\nret")
    assert status == 2
    assert "ret" not in printed.err
    assert run(f"{command} --url {keyed}/v1/ --api-key right")[0] == 0


@each_command
def test_a_dead_or_frozen_server_and_a_bad_url(run, command, monkeypatch):
    with bind("127.0.0.1", 0) as sock:
        url = url_of(sock)
        status, printed = run(f"{command} --url {url}", "")
        assert status == 1
        assert f"cannot reach {url}: Connection refused; check --url" in printed.err
        sock.listen()
        for module in (chat, load):
            monkeypatch.setattr(module, "CHECK_SECONDS", 0.05)
        status, printed = run(f"{command} --url {url}", "")
        assert status == 1
        assert f"cannot reach {url}: it did not respond in time" in printed.err
    for url in ("127.0.0.1:8000", "http://127.0.0.1:port", "http://"):
        status, printed = run(f"{command} --url {url}")
        assert status == 2
        assert "--url takes a URL such as" in printed.err


@each_command
@pytest.mark.parametrize(
    ("post", "said"),
    [
        ((401, "no"), "needs an API key"),
        ((404, "nothing here"), "404: nothing here"),
        ((502, "<html>\n<h1>Bad Gateway</h1>"), "502: <html> <h1>Bad Gateway</h1>"),
        ((503, '{"error": {"message": "no decode worker is up"}}'), "503: no decode worker is up\n"),
        ((200, 'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'), "ended"),
        ((200, "ff\r\ndata: {", ("Transfer-Encoding", "chunked")), "complete"),
    ],
)
def test_a_chat_that_is_refused_or_cut_short_fails(run, command, post, said):
    with other_server(MODELS, post) as url:
        status, printed = run(f"{command} --url {url}")
    assert status == 1
    assert said in printed.err


def test_chat_goes_on_after_one_bad_message_and_then_fails(run, keyed):
    status, printed = run(f"chat --url {keyed} --api-key right", "long " * 999 + "\nHello\n")
    assert status == 1
    assert "is longer than the model's context length" in printed.err
    assert "1 of the messages got no complete response" in printed.err
    assert printed.out.count(" tokens, first after") == 1


def test_bench_tries_every_server_before_it_measures_one(run, keyed):
    with bind("127.0.0.1", 0) as dead:
        status, printed = run(f"{BENCH} --model any --api-key right --url first={keyed} {url_of(dead)}")
    assert status == 1
    assert "cannot reach" in printed.err
    assert "first" not in printed.err  # the title of its progress bar
