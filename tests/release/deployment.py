"""One small deployment, started the same way from the release and from this commit."""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support.checkpoints import byte_tokenizer
from tests.support.client import generate_body, random_prompt
from tests.support.processes import Process

DATA = Path(__file__).parent / "data"
TOKEN = "007"  # as in data/worker.yaml and data/balancer.yaml
TEMPLATE = "{{ messages[-1].content }}{% if think %}<think>{% endif %}"


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def write_checkpoint(folder, layout):
    """Fills a recorded config.json, and the names, types and shapes of its tensors, with seeded values."""
    generator = np.random.RandomState(0)  # NumPy promises that this generator's stream will never change
    config = layout["config"]
    tensors = {}
    for name, description in sorted(layout["tensors"].items()):
        dtype, *sizes = description.split()
        shape = [int(size) for size in sizes]
        if name == "d2t":
            target_ids = np.sort(generator.permutation(config["vocab_size"])[: shape[0]])
            values = target_ids - np.arange(shape[0])
        elif name == "t2d":
            values = np.isin(np.arange(shape[0]), target_ids)
        elif "norm" in name:
            values = 1 + 0.2 * generator.standard_normal(shape)
        elif "embed" in name:
            values = generator.standard_normal(shape)
        else:
            values = 1.2 * shape[1] ** -0.5 * generator.standard_normal(shape)
        tensors[name] = values.astype(dtype)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_target(folder):
    write_checkpoint(folder, recorded("target"))
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@contextlib.contextmanager
def deployment(target, head, python=sys.executable, env=None):
    """A split cluster and a colocated server, by name, configured from the `--config` files."""
    flags = f"--config {DATA}/worker.yaml --model {target} --speculative-draft-model-path {head}"
    with contextlib.ExitStack() as stack:

        def start(command):
            return stack.enter_context(Process(command, key=TOKEN, env=env, python=python))

        colocated = start(f"pdspec serve {flags} --speculative-algorithm EAGLE3,NGRAM")
        prefill = start(f"pdspec.launch_server {flags} --disaggregation-mode prefill")
        decode = start(f"pdspec.launch_server {flags} --disaggregation-mode decode")
        balancer = start(f"pdspec.mini_lb --config {DATA}/balancer.yaml --prefill {prefill.url} --decode {decode.url}")
        servers = {"colocated": colocated, "prefill": prefill, "decode": decode, "balancer": balancer}
        yield {name: server.wait_ready() for name, server in servers.items()}


def speculate(server):
    """Tokens, and how many each step gave.

    A drafter ranks tokens under the target's own noise. So at a high temperature even a head with made-up weights is
    often right, and just where it is right depends on all of its arithmetic.
    """
    results = []
    for seed, length in enumerate([3, 8, 21, 40]):
        body = generate_body(random_prompt(length), 64, temperature=2.0, sampling_seed=seed)
        response = server.ok("/generate", body | {"return_step_lengths": True})
        results.append(
            {
                "output_ids": " ".join(map(str, response["output_ids"])),
                "step_lengths": " ".join(map(str, response["meta_info"]["step_lengths"])),
            }
        )
    return results
