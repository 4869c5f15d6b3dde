"""Images in a conversation: where they stand in its text, and how a chat template is shown them."""

import itertools
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

from pdspec.text.tokenizer import TOKEN_BREAK

# Stands for an image in a turn's content, so that whatever rewrites a history keeps it in place. No client knows it.
_IMAGE = f"[image {secrets.token_hex(16)}]"


class ImageSource(NamedTuple):
    field: str  # the part's name in the request
    url: str  # or bare base64
    low_detail: bool = False


class Content(NamedTuple):
    text: str
    images: tuple[ImageSource, ...] = ()


def join_parts(parts: Iterable[str | ImageSource]) -> Content:
    """Neighbouring texts are lines. An image has nothing around it, as templates write it so."""
    pieces = []
    images: list[ImageSource] = []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        members: list[Any] = list(run)
        if is_text:
            pieces.append("\n".join(members))
        else:
            pieces.append(_IMAGE * len(members))
            images += members
    return Content("".join(pieces), tuple(images))


def for_template(content: str) -> str | list[dict[str, str]]:
    if _IMAGE not in content:
        return content
    parts = []
    for index, text in enumerate(content.split(_IMAGE)):
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts


def as_plain_text(value: Any, placeholder: str) -> Any:
    """Any JSON value, with a break wherever a string spells `placeholder`. An agent may well read `<image>` in SVG."""
    if isinstance(value, str):
        return value.replace(placeholder, placeholder[0] + TOKEN_BREAK + placeholder[1:])
    if isinstance(value, list):
        return [as_plain_text(item, placeholder) for item in value]
    if isinstance(value, dict):
        return {as_plain_text(key, placeholder): as_plain_text(item, placeholder) for key, item in value.items()}
    return value
