"""Compiles the kernels of mixtures of experts, for a GPU that need not be here. It prints as compile_for does.

python -m tests.cuda.compile_experts 90 DeepSeek-V3:8  # all that a rank of eight launches, with --ep-size 8
python -m tests.cuda.compile_experts 80 awq+nvfp4      # one layer's experts: the forms of gate and up, and of down
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.runtime.jit import JITFunction

from checks import published
from pdspec.core.moe_config import Routing
from pdspec.core.step import Phase
from pdspec.kernels.experts import ExpertWeights, Router, SharedExpert
from pdspec.kernels.triton import TritonKernels
from pdspec.loader.checkpoint import Weights
from pdspec.runner.check.made_up import made_up_matrix
from pdspec.runner.graphs import buckets
from pdspec.runner.load import warm_up
from pdspec.runner.step import Shape
from tests.cuda.compile_for import PretendDriver, empty, resources
from tests.cuda.large_models import load_rank, take_step
from tests.support.forms import FORMS
from tests.support.meta import read_on_meta

_LAYERS = 4  # every kind of layer is among them


def start_model(name, ep_size):
    """Returns what launches the steps that come after start-up."""
    with tempfile.TemporaryDirectory() as folder:
        loaded = load_rank(Path(folder), published.with_layers(published.MODELS[name], _LAYERS), int(ep_size))
    config = loaded.sizes.config
    warm_up(loaded.step, loaded.states, config)
    eager = [Shape(Phase.PROMPT, 1, 8192, 1, 1, 0, 0), Shape(Phase.PROMPT, 37, 1001, 37, 1, 0, 0)]
    return lambda: [take_step(loaded, shape) for shape in [*buckets(config, draft_slots_ahead=0), *eager]]


def start_layer(gate_up, down):
    """With biases, a gated shared expert, and DeepSeek-V2's routing, whose groups are not a power of two."""
    hidden = 1024
    size = 768

    def matrix(name, outputs, inputs):
        if name == "plain":
            return empty(outputs, inputs)
        return made_up_matrix(FORMS[name], outputs, inputs, torch.bfloat16)

    kernels = TritonKernels("meta")
    expert = ExpertWeights(
        matrix(gate_up, 2 * size, hidden), matrix(down, hidden, size), empty(2 * size), empty(hidden)
    )
    packed = kernels.pack_experts([expert], range(1), "gelu_tanh")
    routing = Routing(experts=160, top_k=6, groups=8, top_groups=3)
    router = Router(kernels.pack(empty(160, hidden)), routing, None, empty(160, dtype=torch.int64))

    def launch(num_tokens):
        x = empty(num_tokens, hidden)
        routes = kernels.route(x, router, empty(num_tokens, dtype=torch.int64), 16)
        kernels.experts(x, routes, packed, SharedExpert(x, empty(num_tokens, 1)))

    launch(3)
    return lambda: [launch(num_tokens) for num_tokens in (1, 1000, 8192)]


def main(capability, *subjects):
    triton.runtime.driver.set_active(PretendDriver(int(capability)))
    Weights._read = read_on_meta
    compiled = {}
    run = JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    for subject in subjects:
        compiled.clear()
        serve = start_model(*subject.split(":")) if ":" in subject else start_layer(*subject.split("+"))
        at_start = set(compiled)
        serve()
        for key, kernel in compiled.items():
            print(json.dumps(resources(kernel) | {"model": subject, "late": key not in at_start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
