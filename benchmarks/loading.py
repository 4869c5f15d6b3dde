"""Each tensor-parallel rank's peak memory while it loads a model on CPU, and the bytes that it reads. For Linux.

Each rank is a fresh process, and runs a worker's own loading, launch check included, with a small KV pool. Both figures
are the kernel's: peak resident memory over that of the same process before loading, and the bytes that its read calls
returned. They are given as shares of the size of the weight files.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from pdspec.core.config import EngineConfig
from pdspec.core.layout import Rank
from pdspec.core.worker import COLOCATED
from pdspec.engine.device import open_kernels
from pdspec.launch.flags import serve_parser
from pdspec.launch.settings import engine_config
from pdspec.loader import hub
from pdspec.runner.load import load_runner

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class Usage(NamedTuple):
    """In bytes."""

    idle: int
    peak: int  # over idle
    after: int  # over idle
    read: int


def measure_rank(config: EngineConfig, rank: Rank, meeting_file: str) -> Usage:
    kernels = open_kernels(config, rank, meeting_file)
    process = psutil.Process()
    idle = process.memory_info().rss
    read_before = process.io_counters().read_chars
    loaded = load_runner(config, kernels)
    usage = Usage(
        idle=idle,
        peak=_peak_resident_bytes() - idle,
        after=process.memory_info().rss - idle,
        read=process.io_counters().read_chars - read_before,
    )
    kernels.group.barrier(loaded.pool.device)  # so that no rank leaves while another still needs it
    return usage


def measure(config: EngineConfig) -> list[Usage]:
    size = config.device.tp_size
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, spawn) as pool:
        futures = [pool.submit(measure_rank, config, Rank(number, size), f"{folder}/ranks") for number in range(size)]
        return [future.result() for future in futures]


def _peak_resident_bytes() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="in safetensors, as pickles are mapped and not read")
    parser.add_argument("--tp-size", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    print("| Ranks | Rank | Files (GB) | Idle (GB) | Peak over idle | After loading | Read |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for size in args.tp_size:
        flags = [f"--model={args.model}", f"--tp-size={size}", "--device=cpu", "--max-total-tokens=256"]
        config = engine_config(serve_parser().parse_args([*flags, "--speculative-algorithm=NONE"]), COLOCATED)
        folder = hub.fetch_weights(config.model)
        total = sum(path.stat().st_size for path in hub.weight_files(folder))
        for number, usage in enumerate(measure(config)):
            shares = " | ".join(f"{value / total:.3f}" for value in (usage.peak, usage.after, usage.read))
            print(f"| {size} | {number} | {total / 1e9:.2f} | {usage.idle / 1e9:.2f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
