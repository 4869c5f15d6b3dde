"""Splits a chat reply into reasoning, content and tool calls as it arrives.

The parser is a coroutine that pauses whenever it needs more text, so its result cannot depend on how the text was cut.
"""

import json
import re
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import TypeVar

from pdspec.text.tools.json_calls import ToolFormat

REASONING, CONTENT, CALL, ARGUMENTS = "reasoning", "content", "call", "arguments"  # a call's text is its name
THINK, END_THINK = "<think>", "</think>"

_CALL_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')

Result = TypeVar("Result")
_Steps = Generator[None, None, Result]


@dataclass(frozen=True, slots=True)
class Expected:
    may_think: bool = False
    thinking: bool = False  # the prompt has opened the thought already
    tools: ToolFormat | None = None
    names: Collection[str] = ()
    only_calls: bool = False  # a grammar makes the reply a list of calls
    most_calls: int = 1 << 30


class Parser:
    def __init__(self, expected: Expected) -> None:
        self.calls = 0
        self._expected = expected
        self._rest, self._ended = "", False
        self._parts: list[tuple[str, list[str]]] = []
        self._steps = self._parse()

    def push(self, text: str, last: bool = False) -> list[tuple[str, str]]:
        """The kind and the text of each part that is now certain."""
        self._rest, self._ended = self._rest + text, last
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return [(kind, "".join(pieces)) for kind, pieces in parts]

    def _parse(self) -> _Steps[None]:
        expected, tools = self._expected, self._expected.tools
        if expected.thinking or (expected.may_think and (yield from self._skip(THINK))):
            yield from self._drop_space()
            yield from self._until(END_THINK, REASONING)
            yield from self._drop_space()
        if expected.only_calls or (tools and tools.bare and (yield from self._next_is("{"))):
            yield from self._calls("")
        while tools and (yield from self._until(tools.opener, CONTENT)):
            yield from self._calls(tools.opener)
        yield from self._until(None, CONTENT)

    def _calls(self, opener: str) -> _Steps[None]:
        """What turns out to be no call of a known tool stays content, as it was written."""
        skipped = opener + (yield from self._take(" \n\t["))
        while (yield from self._next_is("{")):
            if unusable := (yield from self._call()):
                self._emit(CONTENT, skipped + unusable)
                return
            if self._expected.tools and self._expected.tools.closer:
                yield from self._skip(self._expected.tools.closer)
            skipped = ""
            yield from self._take(" \n\t,;]")
        self._emit(CONTENT, skipped if opener or not self._expected.only_calls else "")

    def _call(self) -> _Steps[str]:
        """Reads one JSON object, streaming its arguments if they follow its name. Returns it if it is no call."""
        seen: list[str] = []
        depth, quoted, escaped, begun, streaming = 0, False, False, False, False
        yield from self._drop_space()
        while (yield from self._more()):
            used = 0
            for used, character in enumerate(self._rest, 1):  # noqa: B007
                if quoted:
                    quoted, escaped = escaped or character != '"', not escaped and character == "\\"
                elif character == '"':
                    quoted = True
                elif character in "{[":
                    if character == "{" and depth == 1 and not begun and (head := _CALL_HEAD.fullmatch("".join(seen))):
                        begun = streaming = self._begin(head[1])
                    depth += 1
                elif character in "}]":
                    depth -= 1
                seen.append(character)
                if streaming:
                    self._emit(ARGUMENTS, character)
                    streaming = depth > 1
                if not depth:
                    break
            self._rest = self._rest[used:]
            if not depth:
                break
        return "" if begun or self._whole_call("".join(seen)) else "".join(seen)

    def _whole_call(self, text: str) -> bool:
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return self._expected.only_calls  # cut short by the length limit
        arguments = call.get("arguments", call.get("parameters", {}))
        if not isinstance(call.get("name"), str) or not self._begin(call["name"]):
            return False
        self._emit(ARGUMENTS, arguments if isinstance(arguments, str) else json.dumps(arguments))
        return True

    def _begin(self, name: str) -> bool:
        if name in self._expected.names:
            self.calls += 1
            self._emit(CALL, name)
        return name in self._expected.names

    def _until(self, marker: str | None, kind: str) -> _Steps[bool]:
        """Passes text on as `kind` up to the marker, which it drops. False if the text ends first."""
        while not marker or (at := self._rest.find(marker)) < 0:
            held = 0
            if marker and not self._ended:
                held = next(n for n in reversed(range(len(marker))) if self._rest.endswith(marker[:n]))
            self._emit(kind, self._rest[: len(self._rest) - held])
            self._rest = self._rest[len(self._rest) - held :]
            if self._ended:
                return False
            yield
        self._emit(kind, self._rest[:at])
        self._rest = self._rest[at + len(marker) :]
        return True

    def _next_is(self, text: str) -> _Steps[bool]:
        """After any white space. Takes nothing."""
        while len(ahead := self._rest.lstrip()) < len(text) and text.startswith(ahead) and not self._ended:
            yield
        return ahead.startswith(text)

    def _skip(self, text: str) -> _Steps[bool]:
        if found := (yield from self._next_is(text)):
            self._rest = self._rest.lstrip()[len(text) :]
        return found

    def _drop_space(self) -> _Steps[None]:
        while not (rest := self._rest.lstrip()) and not self._ended:
            self._rest = ""
            yield
        self._rest = rest

    def _take(self, characters: str) -> _Steps[str]:
        while not (rest := self._rest.lstrip(characters)) and not self._ended:
            yield
        taken, self._rest = self._rest[: len(self._rest) - len(rest)], rest
        return taken

    def _more(self) -> _Steps[bool]:
        while not self._rest and not self._ended:
            yield
        return bool(self._rest)

    def _emit(self, kind: str, text: str) -> None:
        if not text or (kind in (CALL, ARGUMENTS) and self.calls > self._expected.most_calls):
            return
        if kind == CALL or not self._parts or self._parts[-1][0] != kind:
            self._parts.append((kind, []))
        self._parts[-1][1].append(text)
