"""Rank 0's side: starts the other ranks, keeps them in step, and ends the worker if one of them dies."""

import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from pdspec.core.config import EngineConfig
from pdspec.core.messages import Endpoint
from pdspec.core.step import Masks, Plan
from pdspec.distributed.channel import Channel, Failed, ReadEnded, ReadPages, Start, Started, encode

log = logging.getLogger(__name__)

_STOP_SECONDS = 5


class Followers:
    """Ranks 1 and up, as child processes. There are none without tensor parallelism."""

    def __init__(self, config: EngineConfig, boot_id: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="pdspec-") if config.device.tp_size > 1 else None
        self.meeting_file = f"{self._folder.name}/ranks" if self._folder else ""
        self._closing = False
        self._numbers = itertools.count()
        self._reads: dict[str, Future[str | None]] = {}
        self._ranks: list[tuple[subprocess.Popen[bytes], Channel, Future[bytes]]] = []
        for rank in range(1, config.device.tp_size):
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", "pdspec.engine.follower"]
                # In a group of its own, so that Ctrl-C reaches only rank 0, which first finishes its streams.
                process = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)
            self._ranks.append((process, channel := Channel(ours), Future()))
            channel.send(encode(Start(config, rank, f"{boot_id}-{rank}", self.meeting_file)))
            threading.Thread(target=self._listen, args=[rank], name=f"rank-{rank}", daemon=True).start()

    def metadata(self) -> list[bytes]:
        """Of each rank's transport, once all have loaded."""
        return [started.result() for _, _, started in self._ranks]

    def run(self, message: Plan | Masks) -> None:
        line = encode(message) if self._ranks else b""
        for _, channel, _ in self._ranks:
            channel.send(line)

    def read(self, source: Endpoint, remote: Sequence[int], local: Sequence[int]) -> list[Future[str | None]]:
        futures: list[Future[str | None]] = []
        for _, channel, _ in self._ranks:
            futures.append(self._reads.setdefault(id := str(next(self._numbers)), Future()))
            channel.send(encode(ReadPages(id, source, remote, local)))
        return futures

    def close(self) -> None:
        self._closing = True
        for process, channel, _ in self._ranks:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                channel.close()
                process.wait(_STOP_SECONDS)
            process.kill()
            process.wait()
        if self._folder:
            self._folder.cleanup()

    def _listen(self, rank: int) -> None:
        process, channel, started = self._ranks[rank - 1]
        reason = ""
        for message in channel.receive():
            match message:
                case Started():
                    started.set_result(message.metadata)
                case ReadEnded():
                    self._reads.pop(message.id).set_result(message.error)
                case Failed():
                    reason = message.reason
        if not self._closing:
            # This rank may be stuck in a collective that nothing can interrupt. The others follow it out.
            log.error("Rank %d has died, so this worker stops: %s", rank, reason or f"exit status {process.wait()}")
            self.close()
            logging.shutdown()
            os._exit(1)
