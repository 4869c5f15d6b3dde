"""What OpenAI's chat and completions routes share."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

from fastapi import Response
from pydantic import Field

from pdspec.api import grammars
from pdspec.api.fields import Body, Count, JsonObject, Name, RequestFields, SamplingFields, Seed
from pdspec.api.generation import Model
from pdspec.api.live_request import Reply
from pdspec.api.responses import StreamResponse, WholeResponse
from pdspec.core.errors import RequestError


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    definition: JsonObject = Field(default={}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def grammar(self) -> tuple[str, str] | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and not self.json_schema:
            raise RequestError("response_format.json_schema", "is needed where the type is json_schema")
        schema = self.json_schema.definition if self.json_schema and self.type == "json_schema" else {"type": "object"}
        return "response_format", grammars.from_schema(schema, "response_format")


class Options(SamplingFields, RequestFields):
    model: Name | None = None  # a server has one model, so any name is taken to mean it
    max_tokens: Count | None = None
    seed: Seed | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    rid: Name | None = None


class Writer(ABC):
    """A whole choice is built as one chunk that holds everything, so the two forms cannot differ."""

    kinds: tuple[str, str, str]  # the id's prefix; the object of a whole reply; that of a chunk

    def __init__(self, model: Model, body: Options, reply: Reply) -> None:
        self._codec, self._body, self._reply = model.codec, body, reply
        id = body.rid or f"{self.kinds[0]}-{reply.id}"
        self._head = {"id": id, "created": int(time.time()), "model": model.info.model_name}
        reply.names = [id] * len(reply.transcripts)

    def respond(self) -> Response:
        return (
            StreamResponse(self._reply, self._chunks())
            if self._body.stream
            else WholeResponse(self._reply, self._whole)
        )

    @abstractmethod
    def _news(self, index: int) -> dict[str, Any] | None:
        """What a choice has gained since the last call, if that is worth a chunk."""

    def _opening(self, index: int) -> dict[str, Any] | None:
        """A chunk to send before a choice's first."""
        return None

    def _whole(self) -> dict[str, Any]:
        choices = map(self._news, range(len(self._reply.transcripts)))
        return self._head | {
            "object": self.kinds[1],
            "choices": choices,
            "usage": self._usage(),
            "pdspec": self._reports(),
        }

    async def _chunks(self) -> AsyncIterator[dict[str, Any]]:
        head, options = self._head | {"object": self.kinds[2]}, self._body.stream_options
        async for index in self._reply.changes():
            for choice in filter(None, (self._opening(index), self._news(index))):
                chunk = head | {"choices": [choice]}
                if options.include_usage:
                    chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                if choice["finish_reason"]:
                    chunk["pdspec"] = [{"index": index} | self._reply.report(index, self._body.return_step_lengths)]
                yield chunk
        if options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _reports(self) -> Iterator[dict[str, Any]]:
        for index in range(len(self._reply.transcripts)):
            yield {"index": index} | self._reply.report(index, self._body.return_step_lengths)

    def _usage(self) -> dict[str, Any]:
        reply = self._reply
        return {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        }
