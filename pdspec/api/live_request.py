"""One HTTP request, while its choices are being generated."""

import asyncio
import dataclasses
import functools
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from pdspec.api.admission import Ticket
from pdspec.api.generation import ServedModel
from pdspec.api.origin import Origin
from pdspec.balancer.lifecycle import Dispatcher
from pdspec.balancer.request_state import ParallelSamples, RequestState
from pdspec.balancer.window import Window
from pdspec.core import tracing
from pdspec.core.errors import DeadlineError, OverloadedError, OwnDeadlineError
from pdspec.core.messages import Tokens
from pdspec.core.request import Logprob
from pdspec.text.detokenizer import Detokenizer, Finish

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Traffic:
    """Of one server."""

    live: set["LiveRequest"] = field(default_factory=set)
    tokens: int = 0  # relayed so far
    ended_decoding_seconds: float = 0.0  # of the choices that have ended

    def decoding_seconds(self) -> float:
        """The time that all choices have spent after their first tokens. It grows in mid-response, and in a stall."""
        now = time.monotonic()
        under_way = sum(now - since for live in self.live for since in live.decoding_since.values())
        return self.ended_decoding_seconds + under_way


class LiveRequest:
    """It starts its choices at once, and must be closed. They are indexed in order, across all prompts."""

    def __init__(
        self,
        origin: Origin,
        model: ServedModel,
        prompts: list[list[Detokenizer]],
        *,
        dispatcher: Dispatcher,
        traffic: Traffic,
        ticket: Ticket,
        timeout: float | None,
    ) -> None:
        self.id = origin.request_id
        self.model = model
        self.began = time.monotonic()
        self.detokenizers = [detokenizer for choices in prompts for detokenizer in choices]
        self.choice_ids = [self.id] * len(self.detokenizers)  # by which /abort_request finds each
        self.prompt_tokens = sum(choices[0].request.prompt_len for choices in prompts)
        self.cached_tokens = 0  # of the prompt tokens
        self.completion_tokens = 0
        self.decoding_since: dict[int, float] = {}  # of each choice that has a token and has not ended
        self._dispatcher = dispatcher
        self._metrics = dispatcher.metrics
        self._traffic = traffic
        self._ticket = ticket
        self._span = tracing.start("request", origin.traceparent, self.id)
        # For each choice, the first choice of the same prompt.
        self._first_choices = [choices[0] for choices in prompts for _ in choices]
        self._changed: dict[int, None] = {}  # an ordered set of indices
        self._wake = asyncio.Event()
        self._error: Exception | None = None

        self.request_states = self._make_request_states(prompts)
        self._tasks = [asyncio.create_task(self._generate(state)) for state in self.request_states]

        self.seconds_allowed = dispatcher.config.request_seconds
        overdue = DeadlineError
        if timeout is not None and timeout <= self.seconds_allowed:
            self.seconds_allowed = timeout
            overdue = OwnDeadlineError
        error = overdue(f"the request was not done within {self.seconds_allowed:g} s")
        self._deadline = asyncio.get_running_loop().call_later(self.seconds_allowed, self.fail, error)
        traffic.live.add(self)

    async def started(self) -> None:
        """Returns once a worker has responded, so that the status code can be true."""
        await self._wake.wait()
        if self._error:
            raise self._error

    async def changes(self) -> AsyncIterator[int]:
        """The index of each choice that has moved on. A slow reader gets fewer, larger changes, and no backlog."""
        unfinished = set(range(len(self.detokenizers)))
        while unfinished:
            await self._wake.wait()
            self._wake.clear()
            changed = self._changed
            self._changed = {}
            for index in changed:
                if index in unfinished:
                    if self.detokenizers[index].finish:
                        unfinished.remove(index)
                    yield index
            if self._error and unfinished and not self._changed:
                raise self._error

    def prompt_logprobs(self, index: int) -> list[Logprob | None]:
        """Of a choice's prompt, from the token before `echo_from`, which has none."""
        return [None, *self._first_choices[index].prompt_logprobs]

    def report(self, index: int, with_step_lengths: bool) -> dict[str, Any]:
        """Where a choice's time went, and how its speculation did."""
        detokenizer = self.detokenizers[index]
        state = self.request_states[index]
        report: dict[str, Any] = {
            "spec_verify_ct": detokenizer.num_verify_steps,
            "spec_accept_length": detokenizer.acceptance_length,
            "spec_accept_rate": detokenizer.acceptance_rate,
            "failovers": state.failovers,
        }
        for stage, seconds in state.stage_seconds().items():
            report[f"{stage}_seconds"] = seconds
        if with_step_lengths:
            report["step_lengths"] = detokenizer.step_lengths
        return report

    def abort(self, id: str | None) -> None:
        """Ends the choices with this id, or all."""
        for index, detokenizer in enumerate(self.detokenizers):
            if id in (None, self.id, self.choice_ids[index]) and not detokenizer.finish:
                self._tasks[index].cancel()
                detokenizer.end(Finish("abort"))
                self._end_decoding(index)
                self._mark_changed(index)

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._wake.set()
        for task in self._tasks:
            task.cancel()

    def close(self) -> None:
        self._traffic.live.discard(self)
        for index in list(self.decoding_since):
            self._end_decoding(index)
        self._ticket.close()
        self._deadline.cancel()
        self._span.end()
        for task in self._tasks:
            task.cancel()
        self._record_end()
        # Each state's callback refers to this object.
        # In a cycle, many batches' tokens would be freed in one long collection.
        self.request_states = []

    def _make_request_states(self, prompts: list[list[Detokenizer]]) -> list[RequestState]:
        window = None
        if len(self.detokenizers) > 1:
            window = Window(len(self._dispatcher.registry.clients) or 1)
        states: list[RequestState] = []
        for choices in prompts:
            samples = ParallelSamples() if len(choices) > 1 else None
            for detokenizer in choices:
                index = len(states)
                request = dataclasses.replace(
                    detokenizer.request,
                    trace=self._span.traceparent,
                    client=self._ticket.client,
                )
                on_tokens = functools.partial(self._on_tokens, index)
                states.append(RequestState(self.id, request, on_tokens, samples, window, index))
        return states

    async def _generate(self, state: RequestState) -> None:
        try:
            await self._dispatcher.serve(self.model.key, state)
        except Exception as error:
            self.fail(error)

    def _on_tokens(self, index: int, step: Tokens) -> bool:
        """Takes one step of a choice, and says whether it wants more."""
        detokenizer = self.detokenizers[index]
        if detokenizer.finish or self not in self._traffic.live:
            return False  # its task has been cancelled, but has yet to notice
        if index not in self.decoding_since:
            self._record_first_token(index, step)
        self._traffic.tokens += len(step.tokens)
        detokenizer.commit(step)
        self.completion_tokens += detokenizer.step_lengths[-1]
        self._mark_changed(index)
        if detokenizer.finish:
            self._record_finish(index)
            return False
        return True

    def _mark_changed(self, index: int) -> None:
        self._changed[index] = None
        self._wake.set()

    def _record_first_token(self, index: int, step: Tokens) -> None:
        now = time.monotonic()
        self.decoding_since[index] = now
        self._metrics.time_to_first_token.observe(now - self.began)
        self._ticket.release_one()
        if self.detokenizers[index] is self._first_choices[index]:
            self.cached_tokens += step.cached_tokens

    def _record_finish(self, index: int) -> None:
        now = time.monotonic()
        self._metrics.latency.observe(now - self.began)
        later_tokens = len(self.detokenizers[index].tokens) - 1
        decoding_seconds = self._end_decoding(index)
        if later_tokens > 0:
            self._metrics.time_per_token.observe(decoding_seconds / later_tokens)
        for stage, seconds in self.request_states[index].stage_seconds().items():
            self._metrics.stages.labels(stage).observe(seconds)

    def _end_decoding(self, index: int) -> float:
        """Gives the choice's time since its first token, or 0 if it had none."""
        now = time.monotonic()
        seconds = now - self.decoding_since.pop(index, now)
        self._traffic.ended_decoding_seconds += seconds
        return seconds

    def _record_end(self) -> None:
        reasons = Counter(map(self._finish_reason, self.detokenizers))
        for reason, count in reasons.items():
            self._metrics.choices.labels(reason).inc(count)
        self._metrics.output_tokens.inc(self.completion_tokens)
        ending = type(self._error).__name__ if self._error else ", ".join(sorted(reasons))
        log.info(
            "Request %s: %s, after %d tokens in %.2f s",
            self.id,
            ending,
            self.completion_tokens,
            time.monotonic() - self.began,
            extra={"request": self.id},
        )

    def _finish_reason(self, detokenizer: Detokenizer) -> str:
        if detokenizer.finish:
            return detokenizer.finish.reason
        if isinstance(self._error, OverloadedError):
            return "rejected"
        return "error" if self._error else "abort"
