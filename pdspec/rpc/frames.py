"""A session's messages over a plain socket, for a worker that is its balancer's child. Each follows its length."""

import asyncio
import struct
from collections.abc import AsyncIterator
from typing import Any

from google.protobuf.message import Message

_LENGTH = struct.Struct("<I")


def frame(message: Message) -> bytes:
    encoded = message.SerializeToString()
    return _LENGTH.pack(len(encoded)) + encoded


async def read_frame(reader: asyncio.StreamReader, kind: type[Message]) -> Any:
    """Raises EOFError once the other end has gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return kind.FromString(await reader.readexactly(length))
    except ConnectionError as error:
        raise EOFError from error


async def read_frames(reader: asyncio.StreamReader, kind: type[Message]) -> AsyncIterator[Any]:
    try:
        while True:
            yield await read_frame(reader, kind)
    except EOFError:
        return
