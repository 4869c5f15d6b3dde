"""pdspec's commands as real processes."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.support.client import Client, wait_until

HAS_NIXL = importlib.util.find_spec("nixl_cu13") is not None
TRANSPORTS = [pytest.param("nixl", marks=pytest.mark.skipif(not HAS_NIXL, reason="NIXL is for Linux")), "zmq"]


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


class Process(Client):
    def __init__(self, command, port=None, key=None, env=None, host="127.0.0.1", prefix=(), python=sys.executable):
        self.port = port or free_port()
        super().__init__(f"http://{host}:{self.port}", key)
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        argv = [*prefix, python, "-m", *command.split(), "--port", str(self.port)]
        self.process = subprocess.Popen(argv, stdout=self._log, stderr=subprocess.STDOUT, env=os.environ | (env or {}))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        print(self.log())
        self._log.close()

    def log(self):
        with open(self._log.name) as file:  # noqa: PTH123
            return file.read()

    def family(self):
        """The process and all its descendants."""
        if self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def wait_for_all_roles(self):
        """For `pdspec up`, which is ready as soon as decode can serve alone."""
        self.wait_ready()
        wait_until(lambda: "pdspec is serving" in self.log(), 120)
        return self

    def wait_ready(self):
        # Each probe takes time from the processes that are starting.
        wait_until(lambda: self.process.poll() is not None or self.ready(), 180, interval=0.1)
        assert self.process.poll() is None, f"it ended before it was ready:\n{self.log()[-2000:]}"
        return self


def gone(processes):
    def dead(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(dead, processes))
