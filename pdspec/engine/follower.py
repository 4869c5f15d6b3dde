"""The process of a rank other than 0. Its standard input is a socket to rank 0, or on another host to its relay."""

import os
import queue
import socket
import threading
import traceback
from collections.abc import Iterator

from pdspec.core.errors import PdspecError
from pdspec.core.layout import Rank
from pdspec.core.step import Masks, SchedulerOutput
from pdspec.core.worker import COLOCATED
from pdspec.distributed.channel import (
    Channel,
    Failed,
    Message,
    ReadEnded,
    ReadPages,
    Start,
    Started,
    StoreReply,
    StoreRequest,
    TierCall,
    encode,
)
from pdspec.distributed.store import RelayedStore
from pdspec.engine.device import open_kernels
from pdspec.runner.load import load_runner
from pdspec.tiers.setup import open_shards, open_storage
from pdspec.tiers.shard import Shard
from pdspec.tiers.threads import in_thread
from pdspec.transfer.reader import KvReader, Read
from pdspec.transfer.select import open_transport
from pdspec.transfer.sharded import ShardedTransport


class _Follower:
    def __init__(self, channel: Channel, start: Start) -> None:
        self._channel = channel
        self._start = start
        self._store_replies: queue.SimpleQueue[StoreReply] = queue.SimpleQueue()
        self._scheduler_outputs: queue.SimpleQueue[SchedulerOutput] = queue.SimpleQueue()
        self._masks: queue.SimpleQueue[Masks] = queue.SimpleQueue()
        self._reader: KvReader | None = None
        self._shards: dict[str, Shard] = {}  # by tier

    def run(self, messages: Iterator[Message]) -> None:
        threading.Thread(target=self._listen, args=[messages], daemon=True).start()

        start = self._start
        config = start.config
        rank = Rank(start.rank, config.device.tp_size)
        metadata = b""
        meeting = start.meeting_file or RelayedStore(start.rank, self._ask_store)
        storage = open_storage(config.tiers)
        loaded = load_runner(config, open_kernels(config, rank, meeting))
        self._shards = {shard.store.name: shard for shard in open_shards(loaded, storage)}
        if config.role != COLOCATED:
            transport = open_transport(config.transfer, loaded.pool, f"{start.boot_id}-{start.rank}")
            metadata = transport.metadata
            sharded = ShardedTransport(transport, loaded.layout, rank, state=loaded.sizes.state)
            self._reader = KvReader(sharded, self._report)
        self._channel.send(encode(Started(start.rank, metadata)))
        while True:
            scheduler_output = self._scheduler_outputs.get()
            if len(scheduler_output.entries.req_indices):
                begun = loaded.runner.begin(scheduler_output)
                masks = self._masks.get() if scheduler_output.entries.masked.any() else None
                loaded.runner.finish(begun, masks)
            else:
                loaded.runner.add_requests(scheduler_output)

    def _report(self, read: Read) -> None:
        self._channel.send(encode(ReadEnded(self._start.rank, read.id, read.error)))

    def _call_tier(self, call: TierCall) -> None:
        in_thread(lambda: self._channel.send(encode(self._shards[call.tier].call(call))))

    def _ask_store(self, request: StoreRequest) -> bytes | None:
        self._channel.send(encode(request))
        return self._store_replies.get().value

    def _listen(self, messages: Iterator[Message]) -> None:
        for message in messages:
            if isinstance(message, SchedulerOutput):
                self._scheduler_outputs.put(message)
            elif isinstance(message, Masks):
                self._masks.put(message)
            elif isinstance(message, StoreReply):
                self._store_replies.put(message)
            elif isinstance(message, TierCall):
                self._call_tier(message)
            elif isinstance(message, ReadPages) and self._reader:
                self._reader.start(
                    Read(message.id, message.source, message.remote, message.local, is_state=message.is_state)
                )
        os._exit(0)  # rank 0 has gone, and the main thread may be waiting for it in a collective


def main() -> None:
    channel = Channel(socket.socket(fileno=0))
    messages = channel.receive()
    start = next(messages)
    assert isinstance(start, Start)
    try:
        _Follower(channel, start).run(messages)
    except Exception as error:
        reason = str(error) if isinstance(error, PdspecError) else traceback.format_exc()
        channel.send(encode(Failed(start.rank, reason)))
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
