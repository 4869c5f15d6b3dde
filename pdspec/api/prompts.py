"""A request's prompts, and how each becomes token ids."""

from dataclasses import dataclass
from typing import Any

from pdspec.api.fields import MAX_PROMPTS
from pdspec.api.threads import run_by_size
from pdspec.core.errors import ContextLengthError, RequestError
from pdspec.text.images import ImageSource
from pdspec.text.tokenizer import Tokenizer

# The routes that only count or convert tokens take this many times the context length.
COUNTED_CONTEXTS = 2
# But not of a text longer than this. 16 MiB of spaces are few tokens, and take 1.3 GB to tokenise.
_MAX_COUNTED_CHARACTERS = 4 << 20

GivenPrompts = str | list[int] | list[str] | list[list[int]]


@dataclass(frozen=True, slots=True)
class Prompt:
    content: str | list[int]
    field: str  # its name in the request
    chat: bool = False
    images: tuple[ImageSource, ...] = ()  # `content` has a placeholder for each


def split_prompts(given: GivenPrompts, field: str) -> list[Prompt]:
    batch: list[Any] = list(given) if is_batch(given) else [given]
    if len(batch) > MAX_PROMPTS:
        raise RequestError(field, f"has {len(batch)} prompts, and the limit is {MAX_PROMPTS}")
    return [Prompt(content, field) for content in batch]


def is_batch(given: GivenPrompts) -> bool:
    return isinstance(given, list) and bool(given) and not isinstance(given[0], int)


async def tokenise(prompt: Prompt, tokenizer: Tokenizer, max_tokens: int) -> list[int]:
    """Refuses a text that is far over `max_tokens`. One that is a little over is returned."""
    ids = await _ids_within(prompt, tokenizer, max_tokens)
    if ids is None:
        raise ContextLengthError(prompt.field, max_tokens)
    if not prompt.content or not ids:
        raise RequestError(prompt.field, "is empty")
    return ids


async def tokenise_to_count(prompt: Prompt, tokenizer: Tokenizer, max_len: int) -> list[int]:
    """Also takes a text that has outgrown the context, as its client needs to know by how much."""
    contexts = COUNTED_CONTEXTS if len(prompt.content) <= _MAX_COUNTED_CHARACTERS else 1
    ids = await _ids_within(prompt, tokenizer, contexts * max_len)
    if ids is None:
        raise ContextLengthError(prompt.field, max_len)
    return ids


async def _ids_within(prompt: Prompt, tokenizer: Tokenizer, limit: int) -> list[int] | None:
    content = prompt.content
    if not isinstance(content, str):
        return content
    add_special_tokens = not prompt.chat  # a chat template writes its own
    return await run_by_size(len(content), tokenizer.encode_within, content, add_special_tokens, limit)
