"""Sends the answers of one request to workers no faster than they take them."""

import asyncio
import heapq

# For each worker: enough to fill several steps, so that a request that is alone loses nothing.
_ANSWERS = 256
_TOKENS = 131072
_FEWEST_ANSWERS = 2  # however long their prompts

# In one turn of the event loop, which other streams must wait out.
_ANSWERS_AT_ONCE = 32
_TOKENS_AT_ONCE = 32768

_RETRY_SECONDS = 0.05


class Window:
    """Bounds the answers that have been sent and have no token yet. The rest wait here, in the order of their indices.

    A full queue narrows it, and each first token widens it a little, so a batch can be larger than any worker's queue.
    """

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._width = float(_ANSWERS * workers)
        self._sent: dict[int, int] = {}  # the tokens of each answer's prompt, by index
        self._sent_tokens = 0
        self._line: list[tuple[int, int, asyncio.Future[None]]] = []  # a heap of (index, tokens, its turn)
        self._begun = False  # whether any answer has a token
        self._scheduled = False

    async def enter(self, index: int, tokens: int) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._line, (index, tokens, turn))
        self._schedule()
        await turn

    def answered(self, index: int) -> None:
        if index in self._sent:
            self._begun = True
            self._width = min(self._width + 1 / self._width, _ANSWERS * self._workers)
            self.leave(index)

    def leave(self, index: int) -> None:
        self._sent_tokens -= self._sent.pop(index, 0)
        self._schedule()

    async def await_room(self, index: int, tokens: int) -> bool:
        """For an answer that every worker has refused. False if they have taken no part of the request at all."""
        others = len(self._sent) - (index in self._sent)
        self._width = max(others, 1)
        if others:
            self.leave(index)
            await self.enter(index, tokens)
            return True
        if self._begun:
            await asyncio.sleep(_RETRY_SECONDS)  # it keeps its place, so that no other is sent meanwhile
        return self._begun

    def _has_room(self) -> bool:
        if len(self._sent) + 1 > self._width:
            return False
        return len(self._sent) < _FEWEST_ANSWERS * self._workers or self._sent_tokens < _TOKENS * self._workers

    def _schedule(self) -> None:
        if self._line and not self._scheduled and self._has_room():
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        self._scheduled = False
        most_answers = len(self._sent) + _ANSWERS_AT_ONCE
        most_tokens = self._sent_tokens + _TOKENS_AT_ONCE
        while self._line and self._has_room() and len(self._sent) < most_answers and self._sent_tokens < most_tokens:
            index, tokens, turn = heapq.heappop(self._line)
            if not turn.cancelled():
                self._sent[index] = tokens
                self._sent_tokens += tokens
                turn.set_result(None)
        self._schedule()
