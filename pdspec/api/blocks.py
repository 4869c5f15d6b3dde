"""Writes a response as a run of blocks, each a thought, a text or a call, with typed events for a stream."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from fastapi import Response

from pdspec.api.conversation import ConversationFields
from pdspec.api.encoding import encode
from pdspec.api.errors import Failure
from pdspec.api.live_request import LiveRequest
from pdspec.api.responses import JsonResponse, StreamResponse
from pdspec.text.parts import PartKind


@dataclass(slots=True)
class Block:
    kind: PartKind  # never ARGUMENTS, which are a call's text
    index: int
    name: str = ""  # of a call's tool
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """A response that is not streamed goes through the same steps, so the two forms cannot differ."""

    def __init__(self, body: ConversationFields, live: LiveRequest, id: str) -> None:
        self.live = live
        self._fields = body
        self._id = body.rid or id
        self._blocks: list[Block] = []
        self._frames: list[str] = []  # not yet sent
        (self._detokenizer,) = live.detokenizers
        live.choice_ids = [self._id]

    def respond(self) -> Response:
        if self._fields.stream:
            return StreamResponse(self.live, self._events(), self._ending)
        return JsonResponse(self.live, self.full_body)

    def full_body(self) -> dict[str, Any]:
        self._advance()
        return self._result()

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _open(self, block: Block) -> None: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _close(self, block: Block, cut_short: bool) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...

    @abstractmethod
    def _fail(self, failure: Failure) -> None: ...

    @abstractmethod
    def _result(self) -> dict[str, Any]:
        """The complete response."""

    def _send(self, kind: str, **fields: Any) -> None:
        self._send_encoded(kind, encode(fields)[1:-1])

    def _send_encoded(self, kind: str, fields: str) -> None:
        """`fields` are those of a JSON object, without its braces. A delta is quicker to write in this way."""
        comma = "," if fields else ""
        self._frames.append(f'event: {kind}\ndata: {{"type":"{kind}"{comma}{fields}}}\n\n')

    def _extras(self) -> dict[str, Any]:
        """The fields that pdspec adds to a complete response."""
        extras: dict[str, Any] = {"pdspec": [{"index": 0} | self.live.report(0, self._fields.return_step_lengths)]}
        if self._fields.return_token_ids:
            extras["prompt_token_ids"] = self._detokenizer.request.tokens
            extras["token_ids"] = self._detokenizer.tokens
        return extras

    async def _events(self) -> AsyncIterator[bytes]:
        self._begin()
        async for _ in self.live.changes():
            self._advance()
            if self._frames:
                yield self._take_frames()

    def _ending(self, failure: Failure | None) -> bytes:
        if failure:
            self._fail(failure)
        else:
            self._end()
        return self._take_frames()

    def _take_frames(self) -> bytes:
        frames = "".join(self._frames).encode()
        self._frames.clear()
        return frames

    def _advance(self) -> None:
        blocks = self._blocks
        for kind, text in self._detokenizer.take_parts():
            if kind is PartKind.CALL:
                self._start_block(Block(kind, len(blocks), text, self._detokenizer.new_call_id(text)))
                continue
            if kind is not PartKind.ARGUMENTS and not (blocks and blocks[-1].kind is kind):
                self._start_block(Block(kind, len(blocks)))
            blocks[-1].pieces.append(text)
            self._extend(blocks[-1], text)
        if finish := self._detokenizer.finish:
            if not blocks:  # clients expect at least one
                self._start_block(Block(PartKind.CONTENT, 0))
            self._close(blocks[-1], cut_short=finish.reason != "stop")

    def _start_block(self, block: Block) -> None:
        if self._blocks:
            self._close(self._blocks[-1], cut_short=False)
        self._blocks.append(block)
        self._open(block)
