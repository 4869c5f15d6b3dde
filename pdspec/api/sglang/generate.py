"""SGLang's /generate and /abort_request."""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from pdspec.api.frontend import Frontend
from pdspec.api.generation import PromptSpec
from pdspec.api.live_request import LiveRequest
from pdspec.api.origin import origin_of
from pdspec.api.parsing import documented, parse
from pdspec.api.responses import JsonResponse, StreamResponse
from pdspec.api.sglang.bodies import AbortBody, GenerateBody
from pdspec.core.errors import RequestError
from pdspec.core.request import Logprob
from pdspec.text.detokenizer import Detokenizer
from pdspec.text.tokenizer import Tokenizer


def generate_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/generate", openapi_extra=documented(GenerateBody))
    async def generate(request: Request) -> Response:
        body = await parse(request, GenerateBody)
        specs = body.prompt_specs()
        origin = origin_of(request, body.user, body.rid)
        prompt_ids = body.prompt_ids(len(specs), origin.request_id)

        async def prepare(tokenizer: Tokenizer) -> tuple[list[PromptSpec], None]:
            return specs, None

        num_choices = sum(spec.fields.n for spec in specs)
        live, _ = await frontend.start(origin, body, num_choices, prepare)
        return _Writer(body, live, specs, prompt_ids).respond()

    @router.post("/abort_request", openapi_extra=documented(AbortBody))
    async def abort_request(request: Request) -> Response:
        body = await parse(request, AbortBody)
        if not body.rid and not body.abort_all:
            raise RequestError("rid", "give a request's id, or abort_all")
        for live in frontend.live:
            live.abort(None if body.abort_all else body.rid)
        return Response()

    return router


class _Writer:
    """Each event of a stream is the choice's full result so far."""

    def __init__(
        self,
        body: GenerateBody,
        live: LiveRequest,
        specs: list[PromptSpec],
        prompt_ids: list[str],
    ) -> None:
        self._body = body
        self._live = live
        self._is_list = body.is_batch or len(live.detokenizers) > 1
        self._echo_from: list[int] = []  # for each choice
        live.choice_ids = []
        for spec, id in zip(specs, prompt_ids, strict=True):
            self._echo_from += [spec.options.echo_from] * spec.fields.n
            live.choice_ids += [id] * spec.fields.n

    def respond(self) -> Response:
        if self._body.stream:
            return StreamResponse(self._live, self._events())
        return JsonResponse(self._live, self._full_body)

    def _full_body(self) -> Any:
        if self._is_list:
            return map(self._result, range(len(self._live.detokenizers)))
        return self._result(0)

    async def _events(self) -> AsyncIterator[dict[str, Any]]:
        async for index in self._live.changes():
            event = self._result(index)
            if self._is_list:
                event["index"] = index
            yield event

    def _result(self, index: int) -> dict[str, Any]:
        live = self._live
        detokenizer = live.detokenizers[index]
        request = detokenizer.request
        meta = live.report(index, self._body.return_step_lengths) | {
            "id": live.choice_ids[index],
            "finish_reason": _finish_reason(detokenizer),
            "prompt_tokens": request.prompt_len,
            "completion_tokens": len(detokenizer.tokens),
            "cached_tokens": detokenizer.cached_tokens,
            "e2e_latency": time.monotonic() - live.began,
        }
        if request.sampling.logprobs >= 0:
            echo_from = self._echo_from[index]
            listed_prompt = request.tokens[echo_from - 1 :] if echo_from else ()
            meta |= self._logprobs("input", listed_prompt, live.prompt_logprobs(index))
            meta |= self._logprobs("output", detokenizer.tokens, detokenizer.token_logprobs)
        return {"text": detokenizer.text, "output_ids": detokenizer.tokens, "meta_info": meta}

    def _logprobs(self, side: str, tokens: Sequence[int], logprobs: Sequence[Logprob | None]) -> dict[str, Any]:
        own: list[list[Any]] = []
        top: list[list[list[Any]] | None] = []
        for token, logprob in zip(tokens, logprobs, strict=False):
            if logprob is None:
                own.append(self._entry(None, token))
                top.append(None)
            else:
                own.append(self._entry(logprob.logprob, token))
                top.append(list(map(self._entry, logprob.top_logprobs, logprob.top_tokens)))
        return {f"{side}_token_logprobs": own, f"{side}_top_logprobs": top}

    def _entry(self, logprob: float | None, token: int) -> list[Any]:
        if self._body.return_text_in_logprobs:
            return [logprob, token, self._live.model.tokenizer.spelling(token)]
        return [logprob, token, None]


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
