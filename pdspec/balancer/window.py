"""Sends the choices of one HTTP request to workers no faster than they take them."""

import asyncio
import heapq

# For each worker: enough to fill several steps, so that a request that is alone loses nothing.
_MAX_CHOICES = 256
_MAX_TOKENS = 131072
_MIN_CHOICES = 2  # however long their prompts

# In one turn of the event loop, which other streams must wait out.
_CHOICES_AT_ONCE = 32
_TOKENS_AT_ONCE = 32768

_RETRY_SECONDS = 0.05


class Window:
    """Bounds the choices that have been sent and have no token yet. The rest wait here, in the order of their indices.

    A full queue shrinks it, and each first token grows it a little, so a batch can be larger than any worker's queue.
    """

    def __init__(self, num_workers: int) -> None:
        self._num_workers = num_workers
        self._size = float(_MAX_CHOICES * num_workers)
        self._sent: dict[int, int] = {}  # the length of each choice's prompt, by index
        self._sent_tokens = 0
        # A heap of each waiting choice's index, its prompt's length, and its turn.
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._begun = False  # whether any choice has a token
        self._scheduled = False

    async def enter(self, index: int, prompt_len: int) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (index, prompt_len, turn))
        self._schedule()
        await turn

    def got_first_token(self, index: int) -> None:
        if index in self._sent:
            self._begun = True
            self._size = min(self._size + 1 / self._size, _MAX_CHOICES * self._num_workers)
            self.leave(index)

    def leave(self, index: int) -> None:
        self._sent_tokens -= self._sent.pop(index, 0)
        self._schedule()

    async def await_room(self, index: int, prompt_len: int) -> bool:
        """For a choice that every worker has refused. False if they have taken no part of the request at all."""
        num_others = len(self._sent)
        if index in self._sent:
            num_others -= 1
        self._size = max(num_others, 1)
        if num_others:
            self.leave(index)
            await self.enter(index, prompt_len)
            return True
        if self._begun:
            # It keeps its place, so that no other is sent meanwhile.
            await asyncio.sleep(_RETRY_SECONDS)
        return self._begun

    def _has_room(self) -> bool:
        if len(self._sent) + 1 > self._size:
            return False
        if len(self._sent) < _MIN_CHOICES * self._num_workers:
            return True
        return self._sent_tokens < _MAX_TOKENS * self._num_workers

    def _schedule(self) -> None:
        if self._waiting and not self._scheduled and self._has_room():
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        self._scheduled = False
        max_choices = len(self._sent) + _CHOICES_AT_ONCE
        max_tokens = self._sent_tokens + _TOKENS_AT_ONCE
        while self._waiting and self._has_room():
            if len(self._sent) >= max_choices or self._sent_tokens >= max_tokens:
                break
            index, prompt_len, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                self._sent[index] = prompt_len
                self._sent_tokens += prompt_len
                turn.set_result(None)
        self._schedule()
