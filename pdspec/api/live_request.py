"""The answers to one HTTP request, while they are under way."""

import asyncio
import dataclasses
import functools
import logging
import random
import re
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request

from pdspec.api.admission import Admission, Ticket, identify
from pdspec.api.fields import MAX_PROMPTS, RequestFields
from pdspec.api.generation import Model
from pdspec.balancer.lifecycle import Dispatcher
from pdspec.balancer.request_state import Family, Journey
from pdspec.balancer.window import Window
from pdspec.core import tracing
from pdspec.core.errors import DeadlineError, OverloadedError, OwnDeadlineError, RequestError, UnavailableError
from pdspec.core.messages import Tokens
from pdspec.text.detokenizer import Finish, Transcript
from pdspec.text.tokenizer import Codec

log = logging.getLogger(__name__)

_codec_for = functools.lru_cache(maxsize=4)(Codec)


def request_id(request: Request, rid: object = None) -> str:
    """The client's own, if it is fit for a header and a log line."""
    offered = (request.headers.get("x-request-id"), rid)
    fit = (id for id in offered if isinstance(id, str) and re.fullmatch(r"[\w.:/=+-]{1,128}", id, re.ASCII))
    return next(fit, None) or uuid.uuid4().hex


class Frontend:
    def __init__(self, dispatcher: Dispatcher, random_seed: int | None) -> None:
        self.dispatcher = dispatcher
        self.live: set[Reply] = set()
        self.tokens = 0  # relayed so far
        self.closing = False
        self._admission = Admission(dispatcher.config.max_waiting)
        self._seeds = random.Random(random_seed)
        self._loading = asyncio.Lock()
        dispatcher.metrics.waiting.set_function(lambda: self.waiting)

    @property
    def waiting(self) -> int:
        """How many answers have no token yet."""
        return self._admission.waiting

    async def model(self) -> Model:
        group = self.dispatcher.choose_group()
        async with self._loading:
            codec = await asyncio.to_thread(_codec_for, group.text)
        return Model(group, codec, self._seeds)

    def admit(self, http: Request, body: RequestFields, answers: int) -> Ticket:
        """Comes before any tokenising, so that a flood is refused before it has cost much."""
        self.check_open()
        if answers > MAX_PROMPTS:
            raise RequestError("n", f"makes {answers} answers in all, and the limit is {MAX_PROMPTS}")
        try:
            return self._admission.admit(identify(http, body.user), answers)
        except OverloadedError:
            self.dispatcher.metrics.answers.labels("rejected").inc()
            raise

    def check_open(self) -> None:
        if self.closing:
            raise UnavailableError("this server is shutting down")

    async def drain(self, seconds: float) -> None:
        """Takes no more requests, and gives those under way `seconds` to finish. The rest are told why they end."""
        self.closing, deadline = True, time.monotonic() + seconds
        while self.live and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        for reply in self.live:
            reply.fail(UnavailableError("this server shut down before the answer was complete"))


