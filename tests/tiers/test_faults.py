"""A damaged, full, slow or vanished disk costs only speed."""

import contextlib
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest

from pdspec.core import messages as m
from pdspec.core.errors import ConfigError
from pdspec.core.request import Request, Sampling
from pdspec.kernels.native import NativeKernels
from pdspec.tiers import entries, reader, setup, tier, tiers
from pdspec.tiers.folder import Folder
from tests.support.client import random_prompt, wait_until
from tests.support.offline import await_event, joined, small_config, start, steps_of
from tests.support.tiers import bytes_in, files_in, wait_until_written, with_tiers

PROMPTS = [Request(tuple(random_prompt(65, seed)), 65, Sampling(8, temperature=20.0, seed=seed)) for seed in range(6)]


@pytest.fixture(scope="module")
def plain(tiny, tiny_draft):
    return small_config({"target": tiny, "STANDALONE": tiny_draft}, "STANDALONE", tokens=160)


@pytest.fixture(scope="module")
def expected(plain):
    return joined(steps_of(engine_of(plain), PROMPTS))


@pytest.fixture
def config(plain, tmp_path):
    return with_tiers(plain, tmp_path / "tier")


def engine_of(config):
    return start(config, NativeKernels(1))[0]


def serve(engine, requests=PROMPTS, wait=True):
    """The responses, and how many of their prompts' tokens were cached."""
    before = engine.stats.cached_tokens
    responses = []
    for request in requests:
        responses += joined(steps_of(engine, [request]))
        if wait:
            wait_until_written(engine)
    return responses, engine.stats.cached_tokens - before


def problem_of(engine):
    return engine.stats.tiers[-1].problem


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def replace_with_pipe(path, other):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "a bit of a page": lambda path, other: flip(path, entries.HEADER_BYTES + 5),
    "another version": lambda path, other: flip(path, 9),
    "torn": lambda path, other: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path, other: os.truncate(path, 0),
    "zeroed by a power cut": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "grown": lambda path, other: os.truncate(path, 1 << 34),
    "another entry, whole": lambda path, other: path.write_bytes(other),
    "a named pipe": replace_with_pipe,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_written_again(config, expected, damage):
    serve(engine_of(config), PROMPTS[:1])
    paths = files_in(config.tiers.folder)
    contents = [path.read_bytes() for path in paths]
    for path, other in zip(paths, contents[1:] + contents[:1], strict=True):
        DAMAGE[damage](path, other)

    engine = engine_of(config)
    assert serve(engine, PROMPTS[:1]) == (expected[:1], 0)
    assert engine.stats.tiers[0].damaged_entries == 16
    assert "damaged" in problem_of(engine)
    assert serve(engine_of(config), PROMPTS[:1]) == (expected[:1], 64)


def test_what_lies_before_a_damaged_entry_is_used(config, expected):
    serve(engine_of(config), PROMPTS[:1])
    first_page_first = sorted(files_in(config.tiers.folder), key=lambda path: -path.stat().st_mtime_ns)
    flip(first_page_first[10], -1)
    assert serve(engine_of(config), PROMPTS[:1]) == (expected[:1], 40)


def test_a_folder_that_is_removed_is_made_again(config, expected):
    engine = engine_of(config)
    serve(engine)
    shutil.rmtree(config.tiers.folder)
    assert serve(engine, PROMPTS[:3]) == (expected[:3], 0)
    assert serve(engine_of(config), PROMPTS[:3]) == (expected[:3], 3 * 64)


def test_a_folder_that_turns_into_a_file_is_reported_and_fails_a_flush(config, expected):
    engine = engine_of(config)
    shutil.rmtree(config.tiers.folder)
    Path(config.tiers.folder).write_text("")
    assert serve(engine) == (expected, 0)
    assert problem_of(engine) == "Not a directory"
    engine.submit(m.Flush("flush"))
    assert await_event(engine, m.Failed).problem.endswith("the storage tier was not: Not a directory")


