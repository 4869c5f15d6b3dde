"""OpenAI's /v1/chat/completions."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from pdspec.api.fields import documented, parse
from pdspec.api.generation import Ask, Limit, Model, Prompt
from pdspec.api.live_request import Frontend, Reply, request_id
from pdspec.api.openai import conversation
from pdspec.api.openai.conversation import ChatBody
from pdspec.api.openai.writer import Writer
from pdspec.core.request import Score
from pdspec.text.parts import ARGUMENTS, CALL, CONTENT, REASONING, Expected, Parser


def chat_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
    async def chat(request: Request) -> Response:
        body = await parse(request, ChatBody)
        limit = Limit(body.max_tokens, "max_tokens")
        if body.max_completion_tokens is not None:
            limit = Limit(body.max_completion_tokens, "max_completion_tokens")
        logprobs = body.top_logprobs if body.logprobs else -1
        with frontend.admit(request, body, body.n) as ticket:
            model = await frontend.model()
            talk = await asyncio.to_thread(conversation.prepare, body, model.codec)
            ask = Ask(limit, body.seed, body.cache_salt, logprobs, grammar=talk.grammar, markers=talk.markers)
            choices = await model.prepare([(Prompt(talk.prompt, "messages", chat=True), body, ask)])
            reply = Reply(frontend, model, choices, request, request_id(request, body.rid), body.timeout, ticket)
        return ChatWriter(model, body, reply, talk.expected).respond()

    return router


class ChatWriter(Writer):
    kinds = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: Model, body: ChatBody, reply: Reply, expected: Expected) -> None:
        super().__init__(model, body, reply)
        self._expected, self._logprobs = expected, body.logprobs
        self._parsers = [Parser(expected) for _ in reply.transcripts if expected.may_think or expected.tools]
        self._calls = [0] * len(reply.transcripts)
        self._sent: dict[int, int] = {}  # how many of each choice's tokens

    def _opening(self, index: int) -> dict[str, Any] | None:
        # The role comes alone: OpenAI's client counts any logprobs or calls in a choice's first chunk twice.
        if index in self._sent:
            return None
        self._sent[index] = 0
        return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def _news(self, index: int) -> dict[str, Any] | None:
        transcript = self._reply.transcripts[index]
        text, finish = transcript.take_text(), transcript.finish
        message = (
            self._message(index, self._parsers[index].push(text, bool(finish))) if self._parsers else {"content": text}
        )
        if index not in self._sent:
            message = {"role": "assistant", "content": None if "tool_calls" in message else ""} | message
        elif not (any(message.values()) or finish or self._logprobs):
            return None
        sent, self._sent[index] = self._sent.get(index, 0), len(transcript.tokens)
        logprobs = None
        if self._logprobs:
            logprobs = {"content": list(map(self._describe, transcript.tokens[sent:], transcript.scores[sent:]))}
        reason = finish and ("tool_calls" if finish.reason == "stop" and self._calls[index] else finish.reason)
        return {
            "index": index,
            "delta" if self._body.stream else "message": message,
            "logprobs": logprobs,
            "finish_reason": reason,
        }

    def _message(self, index: int, parts: list[tuple[str, str]]) -> dict[str, Any]:
        message: dict[str, Any] = {}
        for kind, text in parts:
            if kind in (CONTENT, REASONING):
                field = "content" if kind == CONTENT else "reasoning_content"
                message[field] = message.get(field, "") + text
                continue
            calls = message.setdefault("tool_calls", [])
            self._calls[index] += kind == CALL
            place = {"index": self._calls[index] - 1} if self._body.stream else {}
            if kind == CALL and self._expected.tools:
                id = self._expected.tools.new_id()
                calls.append(place | {"id": id, "type": "function", "function": {"name": text, "arguments": ""}})
            elif kind == ARGUMENTS:
                calls += [] if calls else [place | {"function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
        return message

    def _describe(self, token: int, score: Score) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._codec.spelling(token), "logprob": logprob, "bytes": list(self._codec.piece(token))}

        return entry(token, score.logprob) | {"top_logprobs": list(map(entry, score.top_tokens, score.top_logprobs))}
