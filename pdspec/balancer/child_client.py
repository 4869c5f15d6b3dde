"""The connection to a worker that is this process's child: the usual session, over a socket pair."""

import asyncio

from pdspec.balancer.worker_client import WorkerClient
from pdspec.core import messages as m
from pdspec.core.errors import ConfigError
from pdspec.core.worker import TextAssets, WorkerInfo
from pdspec.rpc import convert, worker_pb2
from pdspec.rpc.frames import frame, read_frame, read_frames
from pdspec.rpc.streams import batches


class ChildClient(WorkerClient):
    """It has only the session, and none of an operator's calls."""

    def __init__(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        super().__init__(name)
        self._reader = reader
        self._writer = writer

    async def await_loaded(self) -> TextAssets:
        """The worker first sends a Failed, which has no problem if it has loaded, and then describes itself."""
        failed = convert.from_message(m.Failed, await read_frame(self._reader, worker_pb2.Failed))
        if failed.problem:
            raise ConfigError(failed.problem)
        self._describe(convert.from_message(WorkerInfo, await read_frame(self._reader, worker_pb2.WorkerInfo)))
        return convert.from_message(TextAssets, await read_frame(self._reader, worker_pb2.TextAssets))

    async def relay(self) -> None:
        sending = asyncio.create_task(self._send_commands())
        try:
            async for batch in read_frames(self._reader, worker_pb2.Events):
                self._deliver(convert.events.unpack(batch))
        finally:
            sending.cancel()
            self.close()

    async def _send_commands(self) -> None:
        async for batch in batches(self._outbox):
            self._writer.write(frame(convert.commands.pack(batch)))