class Reply:
    """It must be closed."""

    def __init__(
        self,
        frontend: Frontend,
        model: Model,
        prompts: list[list[Transcript]],
        http: Request,
        id: str,
        timeout: float | None,
        ticket: Ticket,
    ) -> None:
        frontend.check_open()
        self.id, self.began = id, time.monotonic()
        self.transcripts = [transcript for choices in prompts for transcript in choices]
        self.firsts = [choices[0] for choices in prompts for _ in choices]  # for each answer, its prompt's first
        self.names = [id] * len(self.transcripts)  # by which /abort_request knows each answer
        self.prompt_tokens = sum(choices[0].request.prompt_len for choices in prompts)
        self.cached_tokens = 0  # of those
        self.completion_tokens = 0
        self._ticket = ticket
        self._window = Window(len(frontend.dispatcher.registry.links) or 1) if self.transcripts[1:] else None
        self._frontend, self._metrics = frontend, frontend.dispatcher.metrics
        self._span = tracing.start("request", http.headers.get("traceparent", ""), id)
        self._changed: dict[int, None] = {}
        self._news = asyncio.Event()
        self._error: Exception | None = None
        self._first_token_at: dict[int, float] = {}
        families = [family for choices in prompts for family in [Family() if choices[1:] else None] * len(choices)]
        self.journeys = [self._journey(index, family) for index, family in enumerate(families)]
        self._tasks = [asyncio.create_task(self._answer(model, journey)) for journey in self.journeys]
        self.seconds = seconds = min(timeout or float("inf"), frontend.dispatcher.config.request_seconds)
        kind = OwnDeadlineError if seconds == timeout else DeadlineError
        overdue = kind(f"the request was not done within {seconds:g} s")
        self._deadline = asyncio.get_running_loop().call_later(seconds, self.fail, overdue)
        frontend.live.add(self)

    async def started(self) -> None:
        """Returns once a worker has answered, so that the status code can be true."""
        await self._news.wait()
        if self._error:
            raise self._error

    async def changes(self) -> AsyncIterator[int]:
        """The index of each transcript that has moved on. A slow reader gets fewer, larger changes, and no backlog."""
        unfinished = set(range(len(self.transcripts)))
        while unfinished:
            await self._news.wait()
            self._news.clear()
            changed, self._changed = self._changed, {}
            for index in changed:
                if index in unfinished:
                    if self.transcripts[index].finish:
                        unfinished.remove(index)
                    yield index
            if self._error and unfinished and not self._changed:
                raise self._error

    def report(self, index: int, by_step: bool) -> dict[str, Any]:
        """Where an answer's time went, and how its speculation did."""
        transcript, journey = self.transcripts[index], self.journeys[index]
        tokens, steps, guesses = len(transcript.tokens), transcript.steps, transcript.guesses
        return {
            "spec_verify_ct": steps,
            "spec_accept_length": tokens / steps if steps else 0.0,
            "spec_accept_rate": transcript.accepted / guesses if guesses else 0.0,
            "failovers": journey.moves,
            **{f"{stage}_seconds": seconds for stage, seconds in journey.times().items()},
            **({"step_lengths": transcript.step_lengths} if by_step else {}),
        }

    def abort(self, name: str | None) -> None:
        """Ends the answers with this name, or all."""
        for index, transcript in enumerate(self.transcripts):
            if name in (None, self.id, self.names[index]) and not transcript.finish:
                self._tasks[index].cancel()
                transcript.end(Finish("abort"))
                self._note(index)

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._news.set()
        for task in self._tasks:
            task.cancel()

    def close(self) -> None:
        self._frontend.live.discard(self)
        self._ticket.close()
        self._deadline.cancel()
        self._span.end()
        for task in self._tasks:
            task.cancel()
        unfinished = "abort"
        if self._error:
            unfinished = "rejected" if isinstance(self._error, OverloadedError) else "error"
        outcomes = Counter(t.finish.reason if t.finish else unfinished for t in self.transcripts)
        for outcome, count in outcomes.items():
            self._metrics.answers.labels(outcome).inc(count)
        self._metrics.output_tokens.inc(self.completion_tokens)
        ending = type(self._error).__name__ if self._error else ", ".join(sorted(outcomes))
        log.info(
            "Request %s: %s, after %d tokens in %.2f s",
            *(self.id, ending, self.completion_tokens, time.monotonic() - self.began),
            extra={"request": self.id},
        )
        # Each sink refers to this reply. In a cycle, many batches' tokens would be freed in one long collection.
        self.journeys = []

    def _journey(self, index: int, family: Family | None) -> Journey:
        transcript, frontend = self.transcripts[index], self._frontend

        def sink(step: Tokens) -> bool:
            if transcript.finish or self not in frontend.live:  # its task has been cancelled, but has yet to notice
                return False
            if index not in self._first_token_at:
                self._first_token_at[index] = time.monotonic()
                self._metrics.first_token.observe(time.monotonic() - self.began)
                self._ticket.answered()
                if transcript is self.firsts[index]:
                    self.cached_tokens += step.cached_tokens
            frontend.tokens += len(step.tokens)
            transcript.commit(step)
            self.completion_tokens += transcript.step_lengths[-1]
            self._note(index)
            if transcript.finish:
                self._measure(index)
            return not transcript.finish

        request = dataclasses.replace(transcript.request, trace=self._span.traceparent, client=self._ticket.client)
        return Journey(self.id, request, sink, family, self._window, index)

    async def _answer(self, model: Model, journey: Journey) -> None:
        try:
            await self._frontend.dispatcher.serve(model.key, journey)
        except Exception as error:
            self.fail(error)

    def _measure(self, index: int) -> None:
        now, later_tokens = time.monotonic(), len(self.transcripts[index].tokens) - 1
        self._metrics.latency.observe(now - self.began)
        if later_tokens > 0:
            self._metrics.per_token.observe((now - self._first_token_at[index]) / later_tokens)
        for stage, seconds in self.journeys[index].times().items():
            self._metrics.stages.labels(stage).observe(seconds)

    def _note(self, index: int) -> None:
        self._changed[index] = None
        self._news.set()
