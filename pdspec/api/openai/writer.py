"""The envelope of OpenAI's responses, streamed or not."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response

from pdspec.api.live_request import LiveRequest
from pdspec.api.openai.fields import OpenAiFields
from pdspec.api.responses import JsonResponse, StreamResponse


class Writer(ABC):
    """A choice that is not streamed is built as one chunk that holds everything, so the two forms cannot differ."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, body: OpenAiFields, live: LiveRequest) -> None:
        self._body = body
        self.live = live
        self._tokenizer = live.model.tokenizer
        self._tokens_sent: dict[int, int] = {}  # for each choice that has had a chunk
        id = body.rid or f"{self.id_prefix}-{live.id}"
        self._head = {"id": id, "created": int(time.time()), "model": live.model.name}
        live.choice_ids = [id] * len(live.detokenizers)

    def respond(self) -> Response:
        if self._body.stream:
            return StreamResponse(self.live, self._chunks())
        return JsonResponse(self.live, self.full_body)

    @abstractmethod
    def _delta(self, index: int) -> dict[str, Any] | None:
        """What a choice has gained since the last call, if that is worth a chunk."""

    async def _prepare(self) -> None:
        """Any slow work that `_delta` needs."""
        return

    def _opening(self, index: int) -> dict[str, Any] | None:
        """A chunk to send before a choice's first."""
        return None

    def _first_fields(self) -> dict[str, Any]:
        """Those that a stream has only in its first chunk."""
        return {}

    def _new_tokens(self, index: int) -> slice:
        """Those of a choice since the last call."""
        sent = self._tokens_sent.get(index, 0)
        self._tokens_sent[index] = len(self.live.detokenizers[index].tokens)
        return slice(sent, None)

    async def full_body(self) -> dict[str, Any]:
        await self._prepare()
        indices = range(len(self.live.detokenizers))
        return (
            self._head
            | self._first_fields()
            | {
                "object": self.response_object,
                "choices": map(self._delta, indices),
                "usage": self._usage(),
                "pdspec": map(self._report, indices),
            }
        )

    async def _chunks(self) -> AsyncIterator[dict[str, Any]]:
        await self._prepare()
        head = self._head | {"object": self.chunk_object}
        options = self._body.stream_options
        first_fields = self._first_fields()
        async for index in self.live.changes():
            for choice in (self._opening(index), self._delta(index)):
                if not choice:
                    continue
                chunk = head | {"choices": [choice]}
                if first_fields:
                    chunk |= first_fields
                    first_fields = {}
                if options.include_usage:
                    chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                if choice["finish_reason"]:
                    chunk["pdspec"] = [self._report(index)]
                yield chunk
        if options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _report(self, index: int) -> dict[str, Any]:
        return {"index": index} | self.live.report(index, self._body.return_step_lengths)

    def _usage(self) -> dict[str, Any]:
        live = self.live
        return {
            "prompt_tokens": live.prompt_tokens,
            "completion_tokens": live.completion_tokens,
            "total_tokens": live.prompt_tokens + live.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": live.cached_tokens},
        }
