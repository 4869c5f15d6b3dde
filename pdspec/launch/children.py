"""Workers as child processes of `pdspec up`."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from pdspec.launch.http import bind, url_of


class Child:
    """It exits when this process does, however that ends."""

    def __init__(self, flags: list[str], environment: Mapping[str, str], host: str = "127.0.0.1") -> None:
        with bind(host, 0) as sock:
            self.url = url_of(sock)
            command = [sys.executable, "-P", "-m", "pdspec", "serve", *flags]
            command += [f"--host={host}", f"--supervised-socket={sock.fileno()}"]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                pass_fds=[sock.fileno()],
                process_group=0,  # Ctrl-C reaches only the parent, which drains the workers first
                env={**os.environ, **environment, "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            )

    def status(self) -> int | None:
        """None while it runs."""
        return self._process.poll()

    def wait(self) -> int:
        return self._process.wait()

    def lower_priority(self, niceness: int) -> None:
        pid = self._process.pid
        # On Linux each thread has its own priority.
        threads = [int(task.name) for task in Path(f"/proc/{pid}/task").glob("*")]
        for thread in threads or [pid]:
            with contextlib.suppress(OSError):  # it has ended
                os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, 0) + niceness)

    def terminate(self) -> None:
        self._process.terminate()

    def stop(self, seconds: float) -> None:
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()