@contextlib.contextmanager
def small_disk(mount_point, size):
    """A real file system, in a mount namespace of its own."""
    script = f"mount -t tmpfs -o size={size} tmpfs {mount_point} && echo mounted && read _"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    if not shutil.which("unshare"):
        pytest.skip("mount namespaces need Linux")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not mount a file system")
        yield Path(f"/proc/{holder.pid}/root{mount_point}")


def test_a_full_disk_costs_only_speed_and_keeps_the_latest(plain, expected, tmp_path):
    with small_disk(tmp_path, 512 << 10) as disk:
        with contextlib.suppress(OSError):
            (disk / "other").write_bytes(bytes(1 << 20))
        engine = engine_of(with_tiers(plain, disk / "tier", size=10**9))  # it starts, though nothing can be written
        assert serve(engine) == (expected, 0)
        assert problem_of(engine) == "No space left on device"
        assert files_in(disk / "tier") == []

        (disk / "other").unlink()
        assert serve(engine)[0] == expected  # more than fits
        serve(engine, PROMPTS[-1:] * 3)  # a write that fails makes room for the next
        assert not any(path.suffix for path in files_in(disk / "tier"))
        restarted = engine_of(with_tiers(plain, disk / "tier", size=10**9))
        assert serve(restarted, PROMPTS[-1:]) == (expected[-1:], 64)
        assert serve(restarted, PROMPTS[:1]) == (expected[:1], 0)


def test_the_folder_stays_within_its_bound(plain, expected, tmp_path):
    bound = 300_000
    engines = [engine_of(with_tiers(plain, tmp_path, bound)) for _ in range(2)]
    for engine in engines * 2:
        assert serve(engine, wait=False)[0] == expected
        assert bytes_in(tmp_path) <= bound
        wait_until_written(engine)
    assert serve(engines[0])[0] == expected
    assert sum(engine.stats.tiers[0].written_bytes for engine in engines) > bound
    assert bound / 3 < bytes_in(tmp_path) <= bound


def test_a_size_that_holds_nothing_is_refused(plain, tmp_path):
    with pytest.raises(ConfigError, match="--hicache-size is in GB, and 1e-07 is too small"):
        engine_of(with_tiers(plain, tmp_path, 100))
    with pytest.raises(ConfigError, match="too large for host memory"):
        engine_of(with_tiers(plain, size=10**15, host=True))


class Freezer:
    """Makes some of the folder's calls hang until the block ends, as on a network file system that has gone."""

    def __init__(self, monkeypatch, *methods):
        self.reached = threading.Event()
        self._thawed = threading.Event()
        for method in methods:
            monkeypatch.setattr(Folder, method, self._frozen(getattr(Folder, method)))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._thawed.set()

    def _frozen(self, method):
        def call(*args):
            self.reached.set()
            self._thawed.wait()
            return method(*args)

        return call


@pytest.mark.parametrize("method", ["has", "get", "touch", "put"])
def test_a_disk_that_hangs_holds_no_page_and_no_request(config, expected, monkeypatch, method):
    serve(engine_of(config), PROMPTS[:3])
    engine = engine_of(config)
    monkeypatch.setattr(tier, "_STUCK_SECONDS", 0.1)
    monkeypatch.setattr(reader, "SILENCE_SECONDS", 0.1)
    with Freezer(monkeypatch, method) as freezer:
        assert serve(engine, wait=False)[0] == expected  # which also finds nothing held
        assert freezer.reached.wait(30)
        wait_until(lambda: "has not answered" in problem_of(engine))
    # What it had begun to read or to write has since been evicted, and its pages used again.
    wait_until_written(engine)
    monkeypatch.setattr(reader, "SILENCE_SECONDS", 600)
    assert serve(engine)[0] == expected
    assert serve(engine_of(config)) == (expected, 6 * 64)


def test_host_memory_serves_while_the_folder_hangs(config, expected, monkeypatch):
    engine = engine_of(with_tiers(config, config.tiers.folder, 10**8, host=True))
    with Freezer(monkeypatch, "touch"):
        for request in PROMPTS:
            steps_of(engine, [request])
            assert engine._tiers._writers[0].wait(60)
        assert serve(engine, PROMPTS[:3], wait=False) == (expected[:3], 3 * 64)


