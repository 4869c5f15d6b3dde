"""What both ends of a session share."""

import asyncio
from collections.abc import AsyncIterator
from typing import TypeVar

Item = TypeVar("Item")

BOOT_ID_HEADER = "boot-id"
TOKEN_HEADER = "cluster-token-bin"

# gRPC's own threads answer pings, so a busy process is never taken for a dead one. A stopped or cut-off one is
# given up within 7 s: two until the next ping, and five for its answer.
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 128 << 20),  # a tokenizer, or a burst of long prompts
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
]

_MOST_IN_A_BATCH = 64  # so that even this many prompts of 256K tokens fit one message


async def batches(queue: asyncio.Queue[Item | None]) -> AsyncIterator[list[Item]]:
    """Whatever has gathered in the queue since the last batch, until a None."""
    while (first := await queue.get()) is not None:
        batch = [first]
        while not queue.empty() and len(batch) < _MOST_IN_A_BATCH:
            if (item := queue.get_nowait()) is None:
                yield batch
                return
            batch.append(item)
        yield batch


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
