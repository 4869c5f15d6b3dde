"""OpenAI's /v1/chat/completions."""

from typing import Any

from fastapi import APIRouter, Request, Response

from pdspec.api.conversation import start_conversation
from pdspec.api.encoding import lazy_if_long
from pdspec.api.frontend import Frontend
from pdspec.api.live_request import LiveRequest
from pdspec.api.openai.chat_body import ChatBody
from pdspec.api.openai.writer import Writer
from pdspec.api.origin import Origin, origin_of
from pdspec.api.parsing import documented, parse
from pdspec.core.request import Logprob
from pdspec.text.parts import Part, PartKind

_TEXT_FIELDS = {PartKind.CONTENT: "content", PartKind.REASONING: "reasoning_content"}


def chat_routes(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
    async def chat(request: Request) -> Response:
        body = await parse(request, ChatBody)
        writer = await start_chat(frontend, body, origin_of(request, body.user, body.rid))
        return writer.respond()

    return router


async def start_chat(frontend: Frontend, body: ChatBody, origin: Origin) -> "ChatWriter":
    return ChatWriter(body, await start_conversation(frontend, body, origin))


class ChatWriter(Writer):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, live: LiveRequest) -> None:
        super().__init__(body, live)
        self._wants_logprobs = body.logprobs
        self._wants_each_token = body.logprobs or body.return_token_ids
        self._message_field = "delta" if body.stream else "message"
        self._num_calls = [0] * len(live.detokenizers)

    def _first_fields(self) -> dict[str, Any]:
        if not self._body.return_token_ids:
            return {}
        return {"prompt_token_ids": self.live.detokenizers[0].request.tokens}

    def _opening(self, index: int) -> dict[str, Any] | None:
        # The role comes alone: OpenAI's client counts any logprobs or calls in a choice's first chunk twice.
        if index in self._tokens_sent:
            return None
        self._tokens_sent[index] = 0
        delta = {"role": "assistant", "content": ""}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _delta(self, index: int) -> dict[str, Any] | None:
        detokenizer = self.live.detokenizers[index]
        finish = detokenizer.finish
        message = self._message(index, detokenizer.take_parts())
        if index not in self._tokens_sent:
            default_content = None if "tool_calls" in message else ""
            message = {"role": "assistant", "content": default_content} | message
        elif not (message or finish or self._wants_each_token):
            return None

        reason = finish.reason if finish else None
        if reason == "stop" and self._num_calls[index]:
            reason = "tool_calls"
        choice = {
            "index": index,
            self._message_field: message or {"content": ""},
            "logprobs": None,
            "finish_reason": reason,
        }
        if self._wants_each_token:
            new = self._new_tokens(index)
            if self._wants_logprobs:
                tokens = detokenizer.tokens[new]
                entries = map(self._describe_logprob, tokens, detokenizer.token_logprobs[new])
                choice["logprobs"] = {"content": lazy_if_long(entries, len(tokens))}
            if self._body.return_token_ids:
                choice["token_ids"] = detokenizer.tokens[new]
        return choice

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
        self._num_calls[index] += 1
        return self._call_position(index) | {
            "id": self.live.detokenizers[index].new_call_id(name),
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
