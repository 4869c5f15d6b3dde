"""The attention kernel's tile sizes: built-in ones, or those that a sweep found fastest on this kind of GPU."""

import itertools
import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import triton

log = logging.getLogger(__name__)

FORMAT = 2  # also raised when the kernel changes enough to outdate what was measured
_HOPPER = 90
# The compiler divides the stages between the page table's load and the keys' loads that depend on it. With fewer than
# five, the loop waits for the copies that it has only just issued.
_STAGES = 5


class AttentionShape(NamedTuple):
    group: int  # query heads for each KV head
    head_dim: int
    page_size: int
    dtype: torch.dtype


class Tiling(NamedTuple):
    queries: int  # tokens x the query heads of a KV head
    keys: int
    warps: int
    stages: int


class TileTable:
    """For each shape, one tiling for each size of tile, from small to large: decoding, trees, prompts."""

    def __init__(self, device: torch.device, folder: Path | None = None) -> None:
        self._device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        self._folder = folder or Path(cache_home, "pdspec")
        self._tilings: dict[AttentionShape, list[Tiling]] = {}

    def tilings(self, shape: AttentionShape) -> list[Tiling]:
        """The saved ones, or else the defaults. The file is read once."""
        if shape not in self._tilings:
            self._tilings[shape] = self._read(shape) or defaults(shape)
        return self._tilings[shape]

    def save(self, shape: AttentionShape, winners: Sequence[Tiling]) -> Path:
        """Keeps `winners` for later starts. A size of tile that has no winner keeps its present tiling."""
        by_size = {tiling.queries: tiling for tiling in self.tilings(shape)}
        for winner in winners:
            if winner not in candidates(shape):
                raise ValueError(f"{winner} is not a candidate for {shape}")
            by_size[winner.queries] = winner
        tilings = list(by_size.values())

        file = self._file(shape)
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps({"key": self._key(shape), "tilings": [each._asdict() for each in tilings]}))
        partial.replace(file)
        self._tilings[shape] = tilings
        return file

    def _read(self, shape: AttentionShape) -> list[Tiling] | None:
        file = self._file(shape)
        try:
            saved = json.loads(file.read_bytes())
            # Looking each one up refuses any other, and turns a 64.0 into the integer that the compiler needs.
            allowed = {tiling: tiling for tiling in candidates(shape)}
            tilings = [allowed[Tiling(**each)] for each in saved["tilings"]]
            complete = [each.queries for each in tilings] == [each.queries for each in defaults(shape)]
            if complete and saved["key"] == self._key(shape):
                log.info("Using the attention tiles in %s", file)
                return tilings
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            pass
        log.warning("Ignoring %s, which is damaged or out of date", file)
        return None

    def _key(self, shape: AttentionShape) -> dict[str, object]:
        key = {"format": FORMAT, "device": self._device_name, "triton": triton.__version__}
        return key | shape._asdict() | {"dtype": str(shape.dtype)}

    def _file(self, shape: AttentionShape) -> Path:
        words = re.findall(r"[a-z0-9]+", " ".join(map(str, (self._device_name, *shape))).lower())
        return self._folder / f"tiles-{'-'.join(words)}.json"


def defaults(shape: AttentionShape) -> list[Tiling]:
    """Chosen from the compiler's output. Except on Hopper, each fits the smallest GPUs' 99 KB of shared memory."""
    least = max(16, triton.next_power_of_2(shape.group))
    if _is_wide(shape):
        return [Tiling(least, 16, 4, 1)]
    # Except on Hopper, a product's operands pass through registers, where a large tile leaves room for fewer keys.
    keys = 64 if is_hopper() else 32
    larger = [Tiling(64, keys, 4, _STAGES), Tiling(128, keys, 8, _STAGES)]
    return [Tiling(least, 64, 4, _STAGES), *(tiling for tiling in larger if tiling.queries > least)]


def for_fp8_pages(tilings: list[Tiling]) -> list[Tiling]:
    """Except on Hopper, the middle tile has no registers to spare for widening keys and values."""
    if is_hopper() or len(tilings) < 3:
        return tilings
    return [tilings[0], tilings[-1]]


def latent_tilings(dtype: torch.dtype, fp8_pages: bool) -> list[Tiling]:
    """For vectors of 512 + 64, from small to large. No sweep tunes them.

    A query's running sum has 512 values, so a tile of 64 queries spills. Widening FP8 takes registers too.
    """
    if dtype == torch.float32:
        return [Tiling(16, 16, 8, 1)]
    if not is_hopper():
        return [Tiling(16, 32, 8 if fp8_pages else 4, _STAGES), Tiling(32, 16, 8, _STAGES)]
    if fp8_pages:
        return [Tiling(16, 64, 8, _STAGES), Tiling(32, 32, 8, _STAGES)]
    return [Tiling(16, 32, 4, _STAGES), Tiling(32, 64, 8, _STAGES)]


def candidates(shape: AttentionShape) -> list[Tiling]:
    """What a sweep should try, the defaults first. Some may need more shared memory than a GPU has."""
    found = defaults(shape)
    keys = [32, 64, 128]
    stages = [3, 5, 7]
    if _is_wide(shape):
        keys = [16, 32]
        stages = [1, 3]
    for default, some_keys, some_stages in itertools.product(defaults(shape), keys, stages):
        found.append(default._replace(keys=some_keys, stages=some_stages))
    return list(dict.fromkeys(found))


def _is_wide(shape: AttentionShape) -> bool:
    return shape.head_dim * shape.dtype.itemsize > 256 or shape.dtype == torch.float32


def is_hopper() -> bool:
    """The interpreter stands in for one."""
    return bool(triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().arch == _HOPPER)
