"""Rewrites a history into one that a chat template can show, with none of its text lost.

A new turn changes at most the end of the turn before it. So a longer history keeps the prefix of a shorter one,
and finds it cached.
"""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pdspec.text.conversation import CUSTOM_INPUT, Call, Turn
from pdspec.text.template_traits import SHORT_ID_LENGTH, Traits
from pdspec.text.tools.base import ToolFormat


def fit(turns: list[Turn], traits: Traits, tool_format: ToolFormat) -> list[Turn]:
    """Changes only what the template would drop or refuse."""
    turns = [_with_parsed_calls(turn, traits) if turn.calls else turn for turn in turns]
    if not traits.any_call_id:
        turns = list(_with_short_ids(turns))
    if not traits.parallel_calls:
        turns = list(_one_call_to_a_turn(turns))
    if not traits.calls:
        turns = [_calls_as_text(turn, tool_format) if turn.calls else turn for turn in turns]
    if traits.encoded_arguments:
        turns = [replace(turn, calls=list(map(_encoded, turn.calls))) for turn in turns]
    if not traits.results:
        turns = [result_as_text(turn) if turn.role == "tool" else turn for turn in turns]
    if not (traits.system and traits.later_system):
        turns = _without_later_system(turns, keep_first=traits.system)
    return turns


def alternate(turns: list[Turn]) -> list[Turn]:
    """For a template that wants the user first, then the roles in turn, and each result named."""
    names = {call.id: call.name for turn in turns for call in turn.calls}
    merged: list[Turn] = []
    for turn in turns:
        previous = merged[-1].role if merged else None
        if turn.role == "assistant" and not (turn.content or turn.calls):
            continue
        if turn.role == "tool":
            merged.append(replace(turn, name=turn.name or names.get(turn.call_id or "", "")))
        elif previous == turn.role or (previous, turn.role) == ("tool", "user"):
            merged[-1] = _joined([merged[-1], turn])
        elif turn.role == "assistant" and previous in (None, "system"):
            merged += [Turn("user"), turn]
        else:
            merged.append(turn)
    return merged


def _joined(turns: list[Turn]) -> Turn:
    content = "\n\n".join(turn.content for turn in turns if turn.content)
    return replace(turns[0], content=content, calls=[call for turn in turns for call in turn.calls])


def _with_parsed_calls(turn: Turn, traits: Traits) -> Turn:
    return replace(turn, calls=[replace(call, arguments=_parse(call.arguments, traits)) for call in turn.calls])


def _parse(arguments: str | dict[str, Any], traits: Traits) -> str | dict[str, Any]:
    """Templates expect an object. Other servers send none as an empty string, and some encode it twice."""
    value: Any = arguments
    with contextlib.suppress(ValueError, RecursionError):
        for _ in range(2):
            if isinstance(value, str):
                value = json.loads(value.strip() or "null")
    if isinstance(value, dict):
        return value
    if value is None:
        return {}
    return arguments if traits.text_arguments else {CUSTOM_INPUT: arguments}


def _encoded(call: Call) -> Call:
    if isinstance(call.arguments, str):
        return call
    return replace(call, arguments=json.dumps(call.arguments, ensure_ascii=False))


def _with_short_ids(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        if turn.role == "tool":
            yield replace(turn, call_id=_short_id(turn.call_id or ""))
        else:
            yield replace(turn, calls=[replace(call, id=_short_id(call.id)) for call in turn.calls])


def _short_id(id: str) -> str:
    if len(id) == SHORT_ID_LENGTH and id.isascii() and id.isalnum():
        return id
    return hashlib.sha256(id.encode()).hexdigest()[:SHORT_ID_LENGTH]


def _one_call_to_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Each later call of a turn is put before its result."""
    postponed: dict[str, list[Call]] = {}  # by id, which some servers repeat

    def all_postponed() -> list[Turn]:
        rest = [Turn("assistant", calls=[call]) for calls in postponed.values() for call in calls]
        postponed.clear()
        return rest

    awaited = None  # the id of the call that has been shown, until its result comes
    for turn in turns:
        if turn.role != "tool":
            yield from all_postponed()
            awaited = turn.calls[0].id if turn.calls else None
        elif turn.call_id == awaited:
            awaited = None
        elif calls := postponed.get(turn.call_id or ""):
            yield Turn("assistant", calls=[calls.pop(0)])
        for call in turn.calls[1:]:
            postponed.setdefault(call.id, []).append(call)
        yield replace(turn, calls=turn.calls[:1])
    yield from all_postponed()


def _calls_as_text(turn: Turn, tool_format: ToolFormat) -> Turn:
    calls = tool_format.write_calls(turn.calls)
    return replace(turn, content="\n".join(filter(None, [turn.content, calls])), calls=[])


def result_as_text(turn: Turn) -> Turn:
    return Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>")


def _without_later_system(turns: list[Turn], keep_first: bool) -> list[Turn]:
    """The opening system turns become one. Any other is the user's, and stays where it is."""
    opening = list(itertools.takewhile(lambda turn: turn.role == "system", turns))
    rest = [replace(turn, role="user") if turn.role == "system" else turn for turn in turns[len(opening) :]]
    if not opening:
        return rest
    if keep_first:
        return [_joined(opening), *rest]
    if rest and rest[0].role == "user":
        opening.append(rest.pop(0))
    return [replace(_joined(opening), role="user"), *rest]
