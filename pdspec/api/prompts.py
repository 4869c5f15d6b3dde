"""A request's prompts, and how each becomes token ids."""

from dataclasses import dataclass
from typing import Any

from pdspec.api.fields import MAX_PROMPTS
from pdspec.api.threads import run_by_size
from pdspec.core.errors import ContextLengthError, RequestError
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


def split_prompts(given: GivenPrompts, field: str) -> list[Prompt]:
    batch: list[Any] = list(given) if is_batch(given) else [given]
    if len(batch) > MAX_PROMPTS:
        raise RequestError(field, f"has {len(batch)} prompts, and the limit is {MAX_PROMPTS}")
    return [Prompt(content, field) for content in batch]


def is_batch(given: GivenPrompts) -> bool:
    return isinstance(given, list) and bool(given) and not isinstance(given[0], int)


def counting_limit(content: str | list[int], max_len: int) -> int:
    """The `max_tokens` for a prompt that is only counted. A client counts to learn by how much it is over."""
    return max_len if len(content) > _MAX_COUNTED_CHARACTERS else COUNTED_CONTEXTS * max_len


async def tokenise(prompt: Prompt, tokenizer: Tokenizer, max_tokens: int) -> list[int]:
    """Refuses a text that is far over `max_tokens`. One that is a little over is returned."""
    content = prompt.content
    if content and isinstance(content, str):
        # A chat template writes its own special tokens.
        content = await encode_text(content, prompt.field, tokenizer, max_tokens, add_special_tokens=not prompt.chat)
    if not content or isinstance(content, str):
        raise RequestError(prompt.field, "is empty")
    return content


async def encode_text(
    text: str,
    field: str,
    tokenizer: Tokenizer,
    max_tokens: int,
    add_special_tokens: bool,
) -> list[int]:
    ids = await run_by_size(len(text), tokenizer.encode_within, text, add_special_tokens, max_tokens)
    if ids is None:
        raise ContextLengthError(field, max_tokens)
    return ids
