"""Rank 0's side: starts the other ranks, keeps them in step, and ends the worker if one of them is lost."""

import itertools
import logging
import os
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from pdspec.core.config import EngineConfig
from pdspec.core.errors import PdspecError
from pdspec.core.messages import Endpoint
from pdspec.core.step import Masks, SchedulerOutput
from pdspec.distributed.channel import (
    Failed,
    Load,
    Message,
    ReadEnded,
    ReadPages,
    Start,
    Started,
    StoreReply,
    StoreRequest,
    TierCall,
    TierReply,
    encode,
)
from pdspec.distributed.group import Meeting
from pdspec.distributed.nodes import Node, Nodes
from pdspec.distributed.processes import RankProcess
from pdspec.distributed.store import RelayedStore, Table

log = logging.getLogger(__name__)


class Followers:
    """Ranks 1 and up: child processes on this host, and the rest behind `nodes`. A lone rank has none."""

    def __init__(self, config: EngineConfig, boot_id: str, nodes: Nodes | None = None) -> None:
        self._nodes = nodes
        self._table = Table()
        self._folder = None
        meeting_file = ""
        if config.device.tp_size > 1 and not nodes:
            self._folder = tempfile.TemporaryDirectory(prefix="pdspec-")
            meeting_file = f"{self._folder.name}/ranks"
        self.meeting: Meeting = RelayedStore(0, self._table.apply) if nodes else meeting_file
        self._closing = False
        self._first_loss = threading.Lock()
        self._read_ids = itertools.count()
        self._reads: dict[tuple[str, int], Future[str | None]] = {}  # by id and rank
        self._tier_calls: dict[tuple[int, int], Future[TierReply]] = {}  # by job and rank
        # Of each rank's transport, once it has loaded.
        self._metadata: dict[int, Future[bytes]] = {rank: Future() for rank in range(1, config.device.tp_size)}

        local_ranks = config.device.local_ranks[1:]
        self._processes = [RankProcess(Start(config, rank, boot_id, meeting_file)) for rank in local_ranks]
        self._peers: list[Node | RankProcess] = []
        for node in nodes or ():  # first, as their messages have further to go
            node.send(encode(Load(boot_id)))
            self._peers.append(node)
        self._peers += self._processes
        for peer in self._peers:
            threading.Thread(target=self._listen, args=[peer], name="followers", daemon=True).start()

    def metadata(self) -> list[bytes]:
        """Of each rank's transport, once all have loaded."""
        return [future.result() for future in self._metadata.values()]

    def run(self, message: SchedulerOutput | Masks) -> None:
        self._send(message)

    def read(
        self, source: Endpoint, remote: Sequence[int], local: Sequence[int], is_state: bool
    ) -> list[Future[str | None]]:
        read_id = str(next(self._read_ids))
        futures: dict[tuple[str, int], Future[str | None]] = {(read_id, rank): Future() for rank in self._metadata}
        self._reads.update(futures)
        self._send(ReadPages(read_id, source, remote, local, is_state))
        return list(futures.values())

    def call_tier(self, call: TierCall) -> list[Future[TierReply]]:
        futures: dict[tuple[int, int], Future[TierReply]] = {(call.job, rank): Future() for rank in self._metadata}
        self._tier_calls.update(futures)
        self._send(call)
        return list(futures.values())

    def close(self, error: BaseException | None = None) -> None:
        """The other nodes report `error` as the reason."""
        self._closing = True
        if self._nodes:
            self._nodes.stop(error)
        for process in self._processes:
            process.close()
        if self._folder:
            self._folder.cleanup()

    def _send(self, message: Message) -> None:
        if not self._peers:
            return
        line = encode(message)
        for peer in self._peers:
            peer.send(line)

    def _listen(self, peer: Node | RankProcess) -> None:
        for message in peer.receive():
            match message:
                case Started(rank, metadata):
                    self._metadata[rank].set_result(metadata)
                case ReadEnded(rank, read_id, error):
                    self._reads.pop((read_id, rank)).set_result(error)
                case TierReply(rank, job):
                    self._tier_calls.pop((job, rank)).set_result(message)
                case StoreRequest(rank):
                    peer.send(encode(StoreReply(rank, self._table.apply(message))))
                case Failed(rank, reason):
                    self._stop_worker(f"Rank {rank} has died", reason)
                    return
        if isinstance(peer, Node):
            self._stop_worker("A host has gone", peer.loss)

    def _stop_worker(self, event: str, reason: str) -> None:
        """This rank may be stuck in a collective that nothing can interrupt. The others follow it out."""
        expected = self._closing or (self._nodes and self._nodes.stopped)
        if expected or not self._first_loss.acquire(blocking=False):
            return
        log.error("%s, so this worker stops: %s", event, reason)
        self.close(PdspecError(f"{event.lower()}: {reason}"))
        logging.shutdown()
        os._exit(1)
