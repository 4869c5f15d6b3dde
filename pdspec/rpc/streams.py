"""What both ends of a session share."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from pdspec.core.messages import Command, Generate, ImageSent, Prefill, Preprocess, Reserve

BOOT_ID_HEADER = "boot-id"
TOKEN_HEADER = "cluster-token-bin"

# gRPC's own threads respond to pings, so a busy process is never taken for a dead one. A stopped or cut-off one is
# given up within 7 s: two until the next ping, and five for its response.
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 128 << 20),  # a tokenizer, an image, or a burst of long prompts
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
]

# Packing a message, or unpacking it, holds up an event loop for about 50 ns a token and 10 us a command.
_TOKENS_IN_A_BATCH = 32768
_TOKENS_FOR_A_COMMAND = 256
_IMAGE_BYTES_FOR_A_TOKEN = 64


async def batches(queue: asyncio.Queue[Command | None]) -> AsyncIterator[list[Command]]:
    """The commands that have gathered in the queue, until a None. A batch takes a few milliseconds at most to pack."""
    while (first := await queue.get()) is not None:
        batch = [first]
        size = _size(first)
        while not queue.empty() and size < _TOKENS_IN_A_BATCH:
            if (command := queue.get_nowait()) is None:
                yield batch
                return
            batch.append(command)
            size += _size(command)
        yield batch


async def taking_turns(messages: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """Lets other tasks run after each message, as a socket would. Otherwise a backlog holds up the event loop."""
    async with contextlib.aclosing(messages):
        async for message in messages:
            yield message
            await asyncio.sleep(0)


def _size(command: Command) -> int:
    if isinstance(command, Generate | Prefill | Reserve):
        return _TOKENS_FOR_A_COMMAND + len(command.request.tokens)
    if isinstance(command, Preprocess | ImageSent):
        return _TOKENS_FOR_A_COMMAND + len(command.file.data) // _IMAGE_BYTES_FOR_A_TOKEN
    return _TOKENS_FOR_A_COMMAND


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
