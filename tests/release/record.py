"""Writes `data/` from the real release: `python -m tests.release.record`, with helm on the path.

The files that it does not write are inputs: the target's layout, and the two `--config` files.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from safetensors.numpy import load_file

from tests.release import chart
from tests.release.checkout import RELEASE_ENV, python_of, release_checkout
from tests.release.deployment import DATA, deployment, speculate, write_checkpoint, write_target
from tests.release.surface import observe
from tests.support import language
from tests.support.processes import Process


def save(name, content):
    (DATA / f"{name}.json").write_text(json.dumps(content, indent=1, default=sorted) + "\n")


def record_flags(python):
    output = subprocess.check_output([python, Path(__file__).with_name("list_flags.py")], env=os.environ | RELEASE_ENV)
    save("flags", json.loads(output))


def record_head_layout(python, target, scratch):
    prompts = language.write_prompts(scratch / "prompts.jsonl", 40)
    command = (
        f"pdspec train-draft --model {target} --data {prompts} --output {scratch}/trained --threads 1 "
        "--max-new-tokens 32 --temperature 1 --epochs 1 --draft-vocab-size 192"
    )
    subprocess.run([python, "-m", *command.split()], env=os.environ | RELEASE_ENV, check=True)
    tensors = load_file(scratch / "trained/model.safetensors")
    layout = {
        "config": json.loads((scratch / "trained/config.json").read_text()),
        "tensors": {name: " ".join(map(str, [tensor.dtype, *tensor.shape])) for name, tensor in tensors.items()},
    }
    save("head", layout)
    return layout


def record_cost_cache(python, target, head, scratch):
    command = f"pdspec serve --model {target} --speculative-draft-model-path {head} --max-total-tokens 8192 --threads 1"
    with Process(command, env=RELEASE_ENV | {"XDG_CACHE_HOME": str(scratch)}, python=python) as server:
        server.wait_ready()
    (file,) = (scratch / "pdspec").iterdir()
    shutil.copy(file, DATA / "costs.json")


def record_chart(folder):
    chart.VALUES.mkdir(exist_ok=True)
    for file in (folder / "values.yaml", *folder.glob("examples/*.yaml")):
        shutil.copy(file, chart.VALUES)
    save("chart", {case: chart.render(folder, case) for case in chart.CASES})


def record(scratch):
    checkout = release_checkout()
    python = python_of(checkout)
    record_chart(checkout / "helm/pdspec")
    record_flags(python)
    target = write_target(scratch / "target")
    head = write_checkpoint(scratch / "head", record_head_layout(python, target, scratch))
    record_cost_cache(python, target, head, scratch)
    with deployment(target, head, python, RELEASE_ENV) as servers:
        save("acceptance", speculate(servers["balancer"]))
        save("http", observe(servers))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
