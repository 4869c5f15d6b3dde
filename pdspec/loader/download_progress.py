"""Counts a download for the log. The hub's own bars show only on a terminal, where they would garble the log."""

import io
from typing import Any

from tqdm import tqdm

from pdspec.core.progress import share_of_bytes

PARALLEL_FILES = 8


class DownloadProgress:
    """Give the hub's client `bar_class`. It makes one bar that counts files, and others that count bytes."""

    def __init__(self) -> None:
        bars: list[Any] = []

        class HiddenBar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0

            def __init__(self, *args: Any, **options: Any) -> None:
                options.pop("name", None)  # which only the hub's own class takes
                options.update(file=io.StringIO(), disable=False)
                super().__init__(*args, **options)
                bars.append(self)

            def display(self, *args: Any, **options: Any) -> None:
                pass

        self.bar_class = HiddenBar
        self._bars = bars

    def amount(self) -> str:
        files = next((bar for bar in self._bars if bar.unit != "B"), None)
        byte_bars = [bar for bar in self._bars if bar.unit == "B" and bar.total]
        if files is None:
            return "listing its files"
        files_done = f"{files.n} of {files.total} files"
        if not byte_bars:
            return files_done
        total = byte_bars[-1].total  # of the files that have begun
        done = min(total, max(bar.n for bar in byte_bars))
        if files.total - files.n > PARALLEL_FILES:
            return f"{done / 1e9:.1f} GB, {files_done}"
        return share_of_bytes(done, total)
