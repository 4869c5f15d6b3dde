"""SGLang's /generate and /abort_request."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from pdspec.api.fields import (
    Alternatives,
    Body,
    Count,
    Name,
    RequestFields,
    SamplingFields,
    Seed,
    Text,
    Texts,
    TokenBatch,
    TokenIds,
    documented,
    parse,
)
from pdspec.api.generation import Ask, Limit, Prompt, is_batch, split_prompts
from pdspec.api.live_request import Frontend, Reply, request_id
from pdspec.api.responses import StreamResponse, WholeResponse
from pdspec.core.errors import RequestError
from pdspec.core.request import Score
from pdspec.text.detokenizer import Transcript
from pdspec.text.tokenizer import Codec

Value = TypeVar("Value")
_Start = Annotated[int, Field(ge=-1, lt=2**30)]


class SamplingParams(SamplingFields):
    max_new_tokens: Count | None = None
    sampling_seed: Seed | None = None


class GenerateBody(RequestFields):
    text: Text | Texts | None = None
    input_ids: TokenIds | TokenBatch | None = None
    sampling_params: SamplingParams | list[SamplingParams] = SamplingParams()
    rid: Name | list[Name] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: _Start | list[_Start] = -1
    top_logprobs_num: Alternatives | list[Alternatives] = 0
    return_text_in_logprobs: bool = False

    unsupported: ClassVar = {
        "return_hidden_states": (False,),
        "token_ids_logprob": (),
        "input_embeds": (),
        "image_data": (),
        "audio_data": (),
        "video_data": (),
        "lora_path": (),
        "session_params": (),
        "custom_logit_processor": (),
    }

    def prompts(self) -> tuple[list[Prompt], bool]:
        """The prompts, and whether they came as a list."""
        given, field = (self.text, "text") if self.input_ids is None else (self.input_ids, "input_ids")
        if given is None or (self.text is not None and self.input_ids is not None):
            raise RequestError("text", "give either text or input_ids")
        return split_prompts(given, field), is_batch(given)

    def asks(self, count: int) -> list[tuple[SamplingParams, Ask]]:
        names = "sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num"
        asks = []
        for params, wanted, start, top in zip(*(_one_each(getattr(self, n), count, n) for n in names), strict=True):
            given = params.max_new_tokens
            limit = Limit(128 if given is None else given, "max_new_tokens", is_default=given is None)
            asks.append(
                (params, Ask(limit, params.sampling_seed, self.cache_salt, top if wanted else -1, (start + 1) * wanted))
            )
        return asks


class AbortBody(Body):
    rid: Name | None = None
    abort_all: bool = False


def native_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/generate", openapi_extra=documented(GenerateBody))
    async def generate(request: Request) -> Response:
        body = await parse(request, GenerateBody)
        (prompts, batched), id = body.prompts(), request_id(request, body.rid)
        asks = body.asks(len(prompts))
        names = _one_each(body.rid or ([uuid.uuid4().hex for _ in prompts] if batched else id), len(prompts), "rid")
        with frontend.admit(request, body, sum(params.n for params, _ in asks)) as ticket:
            model = await frontend.model()
            choices = await model.prepare([(prompt, *ask) for prompt, ask in zip(prompts, asks, strict=True)])
            reply = Reply(frontend, model, choices, request, id, body.timeout, ticket)
        reply.names = [name for name, each in zip(names, choices, strict=True) for _ in each]
        starts = [ask.echo_from - 1 for (_, ask), each in zip(asks, choices, strict=True) for _ in each]
        writer, count = _Writer(reply, body, model.codec, starts), len(reply.transcripts)
        if body.stream:
            return StreamResponse(reply, writer.events(indexed=batched or count > 1))
        return WholeResponse(
            reply, lambda: map(writer.result, range(count)) if batched or count > 1 else writer.result(0)
        )

    @router.post("/abort_request", openapi_extra=documented(AbortBody))
    async def abort_request(request: Request) -> Response:
        body = await parse(request, AbortBody)
        if not body.rid and not body.abort_all:
            raise RequestError("rid", "give a request's id, or abort_all")
        for reply in frontend.live:
            reply.abort(None if body.abort_all else body.rid)
        return Response()

    return router


def _one_each(given: Value | list[Value], count: int, field: str) -> list[Value]:
    if not isinstance(given, list):
        return [given] * count
    if len(given) != count:
        raise RequestError(field, f"has {len(given)} entries for {count} prompts")
    return given


class _Writer:
    def __init__(self, reply: Reply, body: GenerateBody, codec: Codec, starts: list[int]) -> None:
        self._reply, self._body, self._codec, self._starts = reply, body, codec, starts

    async def events(self, indexed: bool) -> AsyncIterator[dict[str, Any]]:
        async for index in self._reply.changes():
            yield self.result(index) | ({"index": index} if indexed else {})

    def result(self, index: int) -> dict[str, Any]:
        reply, transcript = self._reply, self._reply.transcripts[index]
        meta = reply.report(index, self._body.return_step_lengths) | {
            "id": reply.names[index],
            "finish_reason": _finish_reason(transcript),
            "prompt_tokens": transcript.request.prompt_len,
            "completion_tokens": len(transcript.tokens),
            "cached_tokens": transcript.cached_tokens,
            "e2e_latency": time.monotonic() - reply.began,
        }
        if transcript.request.sampling.logprobs >= 0:
            prompt = transcript.request.tokens[self._starts[index] :] if self._starts[index] >= 0 else ()
            meta |= self._logprobs("input", prompt, [None, *reply.firsts[index].echoed])
            meta |= self._logprobs("output", transcript.tokens, transcript.scores)
        return {"text": transcript.text, "output_ids": transcript.tokens, "meta_info": meta}

    def _logprobs(self, side: str, tokens: Sequence[int], scores: Sequence[Score | None]) -> dict[str, Any]:
        def entry(logprob: float | None, token: int) -> list[Any]:
            return [logprob, token, self._codec.spelling(token) if self._body.return_text_in_logprobs else None]

        scored = list(zip(tokens, scores, strict=False))
        return {
            f"{side}_token_logprobs": [entry(score.logprob if score else None, token) for token, score in scored],
            f"{side}_top_logprobs": [s and list(map(entry, s.top_logprobs, s.top_tokens)) for _, s in scored],
        }


def _finish_reason(transcript: Transcript) -> dict[str, Any] | None:
    if not (finish := transcript.finish):
        return None
    details: dict[str, dict[str, Any]] = {
        "stop": {"matched": finish.matched},
        "length": {"length": len(transcript.tokens)},
        "abort": {"message": "aborted by /abort_request"},
    }
    return {"type": finish.reason} | details[finish.reason]
