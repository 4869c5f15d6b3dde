"""gpt-oss: a call is a message to `functions.name`. `text/channels.py` shows a whole response, and reads it."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pdspec.core.errors import RequestError
from pdspec.text.channels import CALL, CHANNEL, CONSTRAIN, FUNCTIONS, MESSAGE, RETURN
from pdspec.text.conversation import Conversation, Thinking, Tool, Turn
from pdspec.text.history import result_as_text
from pdspec.text.thoughts import THINK
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.rules import Rules

# The model knows three. Each of the others that the dialects have becomes the nearest.
_EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


class GptOss(ToolFormat):
    name = "gpt-oss"
    aliases = ("openai",)
    opener = CHANNEL
    channels = True
    stop_markers = (CALL, RETURN)
    thought_key = "thinking"
    template_sign = f"{CHANNEL}final"
    priority = 3

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """One call with all its header, as the model writes it or as the chat template does."""
        channel = f'{rules.marker(CHANNEL)} "commentary"'
        json_type = f'(" "? {rules.marker(CONSTRAIN)} "json" | " " "json")?'
        calls = []
        for tool in tools:
            recipient = f'" " {rules.literal(f"to={FUNCTIONS}{tool.name}")}'
            header = f"({channel} {recipient} | {recipient} {channel}) {json_type}"
            calls.append(f"{header} {rules.marker(MESSAGE)} {rules.json_arguments(tool)}")
        return rules.one_of(calls)

    def write_call(self, name: str, arguments: Any) -> str:
        header = f"{CHANNEL}commentary to={FUNCTIONS}{name} {CONSTRAIN}json"
        return f"{header}{MESSAGE}{json.dumps(arguments, ensure_ascii=False)}"

    def adapt(self, conversation: Conversation) -> Conversation:
        turns = [_with_one_thought(turn) if turn.role == "assistant" else turn for turn in conversation.turns]
        return replace(
            conversation,
            turns=list(_with_results_in_order(turns)),
            tools=list(map(_describable, conversation.tools)),
            thinking=_with_known_effort(conversation.thinking),
        )


def _with_known_effort(thinking: Thinking) -> Thinking:
    if not thinking.effort:
        return thinking
    if thinking.effort not in _EFFORTS:
        raise RequestError("reasoning_effort", f"is {thinking.effort}, but this model takes {', '.join(_EFFORTS)}")
    return replace(thinking, effort=_EFFORTS[thinking.effort])


def _with_one_thought(turn: Turn) -> Turn:
    """A thought may have been left in the content. Before a call, the template takes a thought or content, not both."""
    thought, closer, answer = turn.content.partition(THINK.closer)
    if closer and thought.startswith(THINK.opener) and not turn.reasoning:
        turn = replace(turn, reasoning=thought.removeprefix(THINK.opener), content=answer)
    if turn.calls and turn.content and turn.reasoning:
        return replace(turn, reasoning=f"{turn.reasoning}\n\n{turn.content}", content="")
    return turn


def _with_results_in_order(turns: list[Turn]) -> Iterator[Turn]:
    """The template takes a result to be that of the latest call, and refuses one that has none."""
    places: dict[str | None, int] = {}  # of each of the latest calls, by its id
    for are_results, run in itertools.groupby(turns, key=lambda turn: turn.role == "tool"):
        if not are_results:
            for turn in run:
                if turn.role == "assistant":
                    places = {call.id: place for place, call in enumerate(turn.calls)}
                yield turn
        elif places:
            yield from sorted(run, key=lambda turn: places.get(turn.call_id, len(places)))
        else:
            yield from map(result_as_text, run)


def _describable(tool: Tool) -> Tool:
    """The template adds a tool's description, and the default of a choice, to a string. So each must be one."""
    parameters = tool.parameters
    if parameters and isinstance(properties := parameters.get("properties"), dict):
        parameters = parameters | {"properties": {key: _with_text_default(each) for key, each in properties.items()}}
    return replace(tool, description=tool.description or "", parameters=parameters)


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}


FORMAT = GptOss()
