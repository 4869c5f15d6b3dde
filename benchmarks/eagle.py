"""Acceptance length through the split, with the tree (3, 4, 16): n-grams, a head, and both."""

import argparse

from benchmarks import servers

TREE = "--speculative-num-steps 3 --speculative-eagle-topk 4 --speculative-num-draft-tokens 16"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", required=True)
    parser.add_argument("--data", required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", default="16")
    args, extra = parser.parse_known_args()
    for algorithm in ("NGRAM", "EAGLE3", "EAGLE3,NGRAM"):
        flags = f"up --model {args.model} {TREE} --no-speculative-adaptive"
        flags += f" --speculative-draft-model {args.head} --speculative-algorithm {algorithm}"
        with servers.start([*servers.PDSPEC, *flags.split(), *extra]) as server:
            figures = server.bench("--data", args.data, "--num-prompts", args.questions)
        print(f"{algorithm}: {figures['tokens_a_step']:.2f}", flush=True)


if __name__ == "__main__":
    main()
