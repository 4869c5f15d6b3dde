"""Compiles each kernel that Llama-3.1-8B with an EAGLE-3 head launches, for a GPU that need not be here.

Run as `python -m tests.cuda.compile_for 90`. It takes real steps on the meta device, and prints each kernel's use of
resources as a line of JSON. Then it does the same for one layer of Gemma 3, and for quantised weights and KV.
"""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.llama import llama_8b
from pdspec.core.step import Phase
from pdspec.device.batch import ForwardBatch
from pdspec.kernels.interface import KvCache, Rotary
from pdspec.kernels.quantized import FP8, Quantized
from pdspec.kernels.triton import TritonKernels
from pdspec.loader.checkpoint import Weights
from pdspec.runner.graphs import buckets
from pdspec.runner.load import load_runner, warm_up
from pdspec.runner.step import ScheduledBatch, Shape
from tests.support.forms import FORMS
from tests.support.meta import read_on_meta


@dataclasses.dataclass
class PretendDriver:
    capability: int

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def copies_in_flight(ir):
    """For each wait inside a loop, how many groups of copies it leaves running."""
    loops = re.finditer(r"^( +)\S.* scf\.for .*?\n(?s:(.*?))^\1}", ir, re.MULTILINE)
    return [int(count) for loop in loops for count in re.findall(r"async_wait.*num = (\d+)", loop[2])]


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = {name.lower(): int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    found["vectorised"] = "ld.global.b16" not in kernel.asm["ptx"]
    found["fp8_products"] = bool(re.search(r"mma\S*\.e4m3\.e4m3", kernel.asm["ptx"]))
    found["in_flight"] = copies_in_flight(kernel.asm["ttgir"])
    return {"name": kernel.name, "warps": kernel.metadata.num_warps, "shared": kernel.metadata.shared} | found


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_gemma_layer(kernels):
    """What a sliding layer of Gemma-3-12B has and Llama lacks: heads of 256 with norms, a window and a GELU gate."""
    kv = KvCache(empty(9, 8, 1, 2, 16, 256), empty(2, 512, dtype=torch.int32))
    batch = ForwardBatch(*empty(6, 16, dtype=torch.int64))
    norm = empty(256, dtype=torch.float32)
    rotary = Rotary(empty(8192, 256, dtype=torch.float32), norm, norm, 1e-6)
    q = kernels.rope_and_store(empty(16, 32 * 256), batch, rotary, kv, 0)
    kernels.attention(q, batch, kv, 0, window=1024)
    kernels.linear(empty(16, 3840), kernels.pack(empty(2 * 15360, 3840), gate="gelu_tanh"))


def launch_quantized(kernels):
    """Each kind of code, scale and zero point, at each tiling, and attention over FP8 KV."""
    for name in ("int4", "int8", "fp8", "awq", "gptq-ordered", "nvfp4", "mxfp8"):
        form = FORMS[name]
        outputs = 256 if form.zeros else 4096  # so few that the inputs are split
        inputs = 14336
        by_group = (outputs, form.groups(inputs))
        weight = Quantized(
            form,
            torch.bfloat16,
            empty(outputs, inputs, dtype=torch.uint8),
            empty(*by_group, dtype=form.scale_dtype),
            zeros=empty(*by_group, dtype=torch.uint8) if form.zeros else None,
            row_scales=empty(outputs, dtype=torch.float32) if form.row_scales else None,
            order=empty(inputs, dtype=torch.int32) if form.reordered else None,
        )
        kernels.linear(empty(1, inputs), kernels.pack(weight))

    kv = KvCache(empty(9, 8, 1, 2, 16, 128, dtype=FP8), empty(2, 512, dtype=torch.int32))
    batch = ForwardBatch(*empty(6, 16, dtype=torch.int64))
    rotary = Rotary(empty(8192, 128, dtype=torch.float32), key_scale=0.3, value_scale=0.7)
    kernels.attention(kernels.rope_and_store(empty(16, 48 * 128), batch, rotary, kv, 0), batch, kv, 0)


def main(capability):
    triton.runtime.driver.set_active(PretendDriver(capability))
    Weights._read = read_on_meta
    compiled = {}
    run = JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    with tempfile.TemporaryDirectory() as folder:
        config = llama_8b(Path(folder), graph_sizes=(1, 3, 128), layers=7, tokens=4096)
        loaded = load_runner(config, TritonKernels("meta"))
    warm_up(loaded.step, loaded.states, config)
    at_start = set(compiled)
    eager = [Shape(Phase.PROMPT, 1, 8192, 1, 1, 8192, 0), Shape(Phase.PROMPT, 37, 1001, 333, 13, 777, 35, 3, True)]
    for shape in [*buckets(config, draft_slots_ahead=0), *eager]:
        zeros = torch.zeros(len(ScheduledBatch._fields), shape.requests, dtype=torch.int64, device="meta")
        loaded.step(ScheduledBatch(*zeros), shape)
    for key, kernel in compiled.items():
        print(json.dumps(resources(kernel) | {"model": "llama", "late": key not in at_start}))

    for model, launch in (("gemma", launch_gemma_layer), ("quantized", launch_quantized)):
        compiled.clear()
        launch(TritonKernels("meta"))
        for kernel in compiled.values():
            print(json.dumps(resources(kernel) | {"model": model, "late": False}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