def test_a_page_that_is_used_again_while_it_is_copied_is_not_stored(config, expected, monkeypatch):
    engine = engine_of(config)
    copying, reused = threading.Event(), threading.Event()
    pack = entries.pack

    def pack_late(pages):
        copying.set()
        reused.wait()
        return pack(pages)

    monkeypatch.setattr(entries, "pack", pack_late)
    serve(engine, PROMPTS[:1], wait=False)
    assert copying.wait(30)
    serve(engine, PROMPTS[1:], wait=False)
    reused.set()
    wait_until_written(engine)
    assert serve(engine_of(config), PROMPTS[:1]) == (expected[:1], 0)


def turn_until(engine, condition):
    wait_until(lambda: (engine.turn(), condition())[1])


@pytest.mark.parametrize("command", [m.Abort("0"), m.Flush("flush")], ids=["abort", "flush"])
def test_a_read_ends_with_its_request_or_a_flush(config, expected, monkeypatch, command):
    serve(engine_of(config), PROMPTS[:1])
    engine = engine_of(config)
    events = []
    engine.on_events = events.extend
    with Freezer(monkeypatch, "get") as freezer:
        engine.submit(m.Generate("0", PROMPTS[0]))
        turn_until(engine, freezer.reached.is_set)
        assert engine.stats.held_pages == 16
        engine.submit(command)
        turn_until(engine, lambda: not engine.stats.request_ids and not engine._tiers.is_busy)
        assert engine.stats.held_pages == 0
    assert engine.stats.cached_tokens == engine.stats.tiers[0].read_tokens == 0
    tokens = sum((event.tokens for event in events if isinstance(event, m.Tokens)), ())
    assert tokens == (expected[0] if isinstance(command, m.Flush) else ())


def test_a_read_gives_way_to_a_stream_that_needs_its_pages(config, expected, monkeypatch):
    serve(engine_of(config), PROMPTS[:1])
    engine = engine_of(config)
    events = []
    engine.on_events = events.extend
    with Freezer(monkeypatch, "get") as freezer:
        engine.submit(m.Generate("reads", PROMPTS[0]))
        turn_until(engine, freezer.reached.is_set)
        engine.submit(m.Generate("stream", Request((1, 2, 3), 3, Sampling(140))))
        while engine.turn():
            pass
    assert not engine.stats.request_ids
    assert sum((event.tokens for event in events if event.id == "reads"), ()) == expected[0]
    assert engine.stats.preemptions == 0


def test_reads_that_are_clearly_slower_than_computing_stop_for_a_while(config, expected, monkeypatch):
    engine = engine_of(config)
    serve(engine)
    monkeypatch.setattr(reader, "SLACK_SECONDS", 0)
    monkeypatch.setattr(tier, "REST_SECONDS", 600)
    monkeypatch.setattr(reader.Reader, "observe_prompt_step", lambda *args: None)
    engine._tiers._reader._prompt_seconds = 1e-5 * engine._tiers._reader._prompt_tokens
    get = Folder.get
    monkeypatch.setattr(Folder, "get", lambda *args: (time.sleep(0.002), get(*args))[1])
    assert serve(engine) == (expected, 3 * 64)  # three are measured
    monkeypatch.setattr(tier, "REST_SECONDS", 0)
    assert serve(engine, PROMPTS[:2]) == (expected[:2], 2 * 64)


def test_a_disk_that_hangs_delays_neither_the_launch_nor_a_flushs_reply(config, expected, monkeypatch):
    monkeypatch.setattr(setup, "OPEN_SECONDS", 0.1)
    monkeypatch.setattr(tiers, "FLUSH_SECONDS", 0.1)
    with Freezer(monkeypatch, "open", "clear"):
        engine = engine_of(config)
        assert serve(engine, PROMPTS[:1])[0] == expected[:1]
        engine.submit(m.Flush("flush"))
        assert "the storage tier was not: it has not answered" in await_event(engine, m.Failed).problem
        assert serve(engine, PROMPTS[:1], wait=False) == (expected[:1], 0)  # what was to be flushed is not read
