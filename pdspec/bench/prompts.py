"""The requests of a benchmark: from a data file, or made up."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pdspec.core.errors import ConfigError

_WORDS = """time year people way day man thing woman life child world school state family student group country problem
    hand part place case week company system program question work night point home water room mother area money story
    fact month lot right study book eye job word business issue side kind head house service friend""".split()  # noqa: SIM905
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    answer: float | None = None  # where the data has one, as GSM8K does
    max_tokens: int | None = None  # where it differs from the run's


def last_number(text: str) -> float | None:
    found = _NUMBER.findall(text)
    return float(found[-1].replace(",", "")) if found else None


def synthetic(
    kind: str, count: int, words: int, seed: int, range_ratio: float = 1.0, max_tokens: int | None = None
) -> list[Prompt]:
    """`copy` asks for text that is easy to guess, and `random` for text that is hard to. Each word is about a token.

    Each prompt's words, and its answer's limit, are drawn uniformly from `range_ratio` of the most to the most.
    """
    generator = random.Random(seed)
    lengths = random.Random(f"lengths {seed}")

    def draw(most: int) -> int:
        return lengths.randint(max(int(most * range_ratio), 1), most)

    task = "Repeat this list exactly, several times:" if kind == "copy" else "Write an odd story about some of these:"
    prompts = []
    for _ in range(count):
        listed = " ".join(generator.choices(_WORDS, k=draw(words)))
        prompts.append(Prompt(f"{task} {listed}", max_tokens=draw(max_tokens) if max_tokens else None))
    return prompts


def read(path: Path) -> list[Prompt]:
    """Spec-Bench, GSM8K or ShareGPT records, as JSON lines or as one JSON list."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        records = enumerate(json.loads(text), 1) if text.lstrip().startswith("[") else None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read --data {path}: {error}") from error
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    prompts = []
    for number, record in records or lines:
        try:
            prompts += _prompt(json.loads(record) if isinstance(record, str) else record)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ConfigError(f"{path}, {'record' if records else 'line'} {number}: {error}") from error
    if not prompts:
        raise ConfigError(f"{path} has no prompts")
    return prompts


def _prompt(record: dict[str, Any]) -> list[Prompt]:
    if "conversations" in record or "messages" in record:  # some of ShareGPT's have no user turn
        turns = record.get("conversations") or record.get("messages") or []
        asked = [t.get("value", t.get("content")) for t in turns if t.get("from", t.get("role")) in ("human", "user")]
        return [Prompt(text) for text in asked[:1] if isinstance(text, str)]
    text = record["turns"][0] if "turns" in record else record.get("question", record.get("prompt"))
    if not isinstance(text, str):
        raise ValueError("it has no text in turns, question, prompt, conversations or messages")
    return [Prompt(text, last_number(str(record["answer"])) if "answer" in record else None)]
