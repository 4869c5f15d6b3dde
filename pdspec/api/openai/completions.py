"""OpenAI's /v1/completions."""

import asyncio
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response

from pdspec.api.fields import SamplingFields, Text, Texts, TokenBatch, TokenIds, TopLogprobs
from pdspec.api.frontend import Frontend
from pdspec.api.generation import PromptSpec, RequestOptions
from pdspec.api.live_request import LiveRequest
from pdspec.api.openai.fields import OpenAiFields
from pdspec.api.openai.writer import Writer
from pdspec.api.origin import origin_of
from pdspec.api.parsing import documented, parse
from pdspec.api.prompts import Prompt, split_prompts
from pdspec.core.request import Logprob
from pdspec.text.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 16

_TokenLogprobs = list[tuple[int, Logprob | None]]


class CompletionBody(OpenAiFields):
    prompt: Text | TokenIds | Texts | TokenBatch
    logprobs: TopLogprobs | None = None
    echo: bool = False

    unsupported: ClassVar = SamplingFields.unsupported | {
        "best_of": (1,),
        "suffix": (),
        "prompt_logprobs": (),
    }


def completion_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/completions", openapi_extra=documented(CompletionBody))
    async def complete(request: Request) -> Response:
        body = await parse(request, CompletionBody)
        prompts = split_prompts(body.prompt, "prompt")

        async def prepare(tokenizer: Tokenizer) -> tuple[list[PromptSpec], None]:
            options = await _request_options(body)
            return [PromptSpec(prompt, body, options) for prompt in prompts], None

        origin = origin_of(request, body.user, body.rid)
        live, _ = await frontend.start(origin, body, len(prompts) * body.n, prepare)
        return CompletionWriter(body, live, prompts).respond()

    return router


async def _request_options(body: CompletionBody) -> RequestOptions:
    grammar = None
    if body.response_format.type != "text":
        grammar = await asyncio.to_thread(body.response_format.grammar)
    wants_prompt_logprobs = body.echo and body.logprobs is not None
    return RequestOptions(
        _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
        seed=body.seed,
        cache_salt=body.salt,
        top_logprobs=body.logprobs,
        echo_from=1 if wants_prompt_logprobs else 0,
        grammar=grammar,
    )


class CompletionWriter(Writer):
    id_prefix = "cmpl"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, live: LiveRequest, prompts: list[Prompt]) -> None:
        super().__init__(body, live)
        self._echo = body.echo
        self._wants_logprobs = body.logprobs is not None
        self._prompts = prompts
        self._text_offsets = [0] * len(live.detokenizers)

    def _delta(self, index: int) -> dict[str, Any] | None:
        detokenizer = self._live.detokenizers[index]
        finish = detokenizer.finish
        text = detokenizer.take_text()
        is_first = index not in self._tokens_sent
        if not (text or finish or is_first or self._wants_logprobs):
            return None

        sent = self._tokens_sent.get(index, 0)
        self._tokens_sent[index] = len(detokenizer.tokens)
        echoes = self._echo and is_first
        if echoes:
            text = self._prompt_text(index) + text
        logprobs = None
        if self._wants_logprobs:
            entries: _TokenLogprobs = []
            if echoes:
                prompt_logprobs = self._live.prompt_logprobs(index)
                entries += zip(detokenizer.request.tokens, prompt_logprobs, strict=False)
            entries += zip(detokenizer.tokens[sent:], detokenizer.token_logprobs[sent:], strict=False)
            logprobs = self._describe_logprobs(index, entries)
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": finish.reason if finish else None,
        }

    def _prompt_text(self, index: int) -> str:
        given = self._prompts[index // self._body.n].content
        if isinstance(given, str):
            return given
        return b"".join(map(self._tokenizer.piece, given)).decode(errors="replace")

    def _describe_logprobs(self, index: int, entries: _TokenLogprobs) -> dict[str, Any]:
        spellings = [self._tokenizer.spelling(token) for token, _ in entries]
        offsets = []
        for spelling in spellings:
            offsets.append(self._text_offsets[index])
            self._text_offsets[index] += len(spelling)
        return {
            "tokens": spellings,
            "token_logprobs": [logprob and logprob.logprob for _, logprob in entries],
            "top_logprobs": [logprob and self._top_logprobs(token, logprob) for token, logprob in entries],
            "text_offset": offsets,
        }

    def _top_logprobs(self, token: int, logprob: Logprob) -> dict[str, float]:
        """By spelling, with the token's own among them. Of two that are spelt alike, the likelier stays."""
        top: dict[str, float] = {}
        for other, value in zip(logprob.top_tokens, logprob.top_logprobs, strict=True):
            top.setdefault(self._tokenizer.spelling(other), value)
        top.setdefault(self._tokenizer.spelling(token), logprob.logprob)
        return top
