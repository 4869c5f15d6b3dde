"""The events that wait to go to one balancer."""

import asyncio
from collections.abc import AsyncIterator

from pdspec.core.messages import Event, Tokens

_EVENTS_IN_A_BATCH = 1024
# Each may have 20 top logprobs, so these cost far more to pack than events do.
_LOGPROBS_IN_A_BATCH = 1024


class Outbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._wake = asyncio.Event()
        self._closed = False

    def put(self, event: Event) -> None:
        if not self._events:
            self._wake.set()
        self._events.append(event)

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    async def batches(self) -> AsyncIterator[list[Event]]:
        """The events that have gathered, until it is closed. One step's are normally one batch."""
        while self._events or not self._closed:
            if self._events:
                yield self._take()
            else:
                self._wake.clear()
                await self._wake.wait()

    def _take(self) -> list[Event]:
        batch = self._events[:_EVENTS_IN_A_BATCH]
        num_logprobs = 0
        for count, event in enumerate(batch, 1):
            if type(event) is Tokens and (event.token_logprobs or event.echoed):
                num_logprobs += len(event.token_logprobs) + len(event.echoed)
                if num_logprobs >= _LOGPROBS_IN_A_BATCH:
                    batch = batch[:count]
                    break
        del self._events[: len(batch)]
        return batch
