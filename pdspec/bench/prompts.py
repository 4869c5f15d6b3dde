"""The requests of a benchmark: from a data file, or made up."""

import random
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pdspec.core.errors import ConfigError
from pdspec.text.datasets import read_examples

_WORDS = """time year people way day man thing woman life child world school state family student group country problem
    hand part place case week company system program question work night point home water room mother area money story
    fact month lot right study book eye job word business issue side kind head house service friend""".split()  # noqa: SIM905
_TASKS = {
    "copy": "Repeat this list exactly, several times:",
    "random": "Write an odd story about some of these:",
}
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    answer: float | None = None  # the correct one, where the data has it, as GSM8K does
    max_tokens: int | None = None  # where it differs from the run's


def last_number(text: str) -> float | None:
    found = _NUMBER.findall(text)
    return float(found[-1].replace(",", "")) if found else None


def synthetic(
    kind: str, count: int, words: int, seed: int, range_ratio: float = 1.0, max_tokens: int | None = None
) -> list[Prompt]:
    """`copy` asks for text that is easy to draft, and `random` for text that is hard to.

    Each word is about a token. A prompt's length and its token limit are each uniform, between
    `range_ratio` of the given maximum and that maximum.
    """
    generator = random.Random(seed)
    lengths = random.Random(f"lengths {seed}")

    def length_up_to(most: int) -> int:
        least = max(int(most * range_ratio), 1)
        return lengths.randint(least, most)

    prompts = []
    for _ in range(count):
        listed = " ".join(generator.choices(_WORDS, k=length_up_to(words)))
        limit = length_up_to(max_tokens) if max_tokens else None
        prompts.append(Prompt(f"{_TASKS[kind]} {listed}", max_tokens=limit))
    return prompts


def read(path: Path, limit: int | None = None) -> list[Prompt]:
    """The first user message of each of a data file's first `limit` records."""
    prompts = [
        Prompt(example.messages[-1]["content"], last_number(example.answer or ""))
        for example in islice(read_examples(path, first_turn=True), limit)
    ]
    if not prompts:
        raise ConfigError(f"{path} has no prompts")
    return prompts
