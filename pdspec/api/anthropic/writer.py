"""A message, and the events that build it."""

import json
from typing import Any

import pydantic_core

from pdspec.api.anthropic.body import MessagesBody
from pdspec.api.anthropic.errors import error_fields
from pdspec.api.blocks import Block, BlockWriter
from pdspec.api.encoding import encode
from pdspec.api.errors import Failure
from pdspec.api.live_request import LiveRequest
from pdspec.text.parts import PartKind

# Nothing checks it, but clients leave a thought with no signature out of the history.
_SIGNATURE = "unsigned"
_DELTAS = {
    PartKind.CONTENT: '"type":"text_delta","text"',
    PartKind.REASONING: '"type":"thinking_delta","thinking"',
    PartKind.CALL: '"type":"input_json_delta","partial_json"',
}


class MessageWriter(BlockWriter):
    def __init__(self, body: MessagesBody, live: LiveRequest) -> None:
        super().__init__(body, live, f"msg_{live.id}")
        self._max_tokens = body.max_tokens
        self._omits_thought = bool(body.thinking and body.thinking.display == "omitted")
        self._delta_fields = ""  # of the block that is open; empty if its text is not sent

    def _begin(self) -> None:
        self._send("message_start", message=self._message())

    def _open(self, block: Block) -> None:
        content = self._content(block)
        self._delta_fields = f'"index":{block.index},"delta":{{{_DELTAS[block.kind]}'
        if block.kind is PartKind.REASONING:
            content["signature"] = ""
            if self._omits_thought:
                self._delta_fields = ""
        self._send("content_block_start", index=block.index, content_block=content)

    def _extend(self, block: Block, text: str) -> None:
        if self._delta_fields:
            self._send_encoded("content_block_delta", f"{self._delta_fields}:{encode(text)}}}")

    def _close(self, block: Block, cut_short: bool) -> None:
        if block.kind is PartKind.REASONING:
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self._send("content_block_delta", index=block.index, delta=delta)
        self._send("content_block_stop", index=block.index)

    def _end(self) -> None:
        self._send("message_delta", delta=self._stop(), usage=self._usage(), **self._extras())
        self._send("message_stop")

    def _fail(self, failure: Failure) -> None:
        self._send("error", error=error_fields(failure))

    def _result(self) -> dict[str, Any]:
        return self._message() | self._stop() | self._extras()

    def _message(self) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.live.model.name,
            "content": [self._content(block) for block in self._blocks],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _content(self, block: Block) -> dict[str, Any]:
        if block.kind is PartKind.CALL:
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}
        if block.kind is PartKind.REASONING:
            thought = "" if self._omits_thought else block.text
            return {"type": "thinking", "thinking": thought, "signature": _SIGNATURE}
        return {"type": "text", "text": block.text}

    def _stop(self) -> dict[str, Any]:
        finish = self._detokenizer.finish
        assert finish
        sequence = finish.matched if isinstance(finish.matched, str) else None
        if finish.reason == "length" and self.live.completion_tokens != self._max_tokens:
            reason = "model_context_window_exceeded"
        elif finish.reason != "stop":  # this API has no reason for an abort, and this one says that it was cut short
            reason = "max_tokens"
        elif any(block.kind is PartKind.CALL for block in self._blocks):
            reason = "tool_use"
            sequence = None
        else:
            reason = "stop_sequence" if sequence else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> dict[str, Any]:
        """In this API, the input tokens are those that were not cached."""
        live = self.live
        return {
            "input_tokens": live.prompt_tokens - live.cached_tokens,
            "cache_read_input_tokens": live.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": live.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._detokenizer.num_reasoning_tokens},
        }


def _input(arguments: str) -> dict[str, Any]:
    """It must be an object. Of arguments that were cut short, it has what the SDKs make of the same stream."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial=True, allow_inf_nan=False)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
