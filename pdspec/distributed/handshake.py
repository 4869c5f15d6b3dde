"""How two nodes of a worker prove to each other that they have the cluster token, without sending it.

Node 0 sends a greeting and a nonce. The other sends its own nonce and an HMAC of both. Only if that is right does
node 0 send an HMAC too, so a stranger who connects learns nothing to test tokens against. Every part has a fixed size,
and nothing is parsed before the proof.
"""

import hmac
import secrets
import socket
import time

from pdspec.core.errors import ConfigError

SECONDS = 5.0  # for all of one side's reads

_GREETING = b"pdspec nodes 1\n"
_SIZE = 32  # of a nonce, and of a proof
_REFUSED = bytes(_SIZE)


def check_joining_node(sock: socket.socket, token: str) -> bool:
    """Node 0's side. Raises OSError if the peer is silent, or goes."""
    deadline = time.monotonic() + SECONDS
    ours = secrets.token_bytes(_SIZE)
    sock.sendall(_GREETING + ours)
    theirs = _read(sock, _SIZE, deadline)
    proof = _read(sock, _SIZE, deadline)
    if not hmac.compare_digest(proof, _proof(token, b"joining", ours + theirs)):
        sock.sendall(_REFUSED)
        return False
    sock.sendall(_proof(token, b"leading", ours + theirs))
    return True


def check_node_zero(sock: socket.socket, token: str) -> None:
    """Another node's side. Raises OSError where trying again may help."""
    deadline = time.monotonic() + SECONDS
    if _read(sock, len(_GREETING), deadline) != _GREETING:
        raise ConfigError("what listens there is not node 0 of a pdspec worker")
    theirs = _read(sock, _SIZE, deadline)
    ours = secrets.token_bytes(_SIZE)
    sock.sendall(ours + _proof(token, b"joining", theirs + ours))
    proof = _read(sock, _SIZE, deadline)
    if proof == _REFUSED:
        raise ConfigError("the cluster token is missing or wrong; give every node the same --cluster-token")
    if not hmac.compare_digest(proof, _proof(token, b"leading", theirs + ours)):
        raise ConfigError("what listens there cannot prove that it has the cluster token")


def _proof(token: str, side: bytes, nonces: bytes) -> bytes:
    """It names its side, so that it cannot be sent back as the other's."""
    return hmac.digest(token.encode(), _GREETING + side + nonces, "sha256")


def _read(sock: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        sock.settimeout(max(deadline - time.monotonic(), 0.001))
        more = sock.recv(size - len(data))
        if not more:
            raise ConnectionError("the connection was closed")
        data += more
    return data
