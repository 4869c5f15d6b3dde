"""One choice, as the balancer sees it: enough to carry it on with any worker of its model."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from pdspec.balancer.prefixes import block_keys
from pdspec.balancer.window import Window
from pdspec.balancer.worker_client import WorkerClient
from pdspec.core.messages import Tokens
from pdspec.core.request import Request


class Stage(StrEnum):
    """In order, though a request may skip the transfer, and goes back to the queue when it fails over."""

    QUEUED = "queued"
    PREFILLING = "prefilling"
    TRANSFERRING = "transferring"
    DECODING = "decoding"


class ParallelSamples:
    """The choices of one prompt, which start one at a time.

    The first takes the prompt to a decode worker, where the others then find its pages.
    """

    def __init__(self) -> None:
        self.worker: WorkerClient | None = None  # the one that has the prompt's pages
        self.prefix_keys: list[int] = []  # of the prompt
        self._turn = asyncio.Lock()
        self._starting: int | None = None  # the index of the choice whose turn it is

    async def await_turn(self, index: int) -> None:
        await self._turn.acquire()
        self._starting = index

    def end_turn(self, index: int, worker: WorkerClient | None) -> None:
        """Does nothing unless it is this choice's turn."""
        if self._starting == index:
            self.worker = worker
            self._starting = None
            self._turn.release()


@dataclass(eq=False, slots=True)
class RequestState:
    id: str  # the HTTP request's, as logs have it
    request: Request
    on_tokens: Callable[[Tokens], bool]  # takes one step's tokens, and says whether it wants more
    samples: ParallelSamples | None = None
    window: Window | None = None  # shared by the choices of an HTTP request that has several
    index: int = 0  # among those choices
    tokens: list[int] = field(default_factory=list)  # generated so far
    workers: list[str] = field(default_factory=list)  # the URLs of the attempt under way
    failovers: int = 0
    stage: Stage = Stage.QUEUED  # once it has ended, the last one that it reached
    _stage_began: float | None = field(default_factory=time.monotonic)  # None once it has ended
    _seconds: dict[Stage, float] = field(default_factory=lambda: dict.fromkeys(Stage, 0.0))
    _prefix_keys: list[int] = field(default_factory=list)  # as far as they have been needed

    @property
    def ended(self) -> bool:
        return self._stage_began is None

    def remainder(self) -> Request:
        """A new, a pre-empted and a failed-over request are the same thing to a worker."""
        if not self.tokens:
            return self.request
        tokens = (*self.request.tokens, *self.tokens)
        return dataclasses.replace(self.request, tokens=tokens, echo_from=0)

    def prefix_keys(self) -> list[int]:
        """Of the prompt and the tokens generated so far. The choices of a prompt hash it once."""
        prompt = self.request.tokens
        salt = self.request.cache_salt
        images = self.request.images
        if self.samples and not self._prefix_keys:
            self.samples.prefix_keys = block_keys(prompt, salt, self.samples.prefix_keys, images)
            self._prefix_keys = self.samples.prefix_keys
        self._prefix_keys = block_keys(prompt + tuple(self.tokens), salt, self._prefix_keys, images)
        return self._prefix_keys

    async def await_turn(self) -> None:
        """Waits until this choice may be sent to a worker."""
        if self.samples:
            await self.samples.await_turn(self.index)
        if self.window:
            await self.window.enter(self.index, self.request.prompt_len)

    async def await_room(self) -> bool:
        """For a choice that every worker has refused. False if the HTTP request should be refused too."""
        if not self.window:
            return False
        return await self.window.await_room(self.index, self.request.prompt_len)

    def release_next_sample(self, worker: WorkerClient | None) -> None:
        """Lets the prompt's next choice start; at `worker`, if the prompt's pages are now there."""
        if self.samples:
            self.samples.end_turn(self.index, worker)

    def enter(self, stage: Stage) -> None:
        self._seconds = self.stage_seconds()
        self._stage_began = time.monotonic()
        self.stage = stage

    def end(self) -> None:
        self._seconds = self.stage_seconds()
        self._stage_began = None
        self.release_next_sample(None)
        if self.window:
            self.window.leave(self.index)

    def stage_seconds(self) -> dict[Stage, float]:
        """The time in each stage so far."""
        seconds = dict(self._seconds)
        if self._stage_began is not None:
            seconds[self.stage] += time.monotonic() - self._stage_began
        return seconds

    def commit(self, step: Tokens, next_stage: Stage = Stage.DECODING) -> bool:
        """Takes a step's tokens, and says whether there is more to do."""
        if self.stage is Stage.PREFILLING:
            self._end_prefill(step.queued_seconds, next_stage)
        if self.window and not self.tokens:
            self.window.got_first_token(self.index)
        self.tokens += step.tokens
        return self.on_tokens(step) and not step.finished

    def _end_prefill(self, queued_seconds: float, next_stage: Stage) -> None:
        """Part of what looked like prefill from here was spent in the worker's own queue."""
        before = self._seconds[Stage.PREFILLING]
        self.enter(next_stage)
        elapsed = self._seconds[Stage.PREFILLING] - before
        queued = min(queued_seconds, elapsed)
        self._seconds[Stage.QUEUED] += queued
        self._seconds[Stage.PREFILLING] -= queued
