"""Engines with cache tiers, and what their folders hold."""

import contextlib
import dataclasses
from pathlib import Path

from pdspec.core.config import TierConfig
from pdspec.tiers import ledger, reader
from pdspec.tiers.folder import SUBFOLDER


def with_tiers(config, folder=None, size=None, host=False):
    return dataclasses.replace(config, tiers=TierConfig(host, folder and str(folder), size))


def always_read(monkeypatch):
    """A tiny model computes about as fast as it reads, so the choice would follow the machine's load."""
    monkeypatch.setattr(reader, "SLACK_SECONDS", 600)
    monkeypatch.setattr(reader, "SILENCE_SECONDS", 600)


def wait_until_written(engine):
    assert engine._tiers.wait_until_written(60)


def files_in(folder):
    return sorted(path for path in Path(folder, SUBFOLDER).glob("*") if path.name != ledger.NAME)


def bytes_in(folder):
    """At one moment: under the lock, no file comes or goes."""
    total = 0
    with contextlib.suppress(FileNotFoundError), ledger.locked(Path(folder, SUBFOLDER)):
        for path in files_in(folder):
            with contextlib.suppress(FileNotFoundError):  # but for a damaged one
                total += path.lstat().st_size
    return total
