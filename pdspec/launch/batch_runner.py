"""Runs batches of requests through an ordinary frontend, on an event loop and a worker of their own.

The worker is a child process, so nothing that it does can reach the caller: not PyTorch's global settings, nor its
process group, nor the exit that ends a hung step. All its memory is freed when it ends.
"""

import asyncio
import atexit
import contextlib
import dataclasses
import math
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue

import psutil

from pdspec.api.frontend import Frontend
from pdspec.balancer.child_client import ChildClient
from pdspec.balancer.lifecycle import Dispatcher
from pdspec.balancer.registry import Registry
from pdspec.core.config import BalancerConfig, Security
from pdspec.core.errors import PdspecError, UnavailableError
from pdspec.launch.batch import Batch

_STANDARD_ERROR = 2
_STOP_SECONDS = 10
_PROGRESS_SECONDS = 0.1
# A batch has no queue limit and no deadline, and there is no other worker to wait for.
_BALANCING = BalancerConfig(
    max_retries=0,
    failover_seconds=0,
    max_waiting=sys.maxsize,
    request_seconds=math.inf,
    max_held_image_bytes=sys.maxsize,
)


class BatchRunner:
    """The loop's thread lasts as long as the session with the worker, and then waits for the worker to end.

    Ctrl-C can come between any two calls of the caller's thread. So that thread starts work only inside the `try`
    that ends it, and waits only on a plain lock or a SimpleQueue, whose calls are atomic.
    """

    def __init__(self, argv: list[str], random_seed: int | None, image_hosts: tuple[str, ...]) -> None:
        """Returns once the model has loaded. `argv` holds flags of `pdspec serve`."""
        self._pid = os.getpid()
        self._random_seed = random_seed
        self._balancing = dataclasses.replace(_BALANCING, image_hosts=image_hosts)
        self._loaded: SimpleQueue[Frontend | Exception] = SimpleQueue()
        self._closed = False
        self._session_ended = False
        self._thread = threading.Thread(target=self._run_thread, name="pdspec", daemon=True)
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pdspec.launch.batch_worker", str(theirs.fileno()), *argv],
                stdin=subprocess.PIPE,  # it exits when this closes
                stdout=_STANDARD_ERROR,  # native libraries print, and the caller's output may be its results
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C reaches only the caller
            )
        try:
            self._thread.start()
            atexit.register(self.close)
            loaded = self._loaded.get()
            if isinstance(loaded, Exception):
                raise loaded
            self._frontend = loaded
        except EOFError:
            raise self._why_ended() from None
        except BaseException:
            self._kill()
            self.close()
            raise

    def run(self, batch: Batch, on_progress: Callable[[], object]) -> None:
        """However it ends, none of the batch's requests goes on."""
        self._check_usable()
        try:
            self._call_on_loop(batch.start, self._frontend)
            done = False
            while not done:
                done = batch.wait(_PROGRESS_SECONDS)
                self._check_usable()
                on_progress()
        finally:
            self._call_on_loop(batch.cancel)
        if batch.error:
            raise batch.error

    def stop(self) -> None:
        """Ends the session. It waits for nothing, so the garbage collector may call it on any thread."""
        if os.getpid() == self._pid:  # a fork shares the socket
            self._closed = True
            with contextlib.suppress(OSError):  # it has ended already
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.stop()
        if self._thread.is_alive():
            self._thread.join()

    def _call_on_loop(self, callback: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and `_check_usable` says why
            self._loop.call_soon_threadsafe(callback, *args)

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise UnavailableError("an engine cannot be used after a fork; start one in this process")
        if self._closed:
            raise UnavailableError("the engine is closed")
        if self._session_ended:
            raise self._why_ended()

    def _why_ended(self) -> PdspecError:
        self._thread.join()
        status = self._process.returncode
        return UnavailableError(f"the engine's process has died, with status {status}; its log is on standard error")

    def _run_thread(self) -> None:
        try:
            # A loop of this kind, whatever the caller has installed as the default.
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                self._loop = runner.get_loop()
                runner.run(self._run_session())
        finally:
            self._end_process()
            atexit.unregister(self.close)

    async def _run_session(self) -> None:
        reader, writer = await asyncio.open_connection(sock=self._socket)
        try:
            client = ChildClient(f"process {self._process.pid}", reader, writer)
            registry = Registry([], Security())
            registry.join(client, await client.await_loaded())
            frontend = Frontend(Dispatcher(registry, self._balancing), self._random_seed)
        except Exception as error:
            self._loaded.put(error)
        else:
            self._loaded.put(frontend)
            await client.relay()
        finally:
            self._session_ended = True
            writer.transport.abort()

    def _end_process(self) -> None:
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._kill()
        self._process.communicate()

    def _kill(self) -> None:
        """Its other ranks too. They would follow it out, but not before they had finished importing."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                for rank in psutil.Process(self._process.pid).children():
                    rank.kill()
        self._process.kill()
        self._process.wait()
