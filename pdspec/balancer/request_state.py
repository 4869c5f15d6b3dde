"""One answer, as the balancer knows it: enough to carry it on with any worker of its model."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from pdspec.balancer.prefixes import block_keys
from pdspec.balancer.window import Window
from pdspec.balancer.worker_client import Link
from pdspec.core.messages import Tokens
from pdspec.core.request import Request

STAGES = QUEUED, PREFILLING, TRANSFERRING, DECODING = "queued", "prefilling", "transferring", "decoding"


class Family:
    """The choices of one prompt. The first takes it to a decode worker, where the others then find its pages."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.home: Link | None = None
        self.keys: list[int] = []  # the prompt's prefix keys


@dataclass(eq=False, slots=True)
class Journey:
    id: str  # the request's, as logs have it
    request: Request
    sink: Callable[[Tokens], bool]  # takes one step's tokens, and says whether it wants more
    family: Family | None = None
    window: Window | None = None  # shared by the answers of a request that has several
    index: int = 0  # among those
    keys: list[int] = field(default_factory=list)  # the prefix keys of its tokens, as far as they have been needed
    tokens: list[int] = field(default_factory=list)  # the log of those committed
    stage: str = QUEUED
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))
    since: float = field(default_factory=time.monotonic)
    workers: list[str] = field(default_factory=list)  # of the attempt under way
    moves: int = 0
    ended: bool = False
    leading: bool = False  # whether it holds its family's turn

    def remainder(self) -> Request:
        """A new, a pre-empted and a failed-over request are the same thing to a worker."""
        if not self.tokens:
            return self.request
        return dataclasses.replace(self.request, tokens=(*self.request.tokens, *self.tokens), echo_from=0)

    def prefix_keys(self) -> list[int]:
        """Of the prompt and the answer so far. The choices of a prompt hash it once."""
        request = self.request
        if self.family and not self.keys:
            self.family.keys = block_keys(request.tokens, request.cache_salt, self.family.keys)
            self.keys = self.family.keys
        self.keys = block_keys(request.tokens + tuple(self.tokens), request.cache_salt, self.keys)
        return self.keys

    def enter(self, stage: str) -> None:
        now = time.monotonic()
        self.seconds[self.stage] += now - self.since
        self.stage, self.since = stage, now

    def times(self) -> dict[str, float]:
        """The seconds in each stage so far."""
        running = 0 if self.ended else time.monotonic() - self.since
        return self.seconds | {self.stage: self.seconds[self.stage] + running}

    def commit(self, step: Tokens, then: str = DECODING) -> bool:
        """Whether there is more to do."""
        if self.stage == PREFILLING:  # part of that was spent in the worker's own queue
            queued = min(step.queued_seconds, time.monotonic() - self.since)
            self.seconds[QUEUED], self.since = self.seconds[QUEUED] + queued, self.since + queued
            self.enter(then)
        if self.window and not self.tokens:
            self.window.answered(self.index)
        self.tokens += step.tokens
        return self.sink(step) and not step.finished

    def settle(self, home: Link | None) -> None:
        """Lets the next choice start; at `home`, if the prompt's pages are now there."""
        if self.family and self.leading:
            self.family.home, self.leading = home, False
            self.family.turn.release()
