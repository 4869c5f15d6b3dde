"""Tokens a step through the split, with the tree (3, 4, 16), for a head, for n-grams, and for both fused."""

import argparse
import subprocess

from benchmarks import servers

TREE = (
    "--speculative-num-steps 3 --speculative-eagle-topk 4 --speculative-num-draft-tokens 16 --no-speculative-adaptive"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", required=True)
    parser.add_argument("--data", required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", default="16")
    args, extra = parser.parse_known_args()
    for algorithm in ("NGRAM", "EAGLE3", "EAGLE3,NGRAM"):
        flags = (
            f"up --model {args.model} {TREE} --speculative-draft-model {args.head} --speculative-algorithm {algorithm}"
        )
        with servers.start([*servers.PDSPEC, *flags.split(), *extra]) as server:
            command = [
                *servers.PDSPEC,
                "bench",
                "--url",
                server.url,
                "--data",
                args.data,
                "--num-prompts",
                args.questions,
            ]
            table = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
        print(algorithm, *(line for line in table.splitlines() if line.startswith("tokens_a_step")), flush=True)


if __name__ == "__main__":
    main()
