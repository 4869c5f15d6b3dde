"""A folder that workers share, on one host or over a network file system, and that outlives them.

An entry is a file, and its modification time is when it was last used. A writer counts its bytes in the
ledger and creates the file under a temporary name, at its full size. It fills that, and then renames it.
Only the filling is done without the ledger's lock, and readers never take it.

So the folder keeps its bound whoever dies, and at whatever moment. What a dead writer left is evicted
in its turn, like an entry that nobody uses.
"""

import contextlib
import errno
import os
import secrets
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from pdspec.core.errors import ConfigError
from pdspec.tiers import ledger
from pdspec.tiers.ledger import Ledger
from pdspec.tiers.store import Bytes

SUBFOLDER = "pdspec-kv"

_BLOCK_BYTES = 4096
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_MISCONFIGURED = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ENOLCK)
_DEFAULT_BYTES = 100 * 10**9
_DEFAULT_SHARE = 2  # but at most this part of the disk


class Folder:
    name = "storage"
    is_durable = True

    def __init__(self, path: str, capacity: int | None) -> None:
        self.capacity = capacity or _DEFAULT_BYTES
        self._is_sized = bool(capacity)
        self._given = path
        self._path = Path(path, SUBFOLDER)
        self._owner: int | None = None  # this process's user, as the file system knows it
        self._oldest: list[tuple[int, str]] = []  # times and names from the last scan, the oldest last

    def open(self) -> str:
        try:
            with self._locked() as book:
                self._evict(book, down_to=self.capacity)
                return book.folder_id.hex()
        except OSError as error:
            if error.errno in _MISCONFIGURED:
                raise ConfigError(f"--hicache-storage-dir {self._given} cannot be used: {error}") from error
            raise

    def has(self, name: str) -> bool:
        return (self._path / name).exists()

    def touch(self, name: str) -> bool:
        now = time.time_ns()  # the kernel's own clock is too coarse to order a prefix's pages
        try:
            os.utime(self._path / name, ns=(now, now), follow_symlinks=False)
        except FileNotFoundError:
            return False
        return True

    def get(self, name: str, size: int) -> Bytes | None:
        try:
            with open(self._path / name, "rb", opener=_open_without_blocking) as file:
                status = os.fstat(file.fileno())
                is_ours = stat.S_ISREG(status.st_mode) and status.st_uid == self._owner
                return np.frombuffer(file.read(size + 1) if is_ours else b"", np.uint8)
        except FileNotFoundError:
            return None

    def put(self, entries: Mapping[str, Bytes]) -> None:
        """On a full disk, old entries make room for the next attempt."""
        try:
            self._put(entries)
        except OSError as error:
            if error.errno in _DISK_FULL:
                with self._locked() as book:
                    self._evict(book, down_to=_used(book) - _total(entries))
            raise

    def delete(self, names: Sequence[str]) -> None:
        """The ledger is left too high, as a damaged entry's size says nothing of what was counted."""
        for name in names:
            (self._path / name).unlink(missing_ok=True)

    def clear(self) -> None:
        with self._locked() as book:
            self._scan(book)
            self._evict(book, down_to=0)

    def used_bytes(self) -> int:
        return ledger.peek(self._path)

    def _put(self, entries: Mapping[str, Bytes]) -> None:
        temporary = {name: self._path / f"{name}.{secrets.token_hex(4)}.tmp" for name in entries}
        filled = set()
        try:
            with self._locked() as book:
                self._evict(book, down_to=self.capacity - _total(entries))
                if _total(entries) > self.capacity:
                    return
                book.save(_used(book) + _total(entries))
                for name, path in temporary.items():
                    with open(path, "xb", opener=_open_privately) as file:
                        file.truncate(len(entries[name]))
            for name, path in temporary.items():
                # A flush or an eviction may have taken it.
                with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                    file.write(entries[name].data)
                filled.add(name)
        finally:
            with self._locked() as book:
                freed = 0
                for name, path in temporary.items():
                    if name not in filled or self.has(name):  # another worker may have been quicker
                        freed += _remove(path)
                        continue
                    with contextlib.suppress(FileNotFoundError):
                        path.rename(self._path / name)
                book.save(max(_used(book) - freed, 0))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Ledger]:
        self._prepare()
        with ledger.locked(self._path) as book:
            if book.used is None:
                self._scan(book)
            yield book

    def _prepare(self) -> None:
        """Makes the folder, or makes it again, and keeps it private."""
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._owner is None:
            # A network file system may map this user to another.
            with tempfile.TemporaryFile(dir=self._path) as file:
                self._owner = os.fstat(file.fileno()).st_uid
        if not self._is_sized:
            disk = os.statvfs(self._path)
            self.capacity = min(_DEFAULT_BYTES, disk.f_blocks * disk.f_frsize // _DEFAULT_SHARE) or _DEFAULT_BYTES
            self._is_sized = True
        status = self._path.lstat()
        if status.st_uid != self._owner or not stat.S_ISDIR(status.st_mode):
            problem = "it is a link, or another user's; the workers that share it must run as one user"
            raise PermissionError(errno.EPERM, problem, str(self._path))
        if status.st_mode & 0o077:  # Kubernetes opens a volume's files to the pod's group
            self._path.chmod(0o700)

    def _evict(self, book: Ledger, down_to: int) -> None:
        """One scan's list serves until it runs out. An entry that has been used since is passed over."""
        used = _used(book)
        has_scanned = False
        while used > max(down_to, 0):
            if not self._oldest:
                if has_scanned:
                    break
                used = self._scan(book)
                has_scanned = True
                continue
            used_at, name = self._oldest.pop()
            must_go = has_scanned or down_to <= 0
            used -= _remove(self._path / name, unless_used_after=None if must_go else used_at)
        book.save(max(used, 0))

    def _scan(self, book: Ledger) -> int:
        used = 0
        found = []
        with os.scandir(self._path) as files:
            for file in files:
                if file.name == ledger.NAME or file.is_dir(follow_symlinks=False):
                    continue
                with contextlib.suppress(FileNotFoundError):
                    status = file.stat(follow_symlinks=False)
                    used += _on_disk(status.st_size)
                    found.append((status.st_mtime_ns, file.name))
        self._oldest = sorted(found, reverse=True)
        book.save(used)
        return used


def _remove(path: Path, unless_used_after: int | None = None) -> int:
    """Returns the bytes that it frees."""
    try:
        status = path.lstat()
        if unless_used_after is not None and status.st_mtime_ns != unless_used_after:
            return 0
        path.unlink()
    except FileNotFoundError:
        return 0
    return _on_disk(status.st_size)


def _used(book: Ledger) -> int:
    return book.used or 0


def _total(entries: Mapping[str, Bytes]) -> int:
    return sum(_on_disk(len(data)) for data in entries.values())


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK_BYTES


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _open_without_blocking(path: str, flags: int) -> int:
    """As a named pipe would, in an entry's place."""
    return os.open(path, flags | os.O_NONBLOCK)
