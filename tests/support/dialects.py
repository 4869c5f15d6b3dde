"""The three chat dialects behind one interface. All that a server sends is checked against the makers' SDK types."""

import json
from typing import NamedTuple

import anthropic.types
import jiter
import openai.types.chat
import openai.types.responses
import pydantic


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list  # of a name and its arguments as JSON
    finish: str  # in chat's words


def tool(name, properties=None, **extra):
    parameters = {"type": "object", "properties": properties or {}, "additionalProperties": False}
    return {"name": name, "parameters": parameters | {"required": list(properties or ())}} | extra


class Chat:
    path = "/v1/chat/completions"
    turns_field = "messages"

    def body(self, question="Hi", tools=(), system=None, schema=None, thinking=False, limit=None, required=False):
        messages = [{"role": "system", "content": system}] if system else []
        return {
            "messages": [*messages, {"role": "user", "content": question}],
            "tools": [{"type": "function", "function": each} for each in tools],
            "tool_choice": "required" if required else None,
            "parallel_tool_calls": False if required else None,
            "response_format": schema and {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}},
            "reasoning_effort": "low" if thinking else None,
            "max_tokens": limit,
        }

    def read(self, response):
        openai.types.chat.ChatCompletion.model_validate(response)
        (choice,) = response["choices"]
        message = choice["message"]
        calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", ())]
        return Reply(message.get("reasoning_content", ""), message["content"] or "", calls, choice["finish_reason"])

    def assemble(self, events):
        reasoning = content = ""
        calls = []
        for event in events:
            openai.types.chat.ChatCompletionChunk.model_validate(event)
            (choice,) = event["choices"]
            reasoning += choice["delta"].get("reasoning_content", "")
            content += choice["delta"].get("content", "")
            for call in choice["delta"].get("tool_calls", ()):
                if "id" in call:
                    calls.append([call["function"]["name"], ""])
                calls[call["index"]][1] += call["function"]["arguments"]
        return Reply(reasoning, content, calls, choice["finish_reason"])

    def answer(self, response, result):
        """What the history gains from a response with one call, and its result."""
        message = response["choices"][0]["message"]
        return [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}]

    def prompt_tokens(self, response):
        """All of them, and the cached ones."""
        return response["usage"]["prompt_tokens"], response["usage"]["prompt_tokens_details"]["cached_tokens"]


class Responses:
    path = "/v1/responses"
    turns_field = "input"
    event_type = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)

    def body(self, question="Hi", tools=(), system=None, schema=None, thinking=False, limit=None, required=False):
        return {
            "instructions": system,
            "input": [{"role": "user", "content": [{"type": "input_text", "text": question}]}],
            "tools": [{"type": "function"} | each for each in tools],
            "tool_choice": "required" if required else None,
            "parallel_tool_calls": False if required else None,
            "text": schema and {"format": {"type": "json_schema", "name": "x", "schema": schema, "strict": True}},
            "reasoning": {"effort": "low"} if thinking else None,
            "max_output_tokens": limit,
        }

    def read(self, response):
        openai.types.responses.Response.model_validate(response)
        texts = {"reasoning": "", "message": ""}
        calls = []
        for item in response["output"]:
            if item["type"] in texts:
                texts[item["type"]] += _text_of(item)
            else:
                calls.append([item["name"], _text_of(item)])
        finish = {"incomplete": "length", "completed": "tool_calls" if calls else "stop"}[response["status"]]
        return Reply(*texts.values(), calls, finish)

    def assemble(self, events):
        """Holds the events to their order, and each summary to the deltas before it."""
        for number, event in enumerate(events):
            self.event_type.validate_python(event)
            assert event["sequence_number"] == number
        created, in_progress, *middle, last = events
        assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
        assert created["response"]["output"] == []
        assert last["type"] == f"response.{last['response']['status']}"
        for index, item in enumerate(last["response"]["output"]):
            own = [event for event in middle if event["output_index"] == index]
            assert middle[: len(own)] == own
            middle = middle[len(own) :]
            added, *inner, done = own
            assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
            assert (added["item"]["id"], _text_of(added["item"]), done["item"]) == (item["id"], "", item)
            assert {event["item_id"] for event in inner} == {item["id"]}
            if "content" in item:
                opening, *inner, closing = inner
                assert (opening["type"], opening["part"]["text"]) == ("response.content_part.added", "")
                assert (closing["type"], [closing["part"]]) == ("response.content_part.done", item["content"])
            *deltas, summary = inner
            assert {delta["type"] for delta in deltas} <= {summary["type"].replace(".done", ".delta")}
            assert "".join(delta["delta"] for delta in deltas) == _text_of(summary) == _text_of(item)
        assert not middle
        return self.read(last["response"])

    def answer(self, response, result):
        call_id = response["output"][-1]["call_id"]
        return [*response["output"], {"type": "function_call_output", "call_id": call_id, "output": result}]

    def prompt_tokens(self, response):
        return response["usage"]["input_tokens"], response["usage"]["input_tokens_details"]["cached_tokens"]


