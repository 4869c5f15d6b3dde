"""What a chat template can show. Many drop what they do not know without a word, so each is tried on samples."""

import contextlib
import functools
import itertools
import json
import operator
from dataclasses import dataclass
from typing import Any

from pdspec.core.errors import RequestError
from pdspec.text.tokenizer import Tokenizer

SHORT_ID_LENGTH = 9
# Templates name their switch for thinking in either way.
THINKING_SWITCHES = ("enable_thinking", "thinking")

_TOOL_NAME = "sample_tool"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "A value"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": _TOOL_NAME, "description": "A tool", "parameters": _PARAMETERS}}]


@dataclass(frozen=True, slots=True)
class Traits:
    tools: bool
    calls: bool
    encoded_arguments: bool  # it takes them only as a string of JSON
    parallel_calls: bool  # several in one turn
    text_arguments: bool  # those that are not a JSON object
    any_call_id: bool  # otherwise an id has nine letters and digits
    results: bool
    system: bool
    later_system: bool  # one that is not the first turn


@functools.lru_cache(maxsize=16)
def traits_of(tokenizer: Tokenizer, writes_calls: bool) -> Traits:
    """A template that lists no tools is tried on calls only if it `writes_calls` in the format that will be read."""

    def shows(messages: list[dict[str, Any]], *texts: str, tools: Any = None) -> bool:
        try:
            prompt = tokenizer.render(messages, tools=tools)
        except RequestError:
            return False
        return all(text in prompt for text in texts)

    def shows_calls(*arguments: Any, id_length: int = SHORT_ID_LENGTH, text: str = "ARGUMENT") -> bool:
        return shows(_tool_use(arguments, id_length), text, tools=_TOOLS)

    system = _turn("system", "INSTRUCTION")
    question = _turn("user", "QUESTION")
    exchange = [question, _turn("assistant", "ANSWER")]
    follow_up = _turn("user", "FOLLOW-UP")
    # A template that shows only some turns means to.
    is_selective = not shows([*exchange, follow_up], "QUESTION", "ANSWER", "FOLLOW-UP")
    has_system = shows([system, question], "INSTRUCTION")
    # Some show only the last system turn, so that a later one would replace the first.
    first_system = [_turn("system", "OPENING")] if has_system else []
    system_texts = [turn["content"] for turn in (*first_system, system)]
    tools = shows([question], _TOOL_NAME, tools=_TOOLS)
    knows_calls = tools or writes_calls
    argument: Any = {"x": "ARGUMENT"}
    first_argument: Any = {"x": "first"}
    calls = knows_calls and shows_calls(argument)
    encoded = writes_calls and not calls and shows_calls(json.dumps(argument))
    if encoded:
        argument = json.dumps(argument)
        first_argument = json.dumps(first_argument)
        # Some of these write only the first turn with calls correctly.
        first_round = _tool_use((first_argument,), SHORT_ID_LENGTH)
        second_round = _tool_use((argument,), SHORT_ID_LENGTH, remark="REMARK")
        calls = shows([*first_round, *second_round], "REMARK", tools=_TOOLS)
    return Traits(
        tools=tools,
        calls=calls,
        encoded_arguments=calls and encoded,
        parallel_calls=not calls or shows_calls(first_argument, argument),
        text_arguments=not calls or shows_calls("ARGUMENT"),
        any_call_id=not calls or shows_calls(argument, id_length=30),
        results=knows_calls and shows_calls(argument, text="RESULT"),
        system=is_selective or has_system,
        later_system=is_selective or shows([*first_system, *exchange, system, follow_up], *system_texts),
    )


@functools.lru_cache(maxsize=16)
def generation_prompt_len(tokenizer: Tokenizer) -> int:
    """The most tokens with which the template opens a response, whether or not that begins with a thought."""
    messages = [_turn("user", "QUESTION")]
    longest = 0
    for variables in ({}, dict.fromkeys(THINKING_SWITCHES, True), dict.fromkeys(THINKING_SWITCHES, False)):
        with contextlib.suppress(RequestError):  # there may be no template
            history = tokenizer.render(messages, add_generation_prompt=False, **variables)
            prompt = tokenizer.render(messages, **variables)
            shared = sum(itertools.takewhile(bool, map(operator.eq, history, prompt)))
            opening = prompt[shared:]
            longest = max(longest, len(tokenizer.encode(opening, add_special_tokens=False)))
    return longest


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _tool_use(arguments: tuple[Any, ...], id_length: int, remark: str = "") -> list[dict[str, Any]]:
    calls = []
    results = []
    for index, each in enumerate(arguments):
        id = str(index) * id_length
        calls.append({"id": id, "type": "function", "function": {"name": _TOOL_NAME, "arguments": each}})
        results.append(_turn("tool", "RESULT") | {"tool_call_id": id, "name": _TOOL_NAME})
    return [_turn("user", "QUESTION"), _turn("assistant", remark) | {"tool_calls": calls}, *results]
