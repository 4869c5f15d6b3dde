"""Formats that put a turn's calls in one section. Each call has markers of its own, a head and JSON arguments."""

import json
import string
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from pdspec.text.conversation import Call, Tool
from pdspec.text.parts import NAME_CHARACTERS, PartKind, Scanner, Steps
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.json_calls import read_json_arguments
from pdspec.text.tools.rules import Rules


class SectionFormat(ToolFormat):
    call_opener: str
    call_closer: str
    tail = ""  # follows a call's arguments
    between_calls = ""

    @abstractmethod
    def head_rule(self, rules: Rules, name: str) -> str:
        """All between a call's opener and its arguments."""

    @abstractmethod
    def read_head(self, scanner: Scanner) -> Steps[tuple[str, str]]:
        """Returns the tool's name, and all that it has consumed."""

    @abstractmethod
    def write_head(self, call: Call) -> str: ...

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        inner = rules.one_of(f"{self.head_rule(rules, tool.name)} {rules.json_arguments(tool)}" for tool in tools)
        ending = rules.literal_then(self.tail, self.call_closer)
        calls = f"{rules.marker(self.call_opener)} {inner} {ending}"
        if parallel:
            calls += f" ({rules.literal_then(self.between_calls, self.call_opener)} {inner} {ending})*"
        return f"{calls} {rules.marker(self.closer)}"

    def read_calls(self, scanner: Scanner) -> Steps[None]:
        written = self.opener  # since the last call
        while call_opener := (yield from scanner.take(self.call_opener)):
            name, head = yield from self.read_head(scanner)
            if not ((yield from scanner.next_is("{")) and scanner.begin_call(name)):
                scanner.emit(PartKind.CONTENT, written + call_opener + head)
                return
            written = ""
            yield from read_json_arguments(scanner)
            if self.tail:
                yield from scanner.take(self.tail.strip())
            yield from scanner.take(self.call_closer)
        if written:
            scanner.emit(PartKind.CONTENT, written)
            return
        yield from scanner.take(self.closer)
        yield from scanner.skip_space()

    def write_call(self, name: str, arguments: Any) -> str:
        return self.write_calls([Call(self.new_call_id(name, 0), name, arguments)])

    def write_calls(self, calls: Sequence[Call]) -> str:
        written = []
        for call in calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            written.append(f"{self.call_opener}{self.write_head(call)}{arguments}{self.tail}{self.call_closer}")
        return f"{self.opener}{self.between_calls.join(written)}{self.closer}"


def read_word_then(scanner: Scanner, marker: str) -> Steps[tuple[str, str]]:
    """Returns the word, which is empty unless the marker follows it, and all that it has consumed."""
    space = yield from scanner.take_run(string.whitespace)
    word = yield from scanner.take_run(NAME_CHARACTERS)
    ending = yield from scanner.take(marker)
    written = space + word + ending
    if not ending:
        return "", written
    return word, written
