"""Renders a conversation with the model's chat template."""

import contextlib
import json
from dataclasses import replace
from typing import Any

from pdspec.core.errors import RequestError
from pdspec.text import history, images
from pdspec.text.conversation import Conversation, Tool, Turn
from pdspec.text.template_traits import THINKING_SWITCHES, Traits, traits_of
from pdspec.text.tokenizer import Tokenizer
from pdspec.text.tools.base import ToolFormat

# Marks the end of a turn that is to be continued. A template may trim the white space that would otherwise end it.
_CUT = "PDSPEC_CONTINUES_HERE"


def render(conversation: Conversation, tokenizer: Tokenizer, tool_format: ToolFormat) -> str:
    turns = conversation.turns
    if conversation.continue_final_turn:
        final = turns[-1]
        if final.role != "assistant" or final.calls:
            problem = "to be continued, the last turn must be the assistant's, with no tool call"
            raise RequestError(conversation.field, problem)
        turns = [*turns[:-1], replace(final, content=final.content + _CUT)]
    try:
        text = _render_somehow(turns, conversation, tokenizer, tool_format)
        text.encode()
    except RequestError as error:
        raise RequestError(conversation.field, error.problem) from None
    except RecursionError:
        raise RequestError(conversation.field, "hold a tool call that is nested too deeply") from None
    except UnicodeEncodeError:
        # It can come from an escape inside a tool call's arguments.
        raise RequestError(conversation.field, "hold a lone surrogate, which is not valid text") from None
    if not conversation.continue_final_turn:
        return text
    text, found, _ = text.rpartition(_CUT)
    if not found:
        raise RequestError(conversation.field, "the chat template leaves out the turn that is to be continued")
    return text


def _render_somehow(
    turns: list[Turn], conversation: Conversation, tokenizer: Tokenizer, tool_format: ToolFormat
) -> str:
    """As given, if the template takes that; or else in strict order; or else with tools and calls as plain text."""
    variables = _variables(conversation)
    tools = conversation.tools if conversation.tool_choice.mode != "none" else []

    def attempt(traits: Traits, strict: bool) -> str:
        shown = turns
        own_variables = variables
        if tools and traits.tools:
            own_variables = {"tools": [_describe_tool(tool, strict) for tool in tools]} | variables
        elif tools:
            shown = _with_tools_as_text(turns, tools, tool_format)
        shown = history.fit(shown, traits, tool_format)
        if strict:
            shown = history.alternate(shown)
        messages = [_describe_turn(turn, tool_format.thought_key) for turn in shown]
        if tokenizer.image_placeholder:
            return _render_with_images(messages, own_variables, len(conversation.images), tokenizer)
        return tokenizer.render(messages, **own_variables)

    traits = traits_of(tokenizer, tool_format.is_written_by(tokenizer.template_source))
    try:
        return attempt(traits, strict=False)
    except RequestError:
        for fewer in (traits, replace(traits, tools=False, calls=False, results=False, later_system=False)):
            with contextlib.suppress(RequestError):
                return attempt(fewer, strict=True)
        raise


def _render_with_images(
    messages: list[dict[str, Any]], variables: dict[str, Any], num_images: int, tokenizer: Tokenizer
) -> str:
    placeholder = tokenizer.image_placeholder
    messages, variables = images.as_plain_text([messages, variables], placeholder)
    text = tokenizer.render(messages, **variables)
    if (shown := text.count(placeholder)) != num_images:
        raise RequestError("messages", f"have {num_images} images, and the chat template shows {shown}")
    return text


def _variables(conversation: Conversation) -> dict[str, Any]:
    thinking = conversation.thinking
    variables = dict(conversation.template_variables)
    if thinking.effort:
        variables.setdefault("reasoning_effort", thinking.effort)
    if thinking.enabled is not None:
        variables |= dict.fromkeys(THINKING_SWITCHES, thinking.enabled)
    if conversation.continue_final_turn:
        variables["add_generation_prompt"] = False
    return variables


def _describe_turn(turn: Turn, thought_key: str) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": images.for_template(turn.content)}
    optional = {"name": turn.name, thought_key: turn.reasoning, "tool_call_id": turn.call_id}
    message |= {key: value for key, value in optional.items() if value is not None}
    if turn.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.calls
        ]
    return message


def _describe_tool(tool: Tool, complete: bool = False) -> dict[str, Any]:
    """Some templates need a tool to be `complete`, with every key."""
    function: dict[str, Any] = {"name": tool.name}
    if complete:
        function["description"] = ""
        function["parameters"] = {"type": "object", "properties": {}}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = function.get("parameters", {}) | tool.parameters
    return {"type": "function", "function": function}


def _with_tools_as_text(turns: list[Turn], tools: list[Tool], tool_format: ToolFormat) -> list[Turn]:
    listing = "\n".join(json.dumps(_describe_tool(tool)["function"], ensure_ascii=False) for tool in tools)
    example = tool_format.write_call("the_name", {"a_parameter": "its value"})
    system = f"You can use these tools:\n{listing}\n\nTo use one, write:\n{example}"
    if turns[0].role == "system":
        return [Turn("system", f"{turns[0].content}\n\n{system}"), *turns[1:]]
    return [Turn("system", system), *turns]
