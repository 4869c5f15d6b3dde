"""Step times on one GPU, for made-up Llama-3.1-8B and EAGLE-3 weights: `python -m benchmarks.gpu`.

Each figure is the median wall time of a step, launch and read-back included, with every request CONTEXT tokens long.
`--rehearse` runs the same code on a toy model on CPU, where the figures mean nothing.
"""

import argparse
import dataclasses
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.llama import llama_8b
from pdspec.core.config import DeviceConfig, EngineConfig, SpeculationConfig
from pdspec.core.plan import PageGrant, Phase, Plan, Seating, Work
from pdspec.core.request import Sampling
from pdspec.engine.device import open_kernels
from pdspec.kernels.interface import Kernels, KvCache, Rows
from pdspec.runner.graphs import CudaRecorder
from pdspec.runner.load import Loaded, load_runner

CONTEXT = 512
PAGES_EACH = CONTEXT // 16 + 4
TOY = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 32000}


def seconds(function: Callable[[], object], repeats: int = 15) -> float:
    times = []
    for _ in range(3 + repeats):
        began = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[3:])


def graphed(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    return CudaRecorder()(function) if torch.cuda.is_available() else function


def bandwidth(device: torch.device) -> float:
    """Bytes a second: the better of a sum and a matrix-vector product over memory far larger than any cache."""
    data = torch.ones(1 << (17 if device.type == "cuda" else 8), 1 << 14, dtype=torch.bfloat16, device=device)
    return data.nbytes / min(seconds(data.view(torch.float32).sum), seconds(lambda: functional.linear(data[:1], data)))


def step_seconds(loaded: Loaded, batch: int) -> float:
    guesses = 15 * bool(loaded.draft)
    seatings = [
        Seating(seat, [seat] * CONTEXT, CONTEXT - 1, Sampling(1), absorbed=CONTEXT - 1) for seat in range(batch)
    ]
    grants = [PageGrant(seat, 0, range(1 + seat * PAGES_EACH, 1 + (1 + seat) * PAGES_EACH)) for seat in range(batch)]
    loaded.runner.launch(
        Plan(seatings, grants, [Work(seat, 1, drafts=guesses) for seat in range(batch)], depth=3)
    ).land()
    plan = Plan(work=[Work(seat, 1, guesses, drafts=guesses) for seat in range(batch)], phase=Phase.DECODE, depth=3)

    def step() -> None:
        loaded.seats.lengths[:batch].fill_(CONTEXT)
        loaded.runner.launch(plan).land()

    return seconds(step)


def with_target_graph(forward: Callable[[Rows], tuple[Tensor, ...]]) -> Callable[[Rows], tuple[Tensor, ...]]:
    """As most servers run: the target's pass is a graph, and the rest of the step is launched from Python."""
    graphs = {}

    def replay(rows: Rows) -> tuple[Tensor, ...]:
        if len(rows.tokens) not in graphs:
            fixed = Rows(*(tensor.clone() for tensor in rows.tensors), rows.runs)
            graphs[len(rows.tokens)] = fixed, graphed(lambda: forward(fixed))
        fixed, graph = graphs[len(rows.tokens)]
        torch._foreach_copy_(fixed.tensors, rows.tensors)
        return graph()

    return replay


def measure_steps(config: EngineConfig, kernels: Kernels, batches: tuple[int, ...]) -> dict[str, list[float]]:
    loaded = load_runner(config, kernels)
    times = {"merged": [step_seconds(loaded, batch) for batch in batches]}
    loaded.runner.graphs.covering = lambda shape: None
    times["eager"] = [step_seconds(loaded, batch) for batch in batches]
    loaded.step._forward = with_target_graph(loaded.step._forward)
    return times | {"target graph": [step_seconds(loaded, batch) for batch in batches]}


def compare_attention(kernels: Kernels, batch: int, new: int, context: int) -> tuple[float, float]:
    """Ours on scattered pages, and PyTorch's on dense keys, for the last `new` rows of each request."""
    device, dtype, pages = kernels.device, kernels.activation_dtype(torch.bfloat16), context // 16
    data = torch.randn(batch * pages, 8, 1, 2, 16, 128, dtype=dtype, device=device)
    kv = KvCache(data, torch.randperm(batch * pages, device=device).view(batch, pages).int())
    seats = torch.arange(batch, device=device).repeat_interleave(new)
    positions = torch.arange(context - new, context, device=device).repeat(batch)
    rows = Rows(seats, positions, positions, seats, positions, torch.ones_like(seats), batch)
    q = torch.randn(batch * new, 32 * 128, dtype=dtype, device=device)
    dense = [torch.randn(batch, *shape, 128, dtype=dtype, device=device) for shape in [(32, new), *[(8, context)] * 2]]
    calls = [
        lambda layer: kernels.attention(q, rows, KvCache(data.expand(-1, -1, 8, -1, -1, -1), kv.page_table), layer),
        lambda layer: functional.scaled_dot_product_attention(*dense, is_causal=new > 1, enable_gqa=True),
    ]
    ours, theirs = (seconds(graphed(lambda call=call: [call(layer) for layer in range(8)][-1])) / 8 for call in calls)
    return ours, theirs


@torch.inference_mode()
def main(rehearse: bool) -> None:
    batches = (1, 2) if rehearse else (1, 4, 16, 32, 64, 128)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"layers": 7, **TOY} if rehearse else {}
        config = llama_8b(Path(folder), batches, max(batches) * PAGES_EACH * 16, **sizes)
        config = dataclasses.replace(config, device=DeviceConfig("cpu" if rehearse else "cuda", graph_sizes=batches))
        kernels = open_kernels(config)
        limit = bandwidth(kernels.device)
        plain = measure_steps(dataclasses.replace(config, speculation=SpeculationConfig()), kernels, batches)
        gc.collect()
        eagle = measure_steps(config, kernels, batches)

    print(f"\n{'a rehearsal' if rehearse else torch.cuda.get_device_name()}, torch {torch.__version__}; ms a step")
    print(f"{'batch':24}", *(f"{batch:8}" for batch in batches))
    for name, times in (("plain", plain), ("EAGLE-3", eagle)):
        for mode in ("eager", "target graph", "merged"):
            print(f"{name + ', ' + mode:24}", *(f"{1e3 * each:8.2f}" for each in times[mode]))
    read = 2 * (32 * 4096 * (6144 + 4096 + 3 * 14336) + 4096 * 128256) + CONTEXT * 32 * 2 * 1024 * 2  # weights and KV
    print(f"Plain decode at batch 1: {read / plain['merged'][0] / limit:.0%} of {limit / 1e9:.0f} GB/s (target: 75%)")
    print(f"A merged EAGLE-3 step at batch 1: {eagle['merged'][0] / plain['merged'][0]:.2f} plain steps (target: 1.3)")
    cases = [(1, 32, 32), (2, 1, 32)] if rehearse else [(1, 2048, 2048), (1, 8192, 8192), (1, 1, 8192), (128, 1, 2048)]
    for case in cases:
        ours, theirs = compare_attention(kernels, *case)
        print(
            "Attention, {} x {} rows over {} keys:".format(*case), f"{1e6 * ours:.0f} us; PyTorch {1e6 * theirs:.0f} us"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    main(parser.parse_args().rehearse)
