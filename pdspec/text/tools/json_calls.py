"""Reads tool calls that are written as JSON objects, streaming their arguments."""

import json
import re

from pdspec.text.parts import PartKind, Scanner, Steps

# All of a call that comes before its arguments, where the name is first.
_CALL_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')


def read_json_calls(scanner: Scanner, opener: str, closer: str, only_calls: bool = False) -> Steps[None]:
    """Reads one call, or a list of them, after an `opener` that has been consumed.

    What turns out to be no call of a listed tool stays content, as it was written. The exception is where
    a grammar allows `only_calls`: then it can only have been cut short.
    """
    preamble = opener + (yield from scanner.take_run(" \n\t["))
    while (yield from scanner.next_is("{")):
        if no_call := (yield from _read_call(scanner, only_calls)):
            scanner.emit(PartKind.CONTENT, preamble + no_call)
            return
        if closer:
            yield from scanner.take(closer)
        preamble = ""
        yield from scanner.take_run(" \n\t,;]")
    if not only_calls:
        scanner.emit(PartKind.CONTENT, preamble)


def read_json_arguments(scanner: Scanner) -> Steps[None]:
    """Emits the object that comes next, as the arguments of the call that has begun."""
    nesting = _Nesting()
    yield from scanner.skip_space()
    while (yield from scanner.has_more()):
        text = scanner.unread
        for length, character in enumerate(text, 1):
            nesting.push(character)
            if nesting.depth == 0:
                text = text[:length]
                break
        scanner.emit(PartKind.ARGUMENTS, text)
        scanner.unread = scanner.unread[len(text) :]
        if nesting.depth == 0:
            break
    yield from scanner.skip_space()


class _Nesting:
    """Follows JSON a character at a time, far enough to tell where each object ends."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self._escaped = False

    def push(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self._escaped = character == "\\"
        elif character in "{[":
            self.depth += 1
        elif character in "}]":
            self.depth -= 1


class _CallReader:
    """Takes one object's characters. Arguments that follow the name are emitted as they come."""

    def __init__(self, scanner: Scanner) -> None:
        self.characters: list[str] = []
        self.begun = False  # the call has been emitted
        self.complete = False
        self._scanner = scanner
        self._nesting = _Nesting()
        self._in_arguments = False

    def push(self, text: str) -> str:
        """Returns what follows the object."""
        nesting = self._nesting
        for index, character in enumerate(text):
            if character == "{" and nesting.depth == 1 and not nesting.in_string:
                self._try_to_begin()
            nesting.push(character)
            self.characters.append(character)
            if self._in_arguments:
                self._scanner.emit(PartKind.ARGUMENTS, character)
                self._in_arguments = nesting.depth > 1
            if nesting.depth == 0:
                self.complete = True
                return text[index + 1 :]
        return ""

    def _try_to_begin(self) -> None:
        if self.begun:
            return
        head = _CALL_HEAD.fullmatch("".join(self.characters))
        if head and self._scanner.begin_call(head[1]):
            self.begun = True
            self._in_arguments = True


def _read_call(scanner: Scanner, only_calls: bool) -> Steps[str]:
    """Reads one JSON object. Returns its text if it is no call."""
    reader = _CallReader(scanner)
    yield from scanner.skip_space()
    while not reader.complete and (yield from scanner.has_more()):
        scanner.unread = reader.push(scanner.unread)
    if reader.begun:
        return ""
    text = "".join(reader.characters)
    if scanner.constrained:  # a grammar puts the name and then the arguments first
        return "" if only_calls else text

    # The name may have come after the arguments, or there may be no arguments.
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return text
    name = call.get("name")
    if not isinstance(name, str) or not scanner.begin_call(name):
        return text
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    scanner.emit(PartKind.ARGUMENTS, arguments)
    return ""
