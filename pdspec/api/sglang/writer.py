"""Writes a /generate response, as JSON text."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from pdspec.api.encoding import encode
from pdspec.api.generation import PromptSpec
from pdspec.api.live_request import LiveRequest
from pdspec.api.sglang.bodies import GenerateBody
from pdspec.api.sglang.logprobs import PART_BYTES, LogprobLists
from pdspec.text.detokenizer import Detokenizer


@dataclass(slots=True)
class _Choice:
    """What a choice's next result holds."""

    echo_from: int
    input_logprobs: LogprobLists  # shared by the choices of a prompt
    output_logprobs: LogprobLists
    first_token: int = 0  # this and the next stay 0, except in an incremental stream
    first_step: int = 0


class GenerateWriter:
    """Each event of a stream is the choice's full result so far, or in an incremental one, what is new in it."""

    def __init__(self, body: GenerateBody, live: LiveRequest, specs: list[PromptSpec], prompt_ids: list[str]) -> None:
        self.live = live
        self._with_step_lengths = body.return_step_lengths
        self._incremental = body.stream and body.incremental_stream
        self._is_list = body.is_batch or len(live.detokenizers) > 1
        self._choices: list[_Choice] = []
        tokenizer = live.model.tokenizer if body.return_text_in_logprobs else None
        live.choice_ids = []
        for spec, id in zip(specs, prompt_ids, strict=True):
            input_logprobs = LogprobLists("input", tokenizer)
            for _ in range(spec.fields.n):
                live.choice_ids.append(id)
                output_logprobs = LogprobLists("output", tokenizer)
                self._choices.append(_Choice(spec.options.echo_from, input_logprobs, output_logprobs))

    async def full_body(self) -> str:
        if not self._is_list:
            return "".join(await self._result(0, {}))
        results: list[str] = []
        for index in range(len(self._choices)):
            if results:
                await asyncio.sleep(0)
            results.append("".join(await self._result(index, {})))
        return f"[{','.join(results)}]"

    async def events(self) -> AsyncIterator[str | bytes]:
        async for index in self.live.changes():
            parts = await self._result(index, {"index": index} if self._is_list else {})
            if sum(map(len, parts)) < PART_BYTES:
                yield "".join(parts)
                continue
            # Even to copy megabytes takes milliseconds. Nothing here can fail, and leave half a frame.
            for part in ("data: ", *parts, "\n\n"):
                yield part.encode()

    async def _result(self, index: int, result: dict[str, Any]) -> list[str]:
        """In parts. The choice may move on during any wait, so all of its output is fixed before the first."""
        detokenizer = self.live.detokenizers[index]
        choice = self._choices[index]
        result["text"] = detokenizer.take_text() if self._incremental else detokenizer.text
        result["output_ids"] = detokenizer.tokens[choice.first_token :]
        result["meta_info"] = self._meta_info(index)
        encoded = encode(result)
        if self._incremental:
            choice.first_token = len(detokenizer.tokens)
            choice.first_step = len(detokenizer.step_lengths)
        if detokenizer.request.sampling.logprobs < 0:
            return [encoded]
        # They go at the end of meta_info, which is last.
        return [encoded.removesuffix("}}"), *await self._logprobs(index), "}}"]

    def _meta_info(self, index: int) -> dict[str, Any]:
        live = self.live
        detokenizer = live.detokenizers[index]
        meta = live.report(index, with_step_lengths=False) | {
            "id": live.choice_ids[index],
            "finish_reason": _finish_reason(detokenizer),
            "prompt_tokens": detokenizer.request.prompt_len,
            "completion_tokens": len(detokenizer.tokens),
            "cached_tokens": detokenizer.cached_tokens,
            "e2e_latency": time.monotonic() - live.began,
        }
        if self._with_step_lengths:
            meta["step_lengths"] = detokenizer.step_lengths[self._choices[index].first_step :]
        return meta

    async def _logprobs(self, index: int) -> list[str]:
        detokenizer = self.live.detokenizers[index]
        choice = self._choices[index]
        await choice.output_logprobs.catch_up(detokenizer.tokens, detokenizer.token_logprobs)
        if choice.echo_from:
            listed_prompt = detokenizer.request.tokens[choice.echo_from - 1 :]
            await choice.input_logprobs.catch_up(listed_prompt, self.live.prompt_logprobs(index))
        parts = choice.input_logprobs.parts() + choice.output_logprobs.parts()
        if self._incremental:
            choice.echo_from = 0
            choice.input_logprobs = LogprobLists("input", None)
            choice.output_logprobs.forget()
        return parts


def _finish_reason(detokenizer: Detokenizer) -> dict[str, Any] | None:
    finish = detokenizer.finish
    if not finish:
        return None
    details: dict[str, dict[str, Any]] = {
        "stop": {"matched": finish.matched},
        "length": {"length": len(detokenizer.tokens)},
        "abort": {"message": "aborted by /abort_request"},
    }
    return {"type": finish.reason} | details[finish.reason]
