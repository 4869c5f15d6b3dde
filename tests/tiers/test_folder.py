"""The folder alone: its bound, its order of eviction, its format, and who may read it."""

import hashlib
import os
import random
import shutil
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

from pdspec.cache.pages import CacheKey, page_key, root_key
from pdspec.core.errors import ConfigError
from pdspec.tiers import entries
from pdspec.tiers.folder import SUBFOLDER, Folder
from pdspec.tiers.host import HostMemory
from pdspec.tiers.tier import Entry
from tests.support.client import wait_until
from tests.support.tiers import bytes_in, files_in

SIZE = 8192
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


def data(name):
    return np.full(SIZE, sum(name.encode()) % 256, np.uint8)


def opened(path, entries=10):
    store = Folder(str(path), entries * SIZE)
    store.open()
    return store


def put(store, *names):
    for name in names:
        store.put({name: data(name)})
        store.touch(name)


@pytest.mark.parametrize("kind", ["host", "folders"])
def test_stores_keep_what_was_used_last(tmp_path, kind):
    """Two folders on one path act as one."""
    stores = [HostMemory(10 * SIZE)] if kind == "host" else [opened(tmp_path), opened(tmp_path)]
    generator = random.Random(0)
    expected = []
    for _ in range(400):
        store = generator.choice(stores)
        name = str(generator.randrange(25))
        assert store.has(name) == (name in expected)
        if store.touch(name):
            assert np.array_equal(store.get(name, SIZE), data(name))
            expected.remove(name)
        else:
            assert store.get(name, SIZE) is None
            put(store, name)
        expected = [*expected, name][-10:]
        assert store.used_bytes() == len(expected) * SIZE
    stores[0].clear()
    assert stores[-1].used_bytes() == 0
    assert not any(map(stores[-1].has, expected))


WRITER = """
import itertools, os, sys
import numpy as np
from pdspec.tiers.folder import Folder
store = Folder(sys.argv[1], int(sys.argv[2]))
store.open()
for number in itertools.count():
    store.put({f"{os.getpid()}-{number}-{part}": np.full(1 << 18, 7, np.uint8) for part in range(3)})
"""


def test_writers_that_die_leave_no_part_of_an_entry_and_keep_the_bound(tmp_path):
    bound = 16 << 18
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, str(bound)]) for _ in range(3)]

    def is_stopped_in_mid_write(writer):
        assert bytes_in(tmp_path) <= bound
        writer.send_signal(signal.SIGSTOP)
        os.waitpid(writer.pid, os.WUNTRACED)
        if any(path.match(f"{writer.pid}-*.tmp") for path in files_in(tmp_path)):
            return True
        writer.send_signal(signal.SIGCONT)
        return False

    try:
        for writer in writers:
            wait_until(lambda writer=writer: is_stopped_in_mid_write(writer), 60)
            writer.kill()
            writer.wait()
    finally:
        for writer in writers:
            writer.kill()
    assert bytes_in(tmp_path) <= bound
    assert any(path.suffix == ".tmp" for path in files_in(tmp_path))
    assert all(path.read_bytes() == b"\7" * (1 << 18) for path in files_in(tmp_path) if not path.suffix)

    names = list(map(str, range(10)))
    put(opened(tmp_path), *names)
    assert [path.name for path in files_in(tmp_path)] == names  # what the dead left has been evicted


@pytest.mark.parametrize("harm", ["ledger removed", "ledger damaged", "entries removed", "folder removed"])
def test_it_uses_all_of_its_bound_and_no_more_after_harm(tmp_path, harm):
    store = opened(tmp_path / "tier")
    put(store, *"abcdefgh")
    own = tmp_path / "tier" / SUBFOLDER
    if harm == "ledger removed":
        (own / "ledger").unlink()
    elif harm == "ledger damaged":
        (own / "ledger").write_bytes(bytes(20))
    elif harm == "entries removed":
        for path in files_in(tmp_path / "tier"):
            path.unlink()
    else:
        shutil.rmtree(tmp_path / "tier")
    for name in "ijklmnopqrstuvwxyz":
        put(store, name)
        assert bytes_in(tmp_path / "tier") <= 10 * SIZE
    assert "".join(path.name for path in files_in(tmp_path / "tier")) == "qrstuvwxyz"
    assert stat.S_IMODE(own.stat().st_mode) == 0o700


def test_a_smaller_bound_holds_from_the_start_and_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("not the cache's")
    store = opened(tmp_path)
    put(store, *"abcdefgh")
    smaller = opened(tmp_path, entries=3)
    assert [path.name for path in files_in(tmp_path)] == list("fgh")
    assert smaller.open() == store.open() != opened(tmp_path / "other").open()
    smaller.clear()
    assert (tmp_path / "notes.txt").exists()


def test_only_the_owner_can_read_it_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        put(opened(tmp_path), "a")
    finally:
        os.umask(before)
    own = tmp_path / SUBFOLDER
    assert {stat.S_IMODE(path.stat().st_mode) for path in own.iterdir()} == {0o600}
    own.chmod(0o2770)  # as a pod's fsGroup leaves it
    opened(tmp_path)
    assert own.stat().st_mode & 0o077 == 0


@as_root
def test_another_users_entry_is_not_read_and_their_folder_is_refused(tmp_path):
    store = opened(tmp_path)
    put(store, "a")
    os.chown(tmp_path / SUBFOLDER / "a", 12345, -1)
    assert len(store.get("a", SIZE)) == 0
    os.chown(tmp_path / SUBFOLDER, 12345, -1)
    with pytest.raises(ConfigError, match="must run as one user"):
        opened(tmp_path)


def test_a_path_that_cannot_be_a_folder_is_refused(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(ConfigError, match=r"--hicache-storage-dir .*file cannot be used: .*Not a directory"):
        opened(tmp_path / "file")


def test_version_1_of_the_format_does_not_change():
    """If this fails, raise FORMAT_VERSION."""
    key = page_key(root_key("salt", ""), [1, 2, 3, 4], "image")
    name = entries.name_of("origin", Entry(CacheKey(key, is_snapshot=True)).stored_key)
    assert name == "5ca7e299b9b66e455c9604673623f2044d190928d6e456b8cffaaec25ee812da"
    entry = entries.pack([np.frombuffer(page, np.uint8) for page in (b"abc", b"def")])
    entries.seal(name, entry)
    checksum = hashlib.sha256(name.encode() + b"abcdef").digest()
    assert entry.tobytes() == b"pdspecKV" + b"\1\0\0\0" + checksum + bytes(20) + b"abcdef"
