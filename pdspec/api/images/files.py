"""From an image part to its file: read, checked and hashed, but not decoded."""

import asyncio
import re
from collections.abc import Collection
from typing import NamedTuple

import pybase64

from pdspec.api.images.fetch import fetch
from pdspec.core.errors import ImageError
from pdspec.core.images import ImageFile
from pdspec.core.pictures import open_picture
from pdspec.text.images import ImageSource

_WEB_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)  # its media type counts for nothing
_NOT_BASE64 = re.compile(r"[^\w\s+/=-]", re.ASCII)
_SAMPLE_CHARACTERS = 4096  # a path or a URL shows itself within these


class KeyedFile(NamedTuple):
    key: str
    file: ImageFile


async def read_file(source: ImageSource, salt: str, hosts: Collection[str]) -> KeyedFile:
    if _WEB_URL.match(source.url):
        data = await fetch(source.url.strip(), hosts)
    else:
        data = await asyncio.to_thread(_from_base64, source.url)
    return await asyncio.to_thread(_check_and_hash, ImageFile(data, source.low_detail), salt)


def _from_base64(text: str) -> bytes:
    """It may have line breaks, either alphabet, and no padding. pybase64 lets go of the GIL."""
    if header := _DATA_URL.match(text):
        text = text[header.end() :]
    if _NOT_BASE64.search(text, 0, _SAMPLE_CHARACTERS):
        raise ImageError("is not base64, a data URL in base64, or an http or https URL")
    is_url_safe = "-" in text or "_" in text
    try:
        return pybase64.b64decode(text + "==", altchars="-_" if is_url_safe else None)
    except ValueError as error:
        raise ImageError(f"is not valid base64: {error}") from None


def _check_and_hash(file: ImageFile, salt: str) -> KeyedFile:
    open_picture(file.data)
    return KeyedFile(file.key(salt), file)
