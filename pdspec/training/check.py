"""Measures a draft on a few prompts. A misread head is otherwise silent: it costs only speed."""

import dataclasses
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pdspec.core.config import EngineConfig, SpeculationConfig, TreeShape
from pdspec.core.errors import ConfigError
from pdspec.core.request import Request, Sampling
from pdspec.core.worker import TextAssets
from pdspec.engine import offline
from pdspec.engine.build import build_engine, load
from pdspec.kernels.reference import ReferenceKernels
from pdspec.runner.sizes import Sizes
from pdspec.text.tokenizer import Tokenizer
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
    aux_hidden_states: str
    tried: list[int]  # at each depth: steps with a draft token there, and all before it accepted
    accepted: list[int]

    @property
    def rates(self) -> list[float]:
        return [hits / max(total, 1) for hits, total in zip(self.accepted, self.tried, strict=True)]

    def __str__(self) -> str:
        lines = [
            f"Dialect:       {self.dialect}",
            f"Hidden states: {self.aux_hidden_states}",
            "Depth  Accepted",
        ]
        for index, rate in enumerate(self.rates):
            lines.append(f"{index + 1:5}  {rate:8.0%}  ({self.accepted[index]} of {self.tried[index]})")
        acceptance_length = 1 + sum(self.accepted) / max(self.tried[0], 1)
        lines.append(f"Acceptance length, as a chain: {acceptance_length:.2f}")
        return "\n".join(lines)


def check_draft(config: EngineConfig, text: TextAssets, data: Path | None, samples: int, new_tokens: int) -> Report:
    """Decodes greedily, verifying a chain of draft tokens of full depth in each step."""
    draft = Sizes.read(config, ReferenceKernels("meta")).config.speculation.draft  # the checkpoint may choose the depth
    if not draft:
        raise ConfigError("give the draft to check with --speculative-draft-model-path, or a model with an MTP layer")
    prompts = list(islice(_prompts(data, Tokenizer(text)), samples))
    depth = draft.tree.steps
    chain = dataclasses.replace(draft, tree=TreeShape(depth, 1, depth + 1))
    config = dataclasses.replace(config, speculation=SpeculationConfig(chain, adaptive=False))
    loaded = load(config)
    engine = build_engine(config, text, loaded)

    longest = min(engine.info.context_length, engine.info.pool_tokens)
    sampling = Sampling(new_tokens, stop_token_ids=text.eos_token_ids)
    fitting = [prompt for prompt in prompts if len(prompt) + new_tokens <= longest]
    requests = [Request(tuple(prompt), len(prompt), sampling) for prompt in fitting]
    if not requests:
        raise ConfigError(f"there is no prompt that fits in {longest} tokens with --max-new-tokens {new_tokens}")

    tried = [0] * depth
    accepted = [0] * depth
    for step in offline.generate(engine, ((str(i), request) for i, request in enumerate(requests))):
        if step.finished:  # its accepted tokens may have been cut short
            continue
        num_accepted = len(step.tokens) - 1
        for level in range(min(step.num_draft_tokens, num_accepted + 1)):
            tried[level] += 1
            if level < num_accepted:
                accepted[level] += 1
    assert loaded.draft
    return Report(loaded.draft.dialect, loaded.draft.reads, tried, accepted)


def _prompts(data: Path | None, tokenizer: Tokenizer) -> Iterator[list[int]]:
    if data:
        return read_prompts(data, tokenizer)
    return (tokenise([{"role": "user", "content": question}], tokenizer) for question in _QUESTIONS)
