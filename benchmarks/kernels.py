"""The CPU's matrix product, and a full decode step, against this machine's measured limits.

A shared machine's limits drift, so they are measured again in each round. Every time is the best
of its round, and every figure the median of the rounds.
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
    engine = build_engine(config, preflight(config))
    kernels = NativeKernels(config.threads)
    weight = torch.randn(8192, 2048).bfloat16()
    matrices = [kernels.pack(weight) for _ in range(32)]  # 1 GiB, so that no cache holds them
    files = hub.fetch_weights(config.model).glob("*.safetensors")
    model_bytes = sum(file.stat().st_size for file in files)

    def product(num_tokens: int) -> float:
        x = torch.randn(num_tokens, 2048)
        began = time.perf_counter()
        for matrix in matrices:
            kernels.linear(x, matrix)
        return time.perf_counter() - began

    def decode_step() -> float:
        request = Request((1,) * 64, 64, Sampling(30))
        times = [time.perf_counter() for _ in offline.generate(engine, [("", request)])]
        return min(later - earlier for earlier, later in pairwise(times))

    limits = []
    figures = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        program = build_limits(Path(folder))
        for _ in range(7):
            output = subprocess.check_output([program, str(config.threads)])
            bandwidth, arithmetic, _ = map(float, output.split())
            limits.append((bandwidth / 1e9, arithmetic / 1e9))
            cases = [("A decode step", decode_step(), model_bytes, 1)]
            for num_tokens in (1, 4, 8, 16, 128):
                best = min(product(num_tokens) for _ in range(5))
                cases.append((f"1 GiB by {num_tokens} tokens", best, 2**30, num_tokens))
            for name, seconds, size, num_tokens in cases:
                of_bandwidth = size / seconds / bandwidth
                # A weight is two bytes, and takes two operations for each token.
                of_arithmetic = size * num_tokens / seconds / arithmetic
                figures[name].append((1e3 * seconds, of_bandwidth, of_arithmetic))

    gigabytes, gigaflops = _medians(limits)
    print(f"{kernels.name}, {config.threads} threads: {gigabytes:.1f} GB/s, {gigaflops:.0f} GFLOP/s")
    print("| Case | ms | Of the bandwidth limit | Of the arithmetic limit |")
    print("| --- | --- | --- | --- |")
    for name, rounds in figures.items():
        print("| {} | {:.0f} | {:.0%} | {:.0%} |".format(name, *_medians(rounds)))


def build_limits(folder: Path) -> Path:
    program = folder / "limits"
    flags = ["-O3", "-march=native", "-std=c++17", "-ffp-contract=fast", "-pthread"]
    source = Path(__file__).with_name("limits.cpp")
    subprocess.run(["c++", *flags, source, "-o", program], check=True)
    return program


def _medians(rounds: list[tuple[float, ...]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


if __name__ == "__main__":
    main()
