"""The events that wait to go to one balancer."""

import asyncio
from collections.abc import AsyncIterator

from pdspec.core.messages import Event, Tokens

_EVENTS_IN_A_BATCH = 1024
_SCORES_IN_A_BATCH = 1024  # each may have 20 alternatives, so these cost far more to pack than events do


class Outbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._news = asyncio.Event()
        self._closed = False

    def put(self, event: Event) -> None:
        if not self._events:
            self._news.set()
        self._events.append(event)

    def close(self) -> None:
        self._closed = True
        self._news.set()

    async def batches(self) -> AsyncIterator[list[Event]]:
        """The events that have gathered, until it is closed. A whole step is normally one batch."""
        while self._events or not self._closed:
            if self._events:
                yield self._take()
            else:
                self._news.clear()
                await self._news.wait()

    def _take(self) -> list[Event]:
        batch = self._events[:_EVENTS_IN_A_BATCH]
        scores = 0
        for count, event in enumerate(batch, 1):
            if type(event) is Tokens and (event.scores or event.echoed):
                scores += len(event.scores) + len(event.echoed)
                if scores >= _SCORES_IN_A_BATCH:
                    batch = batch[:count]
                    break
        del self._events[: len(batch)]
        return batch
