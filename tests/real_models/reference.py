"""Greedy tokens from transformers, in float32, computed beforehand so that a test holds only one model in memory.

`python -m tests.real_models.reference NAME` writes the file of one model to `expected/`.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

NEW_TOKENS = 24
TEXTS = [
    "The three largest cities of France are",
    "def fibonacci(n):\n    ",
    "Übersetze ins Englische: „Der Zug fährt um 7 Uhr ab.“\nAntwort:",
]
MESSAGES = [{"role": "user", "content": "Why is the sky blue? Answer in two sentences."}]


def expected_file(name):
    return Path(__file__).parent / "expected" / f"{name.partition('/')[2]}.json"


def template_with_fixed_date(name):
    """The model's chat template, which puts today's date in the prompt, with the clock hidden behind a macro."""
    template = transformers.AutoTokenizer.from_pretrained(name).chat_template
    return "{%- macro strftime_now(format) -%}01 July 2025{%- endmacro -%}" + template


def greedy(model, prompt_ids):
    output = model.generate(
        torch.tensor([prompt_ids]),
        attention_mask=torch.ones(1, len(prompt_ids), dtype=torch.int64),
        do_sample=False,
        use_cache=True,
        max_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs = torch.cat(output.logits).log_softmax(-1)  # [new tokens, vocab]
    best, second = logprobs.topk(2).values.unbind(-1)
    return {
        "prompt_ids": prompt_ids,
        "output_ids": output.sequences[0, len(prompt_ids) :].tolist(),
        "logprobs": [round(logprob, 5) for logprob in best.tolist()],
        # A margin near the rounding error would make the tokens depend on the processor.
        "smallest_margin": round(float((best - second).min()), 5),
    }


def record(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = tokenizer.apply_chat_template(
        MESSAGES, chat_template=template_with_fixed_date(name), add_generation_prompt=True
    )
    cases = [{"text": text} | greedy(model, tokenizer.encode(text)) for text in TEXTS]
    cases.append({"messages": MESSAGES} | greedy(model, chat["input_ids"]))
    for case in cases:
        case["output_text"] = tokenizer.decode(case["output_ids"], skip_special_tokens=True)
    lines = ",\n".join(json.dumps(case) for case in cases)
    expected_file(name).write_text(f'{{"transformers": "{transformers.__version__}", "cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    record(sys.argv[1])
