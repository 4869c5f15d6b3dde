"""Finding a model's files: in a folder, or through the real client from a hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from pdspec.core.config import ModelSource
from pdspec.core.errors import ConfigError
from pdspec.launch.cli import main
from pdspec.loader import hub

OLD = "a" * 40
NEW = "b" * 40
REPOSITORY = "org/model"


class Hub(BaseHTTPRequestHandler):
    """Each file's content names it and its commit."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        parts = urlsplit(self.path).path.removeprefix("/api/models").removeprefix(f"/{REPOSITORY}/").split("/")
        route, revision = [*parts, ""][:2]
        name = "/".join(parts[2:])
        commit = self.server.main if revision in ("main", "") else revision
        status = 200
        headers = {"X-Repo-Commit": commit}
        content = {"id": REPOSITORY, "sha": commit}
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


def downloaded(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} - {"config.json"}


def test_sharded_pickles_are_downloaded_only_where_there_are_no_safetensors(server, source):
    pickles = {"pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin", "pytorch_model.bin.index.json"}
    server.files = ["config.json", "training_args.bin", *pickles]
    folder = hub.fetch_weights(source)
    assert downloaded(folder) == pickles
    assert len(hub.weight_files(folder)) == 2
    restart()
    server.main = NEW
    server.files.append("model.safetensors")
    assert downloaded(hub.fetch_weights(source)) == {"model.safetensors"}


def test_every_form_of_tokenizer_file_is_downloaded(server, source):
    server.files = ["tokenizer.model", "added_tokens.json", "additional_chat_templates/tool_use.jinja"]
    assert downloaded(hub.fetch(source, hub.TEXT_FILES)) == set(server.files)


OTHER_FORMATS = [
    (["model-Q4_K_M.gguf"], "holds its weights only as GGUF"),
    (["model-Q4_K_M.gguf", "config.json"], "holds its weights only as GGUF"),
    (["adapter_config.json", "adapter_model.safetensors", "tokenizer.json"], "is a LoRA adapter"),
]


@pytest.mark.parametrize(("files", "message"), OTHER_FORMATS)
def test_a_repository_in_another_format_is_refused_as_what_it_is(server, source, files, message):
    server.files = files
    for read in (hub.read_config, hub.fetch_weights):
        with pytest.raises(ConfigError, match=f"{REPOSITORY} {message}"):
            read(source)


@pytest.mark.parametrize(("files", "message"), OTHER_FORMATS)
def test_a_folder_in_another_format_is_refused_as_what_it_is(tmp_path, capsys, files, message):
    for name in files:
        (tmp_path / name).write_text("{}")
    assert main(["serve", "--model", str(tmp_path), "--port", "0"]) == 2
    assert f"{tmp_path} {message}" in capsys.readouterr().err


def test_a_gguf_folder_with_a_full_config_is_refused_as_what_it_is(tiny, tmp_path, capsys):
    shutil.copy(Path(tiny, "config.json"), tmp_path)
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert main(["serve", "--model", str(tmp_path), "--port", "0"]) == 2
    assert "only as GGUF" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "message"), [("a.gguf", "is a GGUF file"), ("a.safetensors", "is a file; give")])
def test_a_file_is_refused_as_what_it_is(tmp_path, capsys, name, message):
    (tmp_path / name).touch()
    assert main(["serve", "--model", str(tmp_path / name), "--port", "0"]) == 2
    assert f"{tmp_path / name} {message}" in capsys.readouterr().err
