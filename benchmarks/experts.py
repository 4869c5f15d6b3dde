"""A mixture of experts beside ik_llama.cpp and llama.cpp: they take turns, with a fresh server for each run."""

from pathlib import Path

from benchmarks.quantized import GGUF_NAMES, IK_NGRAM, LLAMA_NGRAM, race, race_parser
from benchmarks.serving import Contender

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def contenders(ggufs: Path) -> dict[str, Contender]:
    ours = f"--threads 2 --model {MODEL}"
    plain = "--speculative-algorithm NONE"
    alone = {"bf16": f"serve {ours} {plain}"}
    eight = {}
    for name, gguf in GGUF_NAMES.items():
        theirs = f"-t 2 --jinja -m {ggufs}/granite-{gguf}.gguf"
        ik = f"{theirs} -rtr"
        alone[name] = f"serve {ours} {plain} --quantization {name}"
        alone[f"{name}-serve"] = f"serve {ours} --quantization {name}"
        alone[f"{name}-up"] = f"up {ours} --quantization {name}"
        alone[f"ik-{gguf}"] = f"{ik} -c 4096 -np 1"
        alone[f"ik-{gguf}-ngram"] = f"{ik} -c 4096 -np 1 {IK_NGRAM}"
        alone[f"llama-{gguf}"] = f"{theirs} -c 4096 -np 1"
        alone[f"llama-{gguf}-ngram"] = f"{theirs} -c 4096 -np 1 {LLAMA_NGRAM}"
        eight[f"eight-{name}"] = alone[f"{name}-serve"]
        eight[f"eight-{name}-up"] = alone[f"{name}-up"]
        eight[f"eight-ik-{gguf}"] = f"{ik} -c 16384 -np 8"
        eight[f"eight-llama-{gguf}"] = f"{theirs} -c 16384 -np 8"
    found = {name: Contender(command) for name, command in alone.items()}
    return found | {name: Contender(command, concurrency=8) for name, command in eight.items()}


def main() -> None:
    parser = race_parser(__doc__)
    parser.add_argument("names", nargs="+", choices=list(contenders(Path())))
    args = parser.parse_args()
    race(contenders(args.ggufs), args)


if __name__ == "__main__":
    main()
