"""The process of a rank other than 0. Its standard input is a socket to rank 0."""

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
from pdspec.distributed.channel import Channel, Failed, Message, ReadEnded, ReadPages, Start, Started, encode
from pdspec.engine.device import open_kernels
from pdspec.runner.load import load_runner
from pdspec.transfer.reader import KvReader, Read
from pdspec.transfer.select import open_transport
from pdspec.transfer.sharded import ShardedTransport


class _Follower:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._scheduler_outputs: queue.SimpleQueue[SchedulerOutput] = queue.SimpleQueue()
        self._masks: queue.SimpleQueue[Masks] = queue.SimpleQueue()
        self._reader: KvReader | None = None

    def run(self) -> None:
        messages = self._channel.receive()
        start = next(messages)
        assert isinstance(start, Start)
        threading.Thread(target=self._listen, args=[messages], daemon=True).start()

        config = start.config
        rank = Rank(start.rank, config.device.tp_size)
        metadata = b""
        loaded = load_runner(config, open_kernels(config, rank, start.meeting_file))
        if config.role != COLOCATED:
            transport = open_transport(config.transfer, loaded.pool, start.boot_id)
            metadata = transport.metadata
            sharded = ShardedTransport(transport, loaded.layout, rank)
            self._reader = KvReader(sharded, lambda read: self._channel.send(encode(ReadEnded(read.id, read.error))))
        self._channel.send(encode(Started(metadata)))
        while True:
            scheduler_output = self._scheduler_outputs.get()
            if len(scheduler_output.entries.req_indices):
                begun = loaded.runner.begin(scheduler_output)
                masks = self._masks.get() if scheduler_output.entries.masked.any() else None
                loaded.runner.finish(begun, masks)
            else:
                loaded.runner.add_requests(scheduler_output)

    def _listen(self, messages: Iterator[Message]) -> None:
        for message in messages:
            if isinstance(message, SchedulerOutput):
                self._scheduler_outputs.put(message)
            elif isinstance(message, Masks):
                self._masks.put(message)
            elif isinstance(message, ReadPages) and self._reader:
                self._reader.start(Read(message.id, message.source, message.remote, message.local))
        os._exit(0)  # rank 0 has gone, and the main thread may be waiting for it in a collective


def main() -> None:
    channel = Channel(socket.socket(fileno=0))
    try:
        _Follower(channel).run()
    except Exception as error:
        channel.send(encode(Failed(str(error) if isinstance(error, PdspecError) else traceback.format_exc())))
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
