"""A slow launch says what it is doing. Each stage is held until its line has come, so no test depends on speed."""

import asyncio
import hashlib
import http.server
import json
import logging
import threading
import types
from pathlib import Path

import pytest

from pdspec.core import progress
from pdspec.engine import costs
from pdspec.launch import serve, up
from pdspec.launch.cli import main
from pdspec.launch.flags import serve_parser
from pdspec.loader import modules
from pdspec.runner.check import fallback, steps
from tests.support.client import wait_until
from tests.support.cluster import make_config
from tests.support.processes import Process

COMMIT = "c0" * 20


@pytest.fixture
def prompt_reports(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "pdspec")
    for name in ("_FIRST_SECONDS", "_SHORTEST_PAUSE", "_LONGEST_PAUSE"):
        monkeypatch.setattr(progress, name, 0.01)


def test_a_quick_stage_says_nothing_and_leaves_no_thread(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "pdspec")
    monkeypatch.setattr(progress, "_FIRST_SECONDS", 600)
    with pytest.raises(KeyError), progress.stage("Failing"):
        raise KeyError
    assert "Failing" not in caplog.text
    assert "progress" not in [thread.name for thread in threading.enumerate()]


def test_only_the_innermost_stage_speaks(prompt_reports, caplog):
    with progress.stage("Outer"):
        with progress.stage("Inner", lambda: progress.share_of_bytes(1.5e9, 16e9)):
            wait_until(lambda: "Inner: 1.5 of 16.0 GB, " in caplog.text)
            caplog.clear()
            wait_until(lambda: caplog.text.count("Inner") > 10)
            assert caplog.text.count("Outer") <= 1  # which was on its way
        caplog.clear()
        wait_until(lambda: "Outer: " in caplog.text)


def test_each_slow_part_of_a_workers_launch_is_named(tiny, prompt_reports, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # so that costs are measured
    held = {
        "Importing PyTorch": (serve, "load_text"),
        "Starting the worker": (serve, "check_worker_fits"),
        "Checking the kernels": (fallback, "check_kernels"),
        "Loading weights: 0 of ": (modules, "_load_torch_tensors"),
        "Checking recorded steps": (steps, "_observe"),
        "Measuring step costs": (costs, "_Timer"),
    }

    def hold(line, module, name):
        function = getattr(module, name)

        def slow(*args):
            wait_until(lambda: line in caplog.text)
            return function(*args)

        monkeypatch.setattr(module, name, slow)

    for line, (module, name) in held.items():
        hold(line, module, name)
    monkeypatch.setattr(serve, "apply_network_settings", lambda config, *_: config)  # it sets this process's variables
    serve.load_engine(make_config(tiny, "--max-running-requests 2"), serve_parser().parse_args(["--model", str(tiny)]))
    assert [line for line in held if line not in caplog.text] == []


def test_up_says_how_many_workers_it_waits_for(prompt_reports, caplog):
    replicas = [up._Replica("decode", None, False) for _ in range(3)]
    for replica, url in zip(replicas, ["http://a", "http://b", ""], strict=True):
        replica.worker = types.SimpleNamespace(url=url)
    replicas[0].has_served = True

    async def wait():
        announcing = asyncio.create_task(up._announce(None, replicas, "", False))
        line = "Waiting for the workers: 1 of 3 ready, 1 not yet placed by Ray, "
        await asyncio.to_thread(wait_until, lambda: line in caplog.text)
        assert announcing.cancel()

    asyncio.run(wait())


def test_with_json_logs_the_cause_of_a_failed_launch_is_a_record(caplog, capsys):
    assert main(["up", "--ssl-certfile", "absent.pem", "--log-format", "json"]) == 2
    assert caplog.messages == ["--ssl-certfile and --ssl-keyfile go together"]
    assert "pdspec: " not in capsys.readouterr().err


def test_up_logs_a_stalled_download_as_json(tiny, tmp_path):
    files = {path.name: path.read_bytes() for path in Path(tiny).iterdir()}
    files["model.safetensors"] = bytes(25_000_000)
    listing = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
    files[COMMIT] = json.dumps(listing).encode()
    about = json.dumps({"id": "made/up", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
    over = threading.Event()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("?")[0].rpartition("/")[2]
            data = about if "/revision/" in self.path else files.get(name, b"")
            self.send_response(200 if data else 404)
            etag = hashlib.sha256(data).hexdigest()
            for header, value in {"X-Repo-Commit": COMMIT, "ETag": etag, "Content-Length": len(data)}.items():
                self.send_header(header, str(value))
            self.send_header("X-HF-Warning", "limits; You have no token")
            self.end_headers()
            return data

        def do_GET(self):
            data = self.do_HEAD()
            self.wfile.write(data[:12_000_000])
            if len(data) > 12_000_000:
                over.wait()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_TOKEN": "", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DOWNLOAD_TIMEOUT": "600"}
        try:
            with Process("pdspec up --model made/up --log-format json", env=env) as cluster:
                wait_until(lambda: " of 25 MB" in cluster.log() or cluster.process.poll() is not None, 120)
                lines = cluster.log().splitlines()
        finally:
            over.set()
            hub.shutdown()
    messages = [json.loads(line)["message"] for line in lines]
    assert messages[0] == "Starting a cluster for made/up"
    assert "You have no token" in messages
    assert messages[-1].startswith("Downloading made/up: ")
    assert " of 25 MB, " in messages[-1]
