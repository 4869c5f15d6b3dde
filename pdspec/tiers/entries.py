"""The stored format, version 1: an entry's name, and its bytes.

    magic     8 bytes    "pdspecKV"
    version   4 bytes    little-endian
    checksum  32 bytes   SHA-256 of the entry's name, and then its pages
    padding   to 64 bytes
    pages     as they lie in one rank's pool

The checksum covers the name, so an entry that is whole but under another's name fails it.
"""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np

from pdspec.tiers.store import Bytes

FORMAT_VERSION = 1
HEADER_BYTES = 64

_MAGIC = b"pdspecKV"
_HEADER = struct.Struct("<8sI32s20x")


def name_of(origin: str, key: bytes) -> str:
    """`origin` names what computed the pages, and `key` what they were computed from."""
    return hashlib.sha256(origin.encode() + b"\0" + key).hexdigest()


def pack(pages: Sequence[Bytes]) -> Bytes:
    """A copy of the pages, behind room for the header."""
    return np.concatenate([np.zeros(HEADER_BYTES, np.uint8), *pages])


def seal(name: str, entry: Bytes) -> None:
    entry[:HEADER_BYTES] = np.frombuffer(_header(name, entry), np.uint8)


def is_intact(name: str, entry: Bytes, size: int) -> bool:
    return len(entry) == size and entry[:HEADER_BYTES].tobytes() == _header(name, entry)


def unpack(entry: Bytes, page_bytes: int) -> Bytes:
    """[pages, page_bytes]"""
    return entry[HEADER_BYTES:].reshape(-1, page_bytes)


def _header(name: str, entry: Bytes) -> bytes:
    checksum = hashlib.sha256(name.encode())
    checksum.update(entry[HEADER_BYTES:].data)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, checksum.digest())
