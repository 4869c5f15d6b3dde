"""A response object, and the events that build it."""

import secrets
import time
from typing import Any

from pdspec.api.blocks import Block, BlockWriter
from pdspec.api.encoding import encode
from pdspec.api.errors import Failure, error_body
from pdspec.api.live_request import LiveRequest
from pdspec.api.openai.responses.body import ResponsesBody
from pdspec.api.openai.responses.items import qualified_name
from pdspec.text.parts import PartKind
from pdspec.text.tools.custom_input import InputReader

# For each type of item: the prefix of its id, the stem of its text's events, and the field that holds that text.
_ITEM_TYPES = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}
_STATUSES = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}


class ResponsesWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, live: LiveRequest) -> None:
        super().__init__(body, live, f"resp_{live.id}")
        self._body = body
        self._created_at = int(time.time())
        self._sequence_number = 0
        self._output: list[dict[str, Any]] = []
        # The rest is of the item that is open.
        self._place: dict[str, Any] = {}
        self._delta_event = ""
        self._delta_fields = ""
        self._input_reader: InputReader | None = None

    def _begin(self) -> None:
        response = self._response("in_progress")
        self._send("response.created", response=response)
        self._send("response.in_progress", response=response)

    def _open(self, block: Block) -> None:
        item = self._new_item(block)
        prefix, stem, _ = _ITEM_TYPES[item["type"]]
        item["id"] = f"{prefix}_{secrets.token_hex(12)}"
        item["status"] = "in_progress"
        self._output.append(item)
        self._send("response.output_item.added", output_index=block.index, item=item)

        self._place = {"item_id": item["id"], "output_index": block.index}
        if block.kind is not PartKind.CALL:
            self._place["content_index"] = 0
            self._send("response.content_part.added", **self._place, part=_part(block))
        self._delta_event = f"{stem}.delta"
        self._delta_fields = encode(self._place | _no_logprobs(block))[1:-1]
        self._input_reader = InputReader() if item["type"] == "custom_tool_call" else None

    def _extend(self, block: Block, text: str) -> None:
        if self._input_reader:
            text = self._input_reader.push(text)
        self._send_delta(text)

    def _close(self, block: Block, cut_short: bool) -> None:
        item = self._output[-1]
        _, stem, text_field = _ITEM_TYPES[item["type"]]
        text = block.text
        if self._input_reader:
            self._send_delta(self._input_reader.push("", last=True))
            text = InputReader().push(text, last=True)
        self._send(f"{stem}.done", **self._place, **{text_field: text}, **_no_logprobs(block))
        if block.kind is PartKind.CALL:
            item[text_field] = text
        else:
            item["content"] = [_part(block)]
            self._send("response.content_part.done", **self._place, part=_part(block))
        item["status"] = "incomplete" if cut_short else "completed"
        self._send("response.output_item.done", output_index=block.index, item=item)

    def _end(self) -> None:
        response = self._result()
        is_complete = response["status"] == "completed"
        self._send("response.completed" if is_complete else "response.incomplete", response=response)

    def _fail(self, failure: Failure) -> None:
        code = "rate_limit_exceeded" if failure.status == 429 else "server_error"
        # Some clients look for `error` in any event, and others only for the response's end.
        self._send("error", code=code, message=failure.message, param=failure.field, **error_body(failure))
        error = {"code": code, "message": failure.message}
        self._send("response.failed", response=self._response("failed") | {"error": error})

    def _result(self) -> dict[str, Any]:
        live = self.live
        assert self._detokenizer.finish
        response = self._response(_STATUSES[self._detokenizer.finish.reason])
        if response["status"] == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        response["usage"] = {
            "input_tokens": live.prompt_tokens,
            "input_tokens_details": {"cached_tokens": live.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": live.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._detokenizer.num_reasoning_tokens},
            "total_tokens": live.prompt_tokens + live.completion_tokens,
        }
        return response | self._extras()

    def _response(self, status: str) -> dict[str, Any]:
        body = self._body
        sampling = self._detokenizer.request.sampling
        text_format = body.text.format.model_dump(by_alias=True)
        if text_format["type"] != "json_schema":
            text_format = {"type": text_format["type"]}
        choice = body.tool_choice
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self.live.model.name,
            "status": status,
            "output": self._output,
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": [tool.model_dump(exclude_none=True) for tool in body.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": text_format},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "metadata": body.metadata,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }

    def _new_item(self, block: Block) -> dict[str, Any]:
        if block.kind is PartKind.CONTENT:
            return {"type": "message", "role": "assistant", "content": []}
        if block.kind is PartKind.REASONING:
            return {"type": "reasoning", "summary": [], "content": []}
        for namespace, tool in self._body.each_tool():
            place = {"namespace": namespace.name} if namespace else {}
            if qualified_name(place.get("namespace"), tool.name) == block.name:
                call = {"call_id": block.call_id, "name": tool.name} | place
                if tool.type == "custom":
                    return {"type": "custom_tool_call", "input": ""} | call
                return {"type": "function_call", "arguments": ""} | call
        raise AssertionError("the parser finds only the request's tools")

    def _send_delta(self, text: str) -> None:
        if text:
            self._send_encoded(self._delta_event, f'{self._delta_fields},"delta":{encode(text)}')

    def _send_encoded(self, kind: str, fields: str) -> None:
        super()._send_encoded(kind, f'"sequence_number":{self._sequence_number},{fields}')
        self._sequence_number += 1


def _part(block: Block) -> dict[str, Any]:
    if block.kind is PartKind.REASONING:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _no_logprobs(block: Block) -> dict[str, Any]:
    """The events of a message's text must have the field."""
    return {"logprobs": []} if block.kind is PartKind.CONTENT else {}
