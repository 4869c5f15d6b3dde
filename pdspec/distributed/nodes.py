"""Node 0's side of a worker over several hosts: it admits the other nodes, and holds a link to each.

A node that is turned away changes nothing here, so the right one can still come.
"""

import collections
import contextlib
import logging
import queue
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future

from pdspec.core.errors import ConfigError, PdspecError
from pdspec.distributed.channel import Failed, Files, Join, Joined, Leave, Message, Serving, Stop, encode
from pdspec.distributed.handshake import check_joining_node
from pdspec.distributed.link import Link

log = logging.getLogger(__name__)

_MAX_UNPROVEN = 128  # connections. The oldest makes way, so that idle strangers cannot keep a node out.
_WARNING_SECONDS = 10  # between warnings of a wrong token, which anyone can cause
_PARTING_SECONDS = 1.0
_MAX_NAMED = 5  # differences in one message


class Node:
    def __init__(self, number: int, link: Link) -> None:
        self.number = number
        self.link = link
        self.inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()  # None once the link has ended
        self.gone = threading.Event()

    @property
    def loss(self) -> str:
        return f"node {self.number} ({self.link.peer_host}) is lost, as {self.link.ending}"

    def send(self, line: bytes) -> None:
        self.link.send(line)

    def receive(self) -> Iterator[Message]:
        return iter(self.inbox.get, None)


class Nodes:
    def __init__(self, listener: socket.socket, nnodes: int, token: str, settings: Mapping[str, str]) -> None:
        """`settings` are what every node must have the same, by name."""
        self.leaving: Future[None] = Future()  # done once a node has been told to stop, and so the worker must drain
        self._listener = listener
        self._nnodes = nnodes
        self._token = token
        self._settings = settings
        self._changed = threading.Condition()
        self._nodes: dict[int, Node] = {}
        self._complete = False  # from then on a lost node is not replaced
        self.stopped = False
        self._unproven: collections.deque[socket.socket] = collections.deque()
        self._last_refusal = ""
        self._quiet_until = 0.0
        threading.Thread(target=self._accept, name="nodes", daemon=True).start()

    def __iter__(self) -> Iterator[Node]:
        with self._changed:
            return iter([self._nodes[number] for number in sorted(self._nodes)])

    def wait(self, seconds: float) -> str:
        """Until all have joined. Gives the address at which they reach this host."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._missing(), seconds):
                missing = ", ".join(map(str, self._missing()))
                problem = f"no node with --node-rank {missing} joined within --dist-timeout ({seconds:g} s)"
                raise PdspecError(problem + self._last_refusal)
            self._complete = True
            return self._nodes[1].link.own_host

    def require_same_files(self, files: Mapping[str, str]) -> None:
        """Waits for each node to have fetched its own."""
        for node in self:
            match next(node.receive(), None):
                case Files(digests):
                    if found := differences(files, dict(digests), node.number):
                        raise ConfigError(f"the nodes' model files differ: {found}")
                case Failed(_, reason):
                    raise ConfigError(f"on node {node.number}, {reason}")
                case _:
                    raise PdspecError(node.loss)

    def set_serving(self) -> None:
        for node in self:
            node.link.set_loaded()
            node.send(encode(Serving()))

    def stop(self, error: BaseException | None = None) -> None:
        """Tells every node to stop, and why. Only the first call counts."""
        with self._changed:
            if self.stopped:
                return
            self.stopped = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        reason = "" if error is None else str(error) or type(error).__name__
        for node in self:
            node.send(encode(Stop(reason, isinstance(error, ConfigError))))
        # Each closes first. Closing here with a heartbeat unread would reset the connection, and could lose the reason.
        deadline = time.monotonic() + _PARTING_SECONDS
        for node in self:
            node.gone.wait(deadline - time.monotonic())
            node.link.close()

    def _missing(self) -> list[int]:
        return [number for number in range(1, self._nnodes) if number not in self._nodes]

    def _accept(self) -> None:
        while not self.stopped:
            try:
                sock, (host, *_) = self._listener.accept()
            except OSError:  # it is closed, the peer has gone, or descriptors have run out for now
                time.sleep(0.05)
                continue
            with self._changed:
                self._unproven.append(sock)
                if len(self._unproven) > _MAX_UNPROVEN:
                    with contextlib.suppress(OSError):
                        self._unproven.popleft().shutdown(socket.SHUT_RDWR)
            threading.Thread(target=self._serve, args=[sock, host], name="node", daemon=True).start()

    def _serve(self, sock: socket.socket, host: str) -> None:
        with sock, contextlib.suppress(OSError):
            if not self._is_proven(sock, host):
                return
            link = Link(sock)
            messages = link.receive()
            join = next(messages, None)
            if not isinstance(join, Join):
                return
            node = Node(join.node_rank, link)
            if refusal := self._admit(node, dict(join.settings)):
                log.warning("Refused node %d, from %s: %s", node.number, host, refusal)
                link.send(encode(Stop(refusal, refused=True)))
                collections.deque(messages, maxlen=0)  # until it closes
            else:
                self._listen(node, messages)

    def _is_proven(self, sock: socket.socket, host: str) -> bool:
        try:
            proven = check_joining_node(sock, self._token)
        finally:
            with self._changed, contextlib.suppress(ValueError):
                self._unproven.remove(sock)
        if not proven and time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_SECONDS
            log.warning("Refused a connection from %s, which did not prove the cluster token", host)
        return proven

    def _admit(self, node: Node, settings: Mapping[str, str]) -> str:
        """Empty, or the reason for a refusal."""
        with self._changed:
            refusal = differences(self._settings, settings, node.number)
            if not refusal and node.number in self._nodes:
                holder = self._nodes[node.number].link.peer_host
                refusal = f"--node-rank {node.number} has already joined, from {holder}; each node needs its own"
            if refusal:
                self._last_refusal = f"; one was refused, as {refusal}"
                return refusal
            node.send(encode(Joined()))
            self._nodes[node.number] = node
            self._changed.notify_all()
        log.info("Node %d has joined, from %s", node.number, node.link.peer_host)
        return ""

    def _listen(self, node: Node, messages: Iterator[Message]) -> None:
        try:
            for message in messages:
                if isinstance(message, Leave):
                    self._leave(node)
                else:
                    node.inbox.put(message)
        finally:
            node.gone.set()
            node.inbox.put(None)
            with self._changed:
                if not self._complete and not self.stopped:
                    log.warning("Waiting for another, since %s", node.loss)
                    del self._nodes[node.number]

    def _leave(self, node: Node) -> None:
        with self._changed:
            if not self.leaving.done():
                log.info("Node %d has been told to stop", node.number)
                self.leaving.set_result(None)


def differences(ours: Mapping[str, str], theirs: Mapping[str, str], node: int) -> str:
    """Empty if there are none."""
    found = []
    for name in {**ours, **theirs}:
        own = ours.get(name, "absent")
        other = theirs.get(name, "absent")
        if own != other:
            found.append(f"{name} is {own} on node 0 and {other} on node {node}")
    if len(found) > _MAX_NAMED:
        found[_MAX_NAMED:] = [f"and {len(found) - _MAX_NAMED} more"]
    return "; ".join(found)
