"""Reads the prompts in a data file, for `bench`, `train-draft` and `check-draft`.

A file is JSON lines or one JSON list. A record is a prompt's text, a list of messages, or an object that has one of
these under a usual key, as GSM8K, Spec-Bench, Alpaca, ShareGPT and OpenAI's chat format do.
"""

import io
import itertools
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pdspec.core.errors import ConfigError

log = logging.getLogger(__name__)

Messages = list[dict[str, Any]]

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("turns", "prompt", "question", "instruction", "text")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}


@dataclass(frozen=True, slots=True)
class Example:
    place: str  # the file, and the line or record, for errors
    messages: Messages  # the last is the user's
    answer: str | None  # the correct one, where the data has it


def read_examples(path: Path, first_turn: bool = False) -> Iterator[Example]:
    """Each record up to its last user message, or with `first_turn` its first. What follows that is not looked at."""
    warned = False
    for place, record in _records(path):
        try:
            messages = _messages(_prompt(record), first_turn)
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None
        if messages:
            yield Example(place, messages, _answer(record))
        elif not warned:  # ShareGPT has such conversations
            log.warning("%s has no text from the user; it and any others like it are left out", place)
            warned = True


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record and its place. JSON lines are read as they are needed."""
    lines, ahead = itertools.tee(_lines(path))  # the file is read once, as it may be a pipe
    opening_lines = list(itertools.islice(filter(str.strip, ahead), 2))
    del ahead  # or tee would keep every line for it
    if not _is_one_list(opening_lines):
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield f"{path}, line {number}", _parse(line.rstrip("\n"), path, number)
        return
    records = _parse("".join(lines), path, 1)
    if records and all(map(_is_message, records)):
        records = [records]  # a single conversation
    for number, record in enumerate(records, 1):
        yield f"{path}, record {number}", record


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4))
            # Invalid bytes become lone surrogates, so that the record that holds them can be named.
            with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                for line in text:
                    yield line.removeprefix("\ufeff")  # joined files have a BOM on any line
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read --data {path}: {error}") from error


def _is_one_list(opening_lines: list[str]) -> bool:
    """A file that starts with `[` may also be JSON lines, each a list of messages."""
    if not opening_lines or not opening_lines[0].lstrip().startswith("["):
        return False
    if len(opening_lines) == 1:
        return True
    try:
        json.loads(opening_lines[0])
    except (ValueError, RecursionError):
        return True
    return False


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}, line {first_line + error.lineno - 1}: it is not valid JSON ({error.msg}, at column "
            f"{error.colno}); the file must have one record on each line, or be one JSON list"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}, line {first_line}: {error}") from None


def _prompt(record: Any) -> Any:
    """The text or the messages in a record."""
    if not isinstance(record, dict):
        return record
    keys = [key for key in (*_CONVERSATION_KEYS, *_PROMPT_KEYS) if record.get(key) is not None]
    if not keys:
        raise ValueError(f"it needs one of the keys {', '.join((*_PROMPT_KEYS, *_CONVERSATION_KEYS))}")
    key = next(filter(record.get, keys), keys[0])
    prompt = record[key]
    if key == "turns" and prompt and isinstance(prompt, list) and isinstance(prompt[0], str):
        return prompt[0]  # the later turns reply to responses that the file does not have
    if key == "instruction" and isinstance(prompt, str) and record.get("input"):
        return f"{prompt}\n\n{record['input']}"
    return prompt


def _answer(record: Any) -> str | None:
    if isinstance(record, dict) and record.get("answer") is not None:
        return str(record["answer"])
    return None


def _messages(prompt: Any, first_turn: bool) -> Messages:
    """Empty for a conversation in which the user says nothing."""
    if isinstance(prompt, str):
        if not prompt.strip():
            raise ValueError("it has no text from the user")
        return [{"role": "user", "content": _text(prompt)}]
    if not isinstance(prompt, list):
        raise ValueError("a prompt must be text, or a list of messages")
    if not all(map(_is_message, prompt)):
        raise ValueError("each message must be an object with role and content")

    user_turns = [index for index, message in enumerate(prompt) if _ROLES.get(_role_name(message).lower()) == "user"]
    if not user_turns:
        for message in prompt:
            _role(message)  # an unknown role may be the user's, by another name
        return []
    last = user_turns[0] if first_turn else user_turns[-1]
    messages = [
        {"role": _role(message), "content": _text(message.get("content", message.get("value")))}
        for message in prompt[: last + 1]
    ]
    return messages if messages[-1]["content"].strip() else []


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _role_name(message: dict[str, Any]) -> str:
    return str(message.get("role", message.get("from")))


def _role(message: dict[str, Any]) -> str:
    name = _role_name(message)
    if name.lower() not in _ROLES:
        raise ValueError(f"the role {name!r} is not one of system, user and assistant")
    return _ROLES[name.lower()]


def _text(content: Any) -> str:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError("a message's content must be text, or a list of text parts")
    try:
        content.encode()
    except UnicodeError:
        raise ValueError("its text is not valid UTF-8") from None
    return content


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
