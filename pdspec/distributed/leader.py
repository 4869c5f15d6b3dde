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
from typing import NamedTuple

from pdspec.core.config import EngineConfig
from pdspec.core.messages import Endpoint
from pdspec.core.step import Masks, SchedulerOutput
from pdspec.distributed.channel import Channel, Failed, ReadEnded, ReadPages, Start, Started, encode

log = logging.getLogger(__name__)

_STOP_SECONDS = 5


class _Follower(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: Channel
    metadata: Future[bytes]  # of its transport, once it has loaded


class Followers:
    """Ranks 1 and up, as child processes. There are none without tensor parallelism."""

    def __init__(self, config: EngineConfig, boot_id: str) -> None:
        self._folder = None
        self.meeting_file = ""  # through which the ranks' process group finds itself
        if config.device.tp_size > 1:
            self._folder = tempfile.TemporaryDirectory(prefix="pdspec-")
            self.meeting_file = f"{self._folder.name}/ranks"
        self._closing = False
        self._read_ids = itertools.count()
        self._reads: dict[str, Future[str | None]] = {}
        self._ranks: list[_Follower] = []
        for rank in range(1, config.device.tp_size):
            follower = _spawn()
            self._ranks.append(follower)
            follower.channel.send(encode(Start(config, rank, f"{boot_id}-{rank}", self.meeting_file)))
            threading.Thread(target=self._listen, args=[rank], name=f"rank-{rank}", daemon=True).start()

    def metadata(self) -> list[bytes]:
        """Of each rank's transport, once all have loaded."""
        return [follower.metadata.result() for follower in self._ranks]

    def run(self, message: SchedulerOutput | Masks) -> None:
        if not self._ranks:
            return
        encoded = encode(message)
        for follower in self._ranks:
            follower.channel.send(encoded)

    def read(self, source: Endpoint, remote: Sequence[int], local: Sequence[int]) -> list[Future[str | None]]:
        futures: list[Future[str | None]] = []
        for follower in self._ranks:
            read_id = str(next(self._read_ids))
            future: Future[str | None] = Future()
            self._reads[read_id] = future
            futures.append(future)
            follower.channel.send(encode(ReadPages(read_id, source, remote, local)))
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
        process, channel, metadata = self._ranks[rank - 1]
        reason = ""
        for message in channel.receive():
            match message:
                case Started():
                    metadata.set_result(message.metadata)
                case ReadEnded():
                    self._reads.pop(message.id).set_result(message.error)
                case Failed():
                    reason = message.reason
        if not self._closing:
            # This rank may be stuck in a collective that nothing can interrupt. The others follow it out.
            reason = reason or f"exit status {process.wait()}"
            log.error("Rank %d has died, so this worker stops: %s", rank, reason)
            self.close()
            logging.shutdown()
            os._exit(1)


def _spawn() -> _Follower:
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", "pdspec.engine.follower"]
        # In a group of its own, so that Ctrl-C reaches only rank 0, which first finishes its requests.
        process = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)
    return _Follower(process, Channel(ours), Future())
