"""Measures a draft on a few prompts. A misread head is otherwise silent: it costs only speed."""

import dataclasses
from itertools import islice
from pathlib import Path

from pdspec.core.config import EngineConfig, SpeculationConfig, TreeShape
from pdspec.core.errors import ConfigError
from pdspec.core.request import Request, Sampling
from pdspec.core.worker import TextAssets
from pdspec.engine import offline
from pdspec.engine.build import build_engine, load
from pdspec.text.tokenizer import Codec
from pdspec.training.prompts import read_prompts, tokenise

_QUESTIONS = [
    "A baker sells 14 loaves a day at $3 each. How much does she take in a week?",
    "Explain why the sky is blue.",
    "Write a Python function that reverses a string.",
    "Write a short note asking a neighbour to water my plants.",
    "A train covers 120 km in 2 hours. How far does it go in 5 hours?",
    "What should I see on a first visit to Rome?",
    "List three differences between cats and dogs.",
    "Tell me a story about a lighthouse.",
]


@dataclasses.dataclass(frozen=True, slots=True)
class Report:
    dialect: str
    features: str
    tried: list[int]  # at each depth: the steps that had a guess there, with all before it accepted
    accepted: list[int]

    @property
    def rates(self) -> list[float]:
        return [hits / max(total, 1) for hits, total in zip(self.accepted, self.tried, strict=True)]

    def __str__(self) -> str:
        lines = [f"Dialect:  {self.dialect}", f"Features: {self.features}", "Depth  Accepted"]
        for depth, (rate, hits, total) in enumerate(zip(self.rates, self.accepted, self.tried, strict=True), 1):
            lines.append(f"{depth:5}  {rate:8.0%}  ({hits} of {total})")
        return "\n".join([*lines, f"Tokens a step, as a chain: {1 + sum(self.accepted) / max(self.tried[0], 1):.2f}"])


def check_draft(config: EngineConfig, text: TextAssets, data: Path | None, samples: int, new_tokens: int) -> Report:
    """Decodes greedily with one whole chain of guesses in each step."""
    if not (draft := config.speculation.draft):
        raise ConfigError("give the draft to check with --speculative-draft-model-path")
    codec, depth = Codec(text), draft.tree.steps
    questions = (tokenise([{"role": "user", "content": question}], codec) for question in _QUESTIONS)
    prompts = list(islice(read_prompts(data, codec) if data else questions, samples))
    chain = dataclasses.replace(draft, tree=TreeShape(depth, 1, depth + 1))
    config = dataclasses.replace(config, speculation=SpeculationConfig(chain, adaptive=False))
    loaded = load(config)
    engine = build_engine(config, text, loaded)

    longest = min(engine.info.context_length, engine.info.pool_tokens)
    sampling = Sampling(new_tokens, stop_token_ids=text.eos_token_ids)
    requests = [Request(tuple(p), len(p), sampling) for p in prompts if len(p) + new_tokens <= longest]
    if not requests:
        raise ConfigError(f"there is no prompt that fits in {longest} tokens with --max-new-tokens {new_tokens}")
    tried, accepted = [0] * depth, [0] * depth
    for step in offline.generate(engine, ((str(i), request) for i, request in enumerate(requests))):
        for level in range(0 if step.finished else min(step.guesses, len(step.tokens))):
            tried[level] += 1
            accepted[level] += level < len(step.tokens) - 1
    head = loaded.draft.head if loaded.draft else None
    return Report(head.dialect if head else "a standalone model", head.features if head else "none", tried, accepted)
