"""A request's prompts, and how each becomes token ids."""

import asyncio
from dataclasses import dataclass
from typing import Any

from pdspec.api.fields import MAX_PROMPTS
from pdspec.core.errors import ContextLengthError, RequestError
from pdspec.text.tokenizer import Tokenizer

# A text with more cannot fit, and is refused without the cost of tokenising it.
_MAX_CHARACTERS_PER_TOKEN = 128

GivenPrompts = str | list[int] | list[str] | list[list[int]]


@dataclass(frozen=True, slots=True)
class Prompt:
    content: str | list[int]
    field: str  # its name in the request
    chat: bool = False


def split_prompts(given: GivenPrompts, field: str) -> list[Prompt]:
    batch: list[Any] = list(given) if is_batch(given) else [given]
    if len(batch) > MAX_PROMPTS:
        raise RequestError(field, f"has {len(batch)} prompts, and the limit is {MAX_PROMPTS}")
    return [Prompt(content, field) for content in batch]


def is_batch(given: GivenPrompts) -> bool:
    return isinstance(given, list) and bool(given) and not isinstance(given[0], int)


async def tokenise(prompt: Prompt, tokenizer: Tokenizer, max_tokens: int) -> list[int]:
    """Refuses a text that is far over `max_tokens`. One that is a little over is returned."""
    content = prompt.content
    if content and isinstance(content, str):
        if len(content) > _MAX_CHARACTERS_PER_TOKEN * max_tokens:
            raise ContextLengthError(prompt.field, max_tokens)
        # A chat template writes its own special tokens.
        content = await asyncio.to_thread(tokenizer.encode, content, add_special_tokens=not prompt.chat)
    if not content or isinstance(content, str):
        raise RequestError(prompt.field, "is empty")
    return content
