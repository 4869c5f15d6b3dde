"""What quantisation costs: the mean loss on held-out text, in nats a token, beside llama.cpp's formats.

It scores as llama-perplexity does: the text is cut into windows of 512 tokens, and the second half of each counts.
"""

import argparse
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch.nn import functional

from pdspec.cache.caches import Caches
from pdspec.cache.pool import views
from pdspec.core.config import ModelSource
from pdspec.device.batch import ForwardBatch
from pdspec.engine.device import open_kernels
from pdspec.kernels.interface import KvCache
from pdspec.launch.flags import DEFAULT_MODEL, serve_parser
from pdspec.launch.settings import engine_config
from pdspec.loader import hub
from pdspec.runner.load import load_runner

WINDOW = 512
SETTINGS = {
    "16-bit": "",
    "int8": "--quantization int8",
    "int4": "--quantization int4",
    "fp8": "--quantization fp8",
    "fp8-kv": "--kv-cache-dtype fp8_e4m3",
}


@torch.inference_mode()
def measure(model: str, flags: str, windows: torch.Tensor) -> tuple[float, int]:
    """The loss on `windows`, [count, WINDOW], and the bytes that the weights take."""
    common = f"--model {model} --device cpu --speculative-algorithm NONE --max-total-tokens {WINDOW}"
    config = engine_config(serve_parser().parse_args(f"{common} {flags}".split()), "null")
    loaded = load_runner(config, open_kernels(config), check=False)
    pages = torch.arange(len(loaded.pool), dtype=torch.int32)[None]
    caches = Caches(KvCache(views(loaded.pool, loaded.layout, loaded.sizes.rank)[0], pages), loaded.kernels)
    positions = torch.arange(WINDOW)
    losses = []
    for tokens in windows:
        batch = ForwardBatch(tokens, positions, positions, torch.zeros_like(tokens), positions, torch.ones_like(tokens))
        (hidden,) = loaded.target(batch, caches)
        logits = loaded.target.logits(hidden[WINDOW // 2 : -1])
        losses.append(functional.cross_entropy(logits, tokens[WINDOW // 2 + 1 :]).item())
    return sum(losses) / len(losses), loaded.sizes.weight_bytes


def measure_peer(program: str, gguf: Path, text: str, windows: int) -> tuple[float, int]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        command = [
            program,
            "-m",
            str(gguf),
            "-f",
            file.name,
            *f"-c {WINDOW} -b {WINDOW} --chunks {windows} -t 2".split(),
        ]
        output = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    perplexity = re.findall(r"Final estimate: PPL.*? = ([\d.]+)", output.stdout + output.stderr)[0]
    return math.log(float(perplexity)), gguf.stat().st_size


def read_text(prompts: Path) -> str:
    """The long prompts of Spec-Bench, which are news articles and passages of Wikipedia.

    The last comes first, since the first few served to choose how the search for scales weighs its errors.
    """
    turns = (json.loads(line)["turns"][0] for line in reversed(prompts.read_text(encoding="utf-8").splitlines()))
    return "\n\n".join(turn for turn in turns if len(turn) > 1500)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="Spec-Bench's question.jsonl")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--settings", nargs="*", choices=SETTINGS, default=list(SETTINGS), help="the first is the base")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--llama-perplexity", default="llama-perplexity")
    parser.add_argument("--ggufs", type=Path, nargs="*", default=[], help="of the same model; the first is the base")
    args = parser.parse_args()

    text = read_text(args.prompts)
    tokenizer = Tokenizer.from_file(str(hub.fetch(ModelSource(args.model), hub.TEXT_FILES) / "tokenizer.json"))
    ids = tokenizer.encode(text).ids[: args.windows * WINDOW]
    windows = torch.tensor(ids).view(args.windows, WINDOW)

    ours = ((name, measure(args.model, SETTINGS[name], windows)) for name in args.settings)
    theirs = ((gguf.name, measure_peer(args.llama_perplexity, gguf, text, args.windows)) for gguf in args.ggufs)
    print("| Weights | Loss | Rise | GB | Of the base's size |\n| --- | --- | --- | --- | --- |")
    for results in (ours, theirs):
        base = None
        for name, (loss, size) in results:
            base = base or (loss, size)
            print(
                f"| {name} | {loss:.4f} | {loss - base[0]:+.4f} | {size / 1e9:.3f} | {size / base[1]:.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
