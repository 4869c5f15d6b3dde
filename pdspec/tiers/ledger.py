"""The file in which the workers that share a folder count its bytes. Its lock is the folder's."""

import contextlib
import fcntl
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

NAME = "ledger"

_FIELDS = struct.Struct("<8sQ")  # the folder's id, and its bytes; a CRC-32 of them follows
_CRC_BYTES = 4


@dataclass(slots=True)
class Ledger:
    """`used` is never less than the folder holds. It may be more, as after a crash, until the next scan."""

    fd: int
    folder_id: bytes
    used: int | None  # None if the file is new or damaged

    def save(self, used: int) -> None:
        self.used = used
        fields = _FIELDS.pack(self.folder_id, used)
        os.pwrite(self.fd, fields + _crc(fields), 0)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[Ledger]:
    """The lock ends with its process, however that ends."""
    fd = os.open(folder / NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield Ledger(fd, *_parse(os.pread(fd, _FIELDS.size + _CRC_BYTES, 0)))
    finally:
        os.close(fd)


def peek(folder: Path) -> int:
    """The count, without waiting for the lock. 0 if there is none."""
    try:
        _, used = _parse((folder / NAME).read_bytes())
    except FileNotFoundError:
        return 0
    return used or 0


def _parse(data: bytes) -> tuple[bytes, int | None]:
    fields = data[: _FIELDS.size]
    if data[_FIELDS.size :] != _crc(fields):
        return os.urandom(8), None
    folder_id, used = _FIELDS.unpack(fields)
    return folder_id, used


def _crc(fields: bytes) -> bytes:
    return zlib.crc32(fields).to_bytes(_CRC_BYTES, "little")
