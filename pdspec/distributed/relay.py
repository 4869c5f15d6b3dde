"""A node other than 0: it joins node 0, starts its own ranks, and passes messages between them and rank 0."""

import logging
import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from pdspec.core.config import EngineConfig
from pdspec.core.errors import ConfigError, PdspecError
from pdspec.distributed import handshake
from pdspec.distributed.channel import Failed, Join, Joined, Load, Message, Serving, Start, Stop, StoreReply, encode
from pdspec.distributed.link import Link
from pdspec.distributed.processes import RankProcess

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25


class Relay:
    def __init__(self, sock: socket.socket) -> None:
        self.link = Link(sock)
        self.ended: Future[None] = Future()  # with an error, unless the worker stopped because it was told to
        self.serving: Future[None] = Future()
        self._messages = self.link.receive()
        self._ranks: dict[int, RankProcess] = {}

    @classmethod
    def join(
        cls, address: tuple[str, int], node_rank: int, token: str, settings: Mapping[str, str], seconds: float
    ) -> "Relay":
        """Tries until node 0 is there, since nodes start in any order."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                relay = cls(_connect(address, token))
                relay._introduce(Join(node_rank, tuple(settings.items())))
                return relay
            except OSError as error:
                if time.monotonic() > deadline:
                    raise PdspecError(f"no answer within --dist-timeout ({seconds:g} s): {error}") from error
            time.sleep(_RETRY_SECONDS)

    def start(self, config: EngineConfig) -> None:
        threading.Thread(target=self._pass_down, args=[config], name="relay", daemon=True).start()

    def send(self, message: Message) -> None:
        self.link.send(encode(message))

    def close(self) -> None:
        self._end(None)
        self.link.close()
        for process in list(self._ranks.values()):
            process.close()

    def _introduce(self, join: Join) -> None:
        self.send(join)
        match next(self._messages, None):
            case Joined():
                return
            case Stop(reason, refused=True):
                self.link.close()
                raise ConfigError(reason)
        self.link.close()
        raise ConnectionError(self.link.ending)

    def _pass_down(self, config: EngineConfig) -> None:
        try:
            for message in self._messages:
                match message:
                    case Load(boot_id):
                        self._start_ranks(config, boot_id)
                    case Serving():
                        self.link.set_loaded()
                        self.serving.set_result(None)
                    case Stop():
                        self._end(_error_of(message))
                        return
                    case StoreReply(rank):
                        self._ranks[rank].send(encode(message))
                    case _:
                        line = encode(message)
                        for process in self._ranks.values():
                            process.send(line)
            self._end(PdspecError(f"node 0 ({self.link.peer_host}) is lost, as {self.link.ending}"))
        except Exception as error:
            self._end(error)

    def _start_ranks(self, config: EngineConfig, boot_id: str) -> None:
        for rank in config.device.local_ranks:
            process = RankProcess(Start(config, rank, boot_id, meeting_file=""))
            self._ranks[rank] = process
            threading.Thread(target=self._pass_up, args=[process], name=f"rank-{rank}", daemon=True).start()

    def _pass_up(self, process: RankProcess) -> None:
        """A rank's death goes up too. Rank 0 then stops every node, with the first cause that it heard of."""
        for message in process.receive():
            if self.ended.done():
                return
            if isinstance(message, Failed):
                log.error("Rank %d has died: %s", message.rank, message.reason)
                self.send(message)
                return
            self.send(message)

    def _end(self, error: Exception | None) -> None:
        with suppress(InvalidStateError):  # the first cause stands
            if error:
                self.ended.set_exception(error)
            else:
                self.ended.set_result(None)


def _connect(address: tuple[str, int], token: str) -> socket.socket:
    sock = socket.create_connection(address, handshake.SECONDS)
    try:
        handshake.check_node_zero(sock, token)
    except BaseException:
        sock.close()
        raise
    return sock


def _error_of(stop: Stop) -> PdspecError | None:
    if not stop.reason:
        return None
    kind = ConfigError if stop.refused else PdspecError
    return kind(f"node 0 has stopped this worker: {stop.reason}")
