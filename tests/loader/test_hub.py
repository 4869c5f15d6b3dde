"""Downloads, through the real client, from a hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.loader import hub

OLD, NEW = "a" * 40, "b" * 40
REPOSITORY = "org/model"


class Hub(BaseHTTPRequestHandler):
    """Each file's content names it and its commit."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").removeprefix(f"/{REPOSITORY}/").split("/")
        route, revision, name = [*parts, "", ""][:3]
        commit = self.server.main if revision in ("main", "") else revision
        status, headers, content = 200, {"X-Repo-Commit": commit}, {"id": REPOSITORY, "sha": commit}
        if route == "tree":
            content = [{"type": "file", "path": each, "size": 1, "oid": each} for each in self.server.files]
        elif route == "resolve" and name in self.server.files:
            content = {"name": name, "commit": commit}
        elif route == "resolve":
            status = 404
            headers["X-Error-Code"] = "EntryNotFound"
        body = json.dumps(content).encode()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main = OLD
        server.files = ["config.json", "tokenizer.json", "model.safetensors"]
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def source(tmp_path):
    return ModelSource(REPOSITORY, download_dir=str(tmp_path))


def commits(source):
    weights = hub.fetch_weights(source) / "model.safetensors"
    tokenizer = hub.fetch(source, hub.TEXT_FILES) / "tokenizer.json"
    return {hub.read_config(source)["commit"], hub.read_json(weights)["commit"], hub.read_json(tokenizer)["commit"]}


def restart():
    hub._commit.cache_clear()
    hub._download.cache_clear()


def test_a_branch_that_moves_during_a_launch_does_not_mix_commits(server, source):
    hub.read_config(source)
    server.main = NEW
    assert commits(source) == {OLD}
    restart()
    assert commits(source) == {NEW}


def test_a_revision_is_honoured(server, tmp_path):
    assert commits(ModelSource(REPOSITORY, NEW, str(tmp_path))) == {NEW}


def test_a_repository_may_hold_only_a_tokenizer(server, source):
    server.files = ["tokenizer.json"]
    assert hub.read_json(hub.fetch(source, hub.TEXT_FILES) / "tokenizer.json")["commit"] == OLD


def test_offline_a_downloaded_model_opens_and_another_is_named(server, source, monkeypatch):
    commits(source)
    restart()
    server.main = NEW
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert commits(source) == {OLD}
    with pytest.raises(ConfigError, match="org/other is not a folder, and the hub did not provide it"):
        hub.read_config(ModelSource("org/other", download_dir=source.download_dir))
