"""Starts a server for one measurement, and reads its use of memory and processor."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

PDSPEC = [sys.executable, "-m", "pdspec"]


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    start_seconds: float

    def bench(self, *flags: str) -> dict[str, Any]:
        """The figures of one run of `pdspec bench`."""
        with tempfile.NamedTemporaryFile() as file:
            command = [*PDSPEC, "bench", "--url", self.url, "--output", file.name, *flags]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr}")
            figures: dict[str, Any] = json.load(file)["runs"][0]
            return figures

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def largest_resident_bytes(self) -> int:
        return max(process.memory_info().rss for process in self.processes())

    def idle_share_of_a_core(self, seconds: float = 10) -> float:
        def used() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in self.processes())

        before = used()
        time.sleep(seconds)
        return (used() - before) / seconds


@contextlib.contextmanager
def start(
    command: list[str],
    probe: str = "/ready",
    says: str = "",
    environment: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """The server has started once `probe` responds and its log has the text `says`."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        port = sock.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    began = time.monotonic()
    with tempfile.NamedTemporaryFile() as log:
        env = {**os.environ, **(environment or {})}
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, env=env)
        try:
            while not (says in Path(log.name).read_text() and _responds(url + probe)):
                if process.poll() is not None or time.monotonic() - began > 600:
                    output = Path(log.name).read_text()
                    raise SystemExit(f"{' '.join(command)} did not start:\n{output}")
                time.sleep(0.1)
            yield Server(url, psutil.Process(process.pid), time.monotonic() - began)
        finally:
            process.terminate()
            process.wait()


def _responds(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False
