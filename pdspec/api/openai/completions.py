"""OpenAI's /v1/completions."""

import asyncio
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response

from pdspec.api.fields import Alternatives, SamplingFields, Text, Texts, TokenBatch, TokenIds, documented, parse
from pdspec.api.generation import Ask, Limit, Model, Prompt, split_prompts
from pdspec.api.live_request import Frontend, Reply, request_id
from pdspec.api.openai.writer import Options, Writer
from pdspec.core.request import Score


class CompletionBody(Options):
    prompt: Text | TokenIds | Texts | TokenBatch
    logprobs: Alternatives | None = None
    echo: bool = False

    unsupported: ClassVar = SamplingFields.unsupported | {"best_of": (1,), "suffix": (), "prompt_logprobs": ()}


def completion_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/completions", openapi_extra=documented(CompletionBody))
    async def complete(request: Request) -> Response:
        body = await parse(request, CompletionBody)
        prompts = split_prompts(body.prompt, "prompt")
        with frontend.admit(request, body, len(prompts) * body.n) as ticket:
            model = await frontend.model()
            grammar = None
            if body.response_format.type != "text":
                grammar = await asyncio.to_thread(body.response_format.grammar)
            ask = Ask(
                Limit(16 if body.max_tokens is None else body.max_tokens, "max_tokens", body.max_tokens is None),
                *(body.seed, body.cache_salt, -1 if body.logprobs is None else body.logprobs),
                echo_from=int(body.echo and body.logprobs is not None),
                grammar=grammar,
            )
            choices = await model.prepare([(prompt, body, ask) for prompt in prompts])
            reply = Reply(frontend, model, choices, request, request_id(request, body.rid), body.timeout, ticket)
        return CompletionWriter(model, body, reply, prompts).respond()

    return router


class CompletionWriter(Writer):
    kinds = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: Model, body: CompletionBody, reply: Reply, prompts: list[Prompt]) -> None:
        super().__init__(model, body, reply)
        self._echo, self._logprobs, self._prompts = body.echo, body.logprobs is not None, prompts
        self._sent: dict[int, int] = {}  # how many of each choice's tokens
        self._offsets: dict[int, int] = {}

    def _news(self, index: int) -> dict[str, Any] | None:
        transcript, opening = self._reply.transcripts[index], index not in self._sent
        text, sent = transcript.take_text(), self._sent.get(index, 0)
        if not (text or transcript.finish or opening or self._logprobs):
            return None
        self._sent[index] = len(transcript.tokens)
        scored: list[tuple[int, Score | None]] = list(
            zip(transcript.tokens[sent:], transcript.scores[sent:], strict=False)
        )
        if self._echo and opening:
            given, tokens = self._prompts[index // self._body.n].content, transcript.request.tokens
            text = (
                given if isinstance(given, str) else b"".join(map(self._codec.piece, tokens)).decode(errors="replace")
            ) + text
            scored = [*zip(tokens, (None, *self._reply.firsts[index].echoed), strict=False), *scored]
        logprobs = self._describe(index, scored) if self._logprobs else None
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": transcript.finish and transcript.finish.reason,
        }

    def _describe(self, index: int, scored: list[tuple[int, Score | None]]) -> dict[str, Any]:
        spell, offsets = self._codec.spelling, []
        for token, _ in scored:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(spell(token))

        def alternatives(token: int, score: Score) -> dict[str, float]:
            found: dict[str, float] = {}
            for other, logprob in (*zip(score.top_tokens, score.top_logprobs, strict=True), (token, score.logprob)):
                found.setdefault(spell(other), logprob)
            return found

        return {
            "tokens": [spell(token) for token, _ in scored],
            "token_logprobs": [score and score.logprob for _, score in scored],
            "top_logprobs": [score and alternatives(token, score) for token, score in scored],
            "text_offset": offsets,
        }
