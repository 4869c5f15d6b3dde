"""Reads a JSONL file of prompts or conversations."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdspec.core.errors import ConfigError, RequestError
from pdspec.text.tokenizer import Codec

Messages = list[dict[str, Any]]

_PROMPT_KEYS = ("prompt", "question", "instruction", "text")
_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"} | {r: r for r in ("system", "user", "assistant")}


def read_prompts(path: Path, codec: Codec) -> Iterator[list[int]]:
    """Each line's tokens, up to where the target is to answer."""
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            line.encode()  # fails where the file's bytes were not valid
            yield tokenise(_as_messages(json.loads(line)), codec)
        except (ValueError, RecursionError, RequestError) as error:
            problem = "its text is not valid UTF-8" if isinstance(error, UnicodeError) else error
            if isinstance(error, json.JSONDecodeError):
                problem = f"it is not one whole JSON value ({error.msg}, at column {error.colno})"
            raise ConfigError(f"{path}, line {number}: {problem}") from None


def tokenise(messages: Messages, codec: Codec) -> list[int]:
    """Through the chat template, as a server would. A model without one takes the bare text."""
    text = codec.render(messages) if codec.has_template else "\n".join(message["content"] for message in messages)
    text.encode()
    if not (tokens := codec.encode(text, add_special_tokens=not codec.has_template)):
        raise ValueError("the prompt is empty")
    return tokens


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if wide else "utf-8", errors="surrogateescape") as text:
            yield from (line.removeprefix("\ufeff") for line in text)  # joined files have a BOM on any line
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error


def _as_messages(record: Any) -> Messages:
    if isinstance(record, dict):
        key = next((key for key in (*_CONVERSATION_KEYS, "turns", *_PROMPT_KEYS) if record.get(key)), None)
        if key is None:
            raise ValueError(f"it needs one of the keys {', '.join((*_PROMPT_KEYS, *_CONVERSATION_KEYS, 'turns'))}")
        extra = record.get("input") if key == "instruction" else None
        record = record[key][0] if key == "turns" and isinstance(record[key], list) else record[key]
        record = f"{record}\n\n{extra}" if extra and isinstance(record, str) else record
    if isinstance(record, str):
        record = [{"role": "user", "content": record}]
    if not isinstance(record, list):
        raise ValueError("a prompt must be text, or a list of messages")
    messages = list(map(_as_message, record))
    while messages and messages[-1]["role"] != "user":  # the target writes the last answer itself
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise ValueError("it has no text from the user")
    return messages


def _as_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise ValueError("each message must be an object with role and content")
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    if str(role).lower() not in _ROLES:
        raise ValueError(f"the role {role!r} is not one of system, user and assistant")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError("a message's content must be text")
    return {"role": _ROLES[str(role).lower()], "content": content}
