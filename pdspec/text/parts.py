"""The parts of a chat response, and the scanner that cuts text into them as it arrives.

A scanner's reading methods are coroutines that pause whenever they need more text. So what a parser built
from them finds cannot depend on how the text was cut.
"""

import functools
import string
from collections.abc import Callable, Generator, Mapping
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from pdspec.text.conversation import Tool

NAME_CHARACTERS = string.ascii_letters + string.digits + "_.:-"  # of a tool

_Result = TypeVar("_Result")
Steps = Generator[None, None, _Result]


class PartKind(Enum):
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()  # begins a tool call; its text is the tool's name
    ARGUMENTS = auto()  # of the latest call, as JSON


class Part(NamedTuple):
    kind: PartKind
    text: str


class Scanner:
    """Holds the text that is not yet parsed, and the parts that are not yet collected."""

    def __init__(self, tools: Mapping[str, Tool], parallel_calls: bool, constrained: bool) -> None:
        self.unread = ""
        self.tools = tools
        self.constrained = constrained  # a grammar makes each call follow its schema
        self._ended = False
        self._parallel_calls = parallel_calls
        self._num_calls = 0
        self._parts: list[tuple[PartKind, list[str]]] = []

    def feed(self, text: str, last: bool) -> None:
        self.unread += text
        self._ended = last

    def take_parts(self) -> list[Part]:
        parts = [Part(kind, "".join(pieces)) for kind, pieces in self._parts]
        self._parts = []
        return parts

    def emit(self, kind: PartKind, text: str) -> None:
        if not text:
            return
        over_limit = self._num_calls > 1 and not self._parallel_calls
        if over_limit and kind in (PartKind.CALL, PartKind.ARGUMENTS):
            return
        if kind is PartKind.CALL or not self._parts or self._parts[-1][0] is not kind:
            self._parts.append((kind, []))
        self._parts[-1][1].append(text)

    def begin_call(self, name: str) -> bool:
        """False, with nothing emitted, if the request lists no such tool."""
        if name not in self.tools:
            return False
        self._num_calls += 1
        self.emit(PartKind.CALL, name)
        return True

    def read_until(self, markers: tuple[str, ...], on_text: Callable[[str], None]) -> Steps[str]:
        """Passes on the text up to the first of the markers, which it consumes and returns. Empty if none comes."""
        while True:
            text = self.unread
            if found := [(text.find(marker), marker) for marker in markers if marker in text]:
                start, marker = min(found)
                on_text(text[:start])
                self.unread = text[start + len(marker) :]
                return marker
            safe = len(text) if self._ended else min([_safe_length(text, marker) for marker in markers])
            on_text(text[:safe])
            self.unread = text[safe:]
            if self._ended:
                return ""
            yield

    def emit_until(self, markers: tuple[str, ...], kind: PartKind) -> Steps[str]:
        return self.read_until(markers, functools.partial(self.emit, kind))

    def put_back(self, text: str) -> None:
        self.unread = text + self.unread

    def take_until(self, markers: tuple[str, ...]) -> Steps[str | None]:
        pieces: list[str] = []
        found = yield from self.read_until(markers, pieces.append)
        return "".join(pieces) if found else None

    def emit_rest(self, kind: PartKind) -> Steps[None]:
        while (yield from self.has_more()):
            self.emit(kind, self.unread)
            self.unread = ""

    def has_more(self) -> Steps[bool]:
        while not self.unread and not self._ended:
            yield
        return bool(self.unread)

    def next_is(self, text: str) -> Steps[bool]:
        """Whether `text` comes next, after any white space. Consumes nothing."""
        while True:
            ahead = self.unread.lstrip()
            undecided = len(ahead) < len(text) and text.startswith(ahead)
            if self._ended or not undecided:
                return ahead.startswith(text)
            yield

    def next_is_any(self, texts: tuple[str, ...]) -> Steps[bool]:
        for text in texts:
            if (yield from self.next_is(text)):
                return True
        return False

    def take(self, text: str) -> Steps[str]:
        """Consumes `text`, and the white space before it, if it comes next. Returns what it has consumed."""
        if not (yield from self.next_is(text)):
            return ""
        space, _, self.unread = self.unread.partition(text)
        return space + text

    def skip_space(self) -> Steps[None]:
        while True:
            self.unread = self.unread.lstrip()
            if self.unread or self._ended:
                return
            yield

    def take_run(self, characters: str) -> Steps[str]:
        """Consumes the longest run of these characters, and returns it."""
        while not (rest := self.unread.lstrip(characters)) and not self._ended:
            yield
        run = self.unread[: len(self.unread) - len(rest)]
        self.unread = rest
        return run


def _safe_length(text: str, marker: str) -> int:
    """Of the text before its longest tail that could begin the marker."""
    start = text.find(marker[0], max(len(text) - len(marker), 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
