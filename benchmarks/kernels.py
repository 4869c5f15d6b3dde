"""The CPU's matrix product, and a whole decode step, against this machine's measured limits.

A shared machine's limits drift, so they are measured again in each round. Every time is the best of its round, and
every figure the median of the rounds.
"""

import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import torch

from pdspec.core.request import Request, Sampling
from pdspec.engine import offline
from pdspec.engine.build import build_engine
from pdspec.kernels.native import NativeKernels
from pdspec.launch.flags import DEFAULT_MODEL, serve_parser
from pdspec.launch.serve import preflight
from pdspec.launch.settings import engine_config
from pdspec.loader import hub


def main() -> None:
    flags = ["--model", DEFAULT_MODEL, "--device=cpu", "--speculative-algorithm=NONE"]
    config = engine_config(serve_parser().parse_args(flags), "null")
    engine, kernels = build_engine(config, preflight(config)), NativeKernels(config.threads)
    weight = torch.randn(8192, 2048).bfloat16()
    matrices = [kernels.pack(weight) for _ in range(32)]  # 1 GiB, so that no cache holds them
    model_bytes = sum(file.stat().st_size for file in hub.fetch_weights(config.model).glob("*.safetensors"))

    def product(rows: int) -> float:
        x, began = torch.randn(rows, 2048), time.perf_counter()
        for matrix in matrices:
            kernels.linear(x, matrix)
        return time.perf_counter() - began

    def decode_step() -> float:
        times = [time.perf_counter() for _ in offline.generate(engine, [("", Request((1,) * 64, 64, Sampling(30)))])]
        return min(later - earlier for earlier, later in pairwise(times))

    limits, figures = [], defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-std=c++17", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["c++", *flags, Path(__file__).with_name("limits.cpp"), "-o", f"{folder}/limits"], check=True)
        for _ in range(7):
            bandwidth, arithmetic = map(
                float, subprocess.check_output([f"{folder}/limits", str(config.threads)]).split()
            )
            limits.append((bandwidth / 1e9, arithmetic / 1e9))
            work = {"A whole decode step": (decode_step(), model_bytes, 1)} | {
                f"1 GiB by {rows} rows": (min(product(rows) for _ in range(5)), 2**30, rows)
                for rows in (1, 4, 8, 16, 128)
            }
            for name, (seconds, size, rows) in work.items():
                figures[name].append((1e3 * seconds, size / seconds / bandwidth, size * rows / seconds / arithmetic))

    print("{}, {} threads: {:.1f} GB/s, {:.0f} GFLOP/s".format(kernels.name, config.threads, *_medians(limits)))
    print("| Work | ms | Of the bandwidth limit | Of the arithmetic limit |\n| --- | --- | --- | --- |")
    for name, rounds in figures.items():
        print("| {} | {:.0f} | {:.0%} | {:.0%} |".format(name, *_medians(rounds)))


def _medians(rounds: list[tuple[float, ...]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


if __name__ == "__main__":
    main()
