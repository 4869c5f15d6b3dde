"""Turns the records of a data file into prompt tokens."""

from collections.abc import Iterator
from pathlib import Path

from pdspec.core.errors import ConfigError, RequestError
from pdspec.text.datasets import Messages, read_examples
from pdspec.text.tokenizer import Tokenizer


def read_prompts(path: Path, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Each record's tokens, up to where the target is to respond."""
    for example in read_examples(path):
        try:
            yield tokenise(example.messages, tokenizer)
        except (ValueError, RequestError) as error:
            raise ConfigError(f"{example.place}: {error}") from None


def tokenise(messages: Messages, tokenizer: Tokenizer) -> list[int]:
    """Through the chat template, as a server would. A model without one takes the bare text."""
    if tokenizer.has_template:
        tokens = tokenizer.encode(tokenizer.render(messages), add_special_tokens=False)
    else:
        text = "\n".join(message["content"] for message in messages)
        tokens = tokenizer.encode(text, add_special_tokens=True)
    if not tokens:
        raise ValueError("the prompt is empty")
    return tokens