def _text_of(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    (text,) = (item[field] for field in ("text", "arguments", "input") if field in item)
    return text


class Messages:
    path = "/v1/messages"
    turns_field = "messages"
    event_type = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)

    def body(self, question="Hi", tools=(), system=None, schema=None, thinking=False, limit=None, required=False):
        return {
            "system": system and [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}],
            "messages": [{"role": "user", "content": question}],
            "tools": [each | {"input_schema": each.get("parameters"), "parameters": None} for each in tools],
            "tool_choice": {"type": "any", "disable_parallel_tool_use": True} if required else None,
            "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
            "thinking": {"type": "adaptive"} if thinking else None,
            "max_tokens": limit,
        }

    def read(self, response):
        anthropic.types.Message.model_validate(response)
        blocks = response["content"]
        calls = [[block["name"], json.dumps(block["input"], ensure_ascii=False)] for block in blocks if "id" in block]
        reasoning = "".join(block.get("thinking", "") for block in blocks)
        content = "".join(block.get("text", "") for block in blocks)
        finishes = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls"}
        return Reply(reasoning, content, calls, finishes.get(response["stop_reason"], "length"))

    def assemble(self, events):
        return self.read(self.accumulate(events))

    def accumulate(self, events):
        for event in events:
            self.event_type.validate_python(event)
        start, *middle, delta, stop = events
        assert [start["type"], delta["type"], stop["type"]] == ["message_start", "message_delta", "message_stop"]
        blocks = start["message"]["content"]
        assert blocks == []
        while middle:
            own = [event for event in middle if event["index"] == len(blocks)]
            assert middle[: len(own)] == own
            middle = middle[len(own) :]
            opening, *deltas, closing = own
            assert (opening["type"], closing["type"]) == ("content_block_start", "content_block_stop")
            block = opening["content_block"] | {"partial_json": ""}
            for each in deltas:
                (field,) = each["delta"].keys() - {"type"}
                block[field] += each["delta"][field]
            if arguments := block.pop("partial_json"):
                block["input"] = _partial_object(arguments)
            blocks.append(block)
        return start["message"] | delta["delta"] | {"usage": delta["usage"]}

    def answer(self, response, result):
        block = {"type": "tool_result", "tool_use_id": response["content"][-1]["id"], "content": result}
        return [{"role": "assistant", "content": response["content"]}, {"role": "user", "content": [block]}]

    def prompt_tokens(self, response):
        cached = response["usage"]["cache_read_input_tokens"]
        return response["usage"]["input_tokens"] + cached, cached


def _partial_object(arguments):
    """As Anthropic's SDK reads it."""
    try:
        value = jiter.from_json(arguments.encode(), partial_mode=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


CHAT = Chat()
RESPONSES = Responses()
MESSAGES = Messages()
DIALECTS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}
