"""OpenAI's /v1/chat/completions."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from pdspec.api.frontend import Frontend
from pdspec.api.generation import PromptSpec
from pdspec.api.live_request import LiveRequest
from pdspec.api.openai import conversation
from pdspec.api.openai.conversation import ChatBody
from pdspec.api.openai.writer import Writer
from pdspec.api.origin import origin_of
from pdspec.api.parsing import documented, parse
from pdspec.core.request import Logprob
from pdspec.text.parser import ParserOptions, ResponseParser
from pdspec.text.parts import Part, PartKind
from pdspec.text.tokenizer import Tokenizer

_TEXT_FIELDS = {PartKind.CONTENT: "content", PartKind.REASONING: "reasoning_content"}


def chat_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
    async def chat(request: Request) -> Response:
        body = await parse(request, ChatBody)

        async def prepare(tokenizer: Tokenizer) -> tuple[list[PromptSpec], ParserOptions]:
            spec, parser_options = await asyncio.to_thread(conversation.prepare, body, tokenizer)
            return [spec], parser_options

        origin = origin_of(request, body.user, body.rid)
        live, parser_options = await frontend.start(origin, body, body.n, prepare)
        return ChatWriter(body, live, parser_options).respond()

    return router


class ChatWriter(Writer):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, live: LiveRequest, parser_options: ParserOptions) -> None:
        super().__init__(body, live)
        self._wants_logprobs = body.logprobs
        self._message_field = "delta" if body.stream else "message"
        self._tool_format = parser_options.tool_format
        self._num_calls = [0] * len(live.detokenizers)
        self._parsers: list[ResponseParser] = []
        if parser_options.needs_parser:
            self._parsers = [ResponseParser(parser_options) for _ in live.detokenizers]

    def _opening(self, index: int) -> dict[str, Any] | None:
        # The role comes alone: OpenAI's client counts any logprobs or calls in a choice's first chunk twice.
        if index in self._tokens_sent:
            return None
        self._tokens_sent[index] = 0
        delta = {"role": "assistant", "content": ""}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _delta(self, index: int) -> dict[str, Any] | None:
        detokenizer = self._live.detokenizers[index]
        finish = detokenizer.finish
        text = detokenizer.take_text()
        if self._parsers:
            message = self._message(index, self._parsers[index].push(text, last=bool(finish)))
        else:
            message = {"content": text}

        if index not in self._tokens_sent:
            default_content = None if "tool_calls" in message else ""
            message = {"role": "assistant", "content": default_content} | message
        elif not (any(message.values()) or finish or self._wants_logprobs):
            return None

        sent = self._tokens_sent.get(index, 0)
        self._tokens_sent[index] = len(detokenizer.tokens)
        logprobs = None
        if self._wants_logprobs:
            new_tokens = detokenizer.tokens[sent:]
            new_logprobs = detokenizer.token_logprobs[sent:]
            logprobs = {"content": list(map(self._describe_logprob, new_tokens, new_logprobs))}

        reason = finish.reason if finish else None
        if reason == "stop" and self._num_calls[index]:
            reason = "tool_calls"
        return {
            "index": index,
            self._message_field: message,
            "logprobs": logprobs,
            "finish_reason": reason,
        }

    def _message(self, index: int, parts: list[Part]) -> dict[str, Any]:
        message: dict[str, Any] = {}
        for kind, text in parts:
            if field := _TEXT_FIELDS.get(kind):
                message[field] = message.get(field, "") + text
                continue
            calls = message.setdefault("tool_calls", [])
            if kind is PartKind.CALL:
                calls.append(self._begin_call(index, name=text))
                continue
            if not calls:  # these arguments go on with a call of an earlier chunk
                calls.append(self._call_position(index) | {"function": {"arguments": ""}})
            calls[-1]["function"]["arguments"] += text
        return message

    def _begin_call(self, index: int, name: str) -> dict[str, Any]:
        assert self._tool_format
        self._num_calls[index] += 1
        return self._call_position(index) | {
            "id": self._tool_format.new_call_id(),
            "type": "function",
            "function": {"name": name, "arguments": ""},
        }

    def _call_position(self, index: int) -> dict[str, Any]:
        """Only a stream says which call an entry belongs to."""
        return {"index": self._num_calls[index] - 1} if self._body.stream else {}

    def _describe_logprob(self, token: int, logprob: Logprob) -> dict[str, Any]:
        top = map(self._describe_token, logprob.top_tokens, logprob.top_logprobs)
        return self._describe_token(token, logprob.logprob) | {"top_logprobs": list(top)}

    def _describe_token(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._tokenizer.spelling(token),
            "logprob": logprob,
            "bytes": list(self._tokenizer.piece(token)),
        }
