"""The parts of a chat response, and the scanner that cuts text into them as it arrives.

A scanner's reading methods are coroutines that pause whenever they need more text. So what a parser built
from them finds cannot depend on how the text was cut.
"""

from collections.abc import Collection, Generator
from enum import Enum, auto
from typing import NamedTuple, TypeVar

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

    def __init__(self, tool_names: Collection[str], max_calls: int | None) -> None:
        self.unread = ""
        self._ended = False
        self._tool_names = tool_names
        self._max_calls = max_calls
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
        over_limit = self._max_calls is not None and self._num_calls > self._max_calls
        if over_limit and kind in (PartKind.CALL, PartKind.ARGUMENTS):
            return
        if kind is PartKind.CALL or not self._parts or self._parts[-1][0] is not kind:
            self._parts.append((kind, []))
        self._parts[-1][1].append(text)

    def begin_call(self, name: str) -> bool:
        """False, with nothing emitted, if the request lists no such tool."""
        if name not in self._tool_names:
            return False
        self._num_calls += 1
        self.emit(PartKind.CALL, name)
        return True

    def emit_until(self, marker: str, kind: PartKind) -> Steps[bool]:
        """Emits text up to the marker, which it drops. False if the text ends first."""
        while (found_at := self.unread.find(marker)) < 0:
            if self._ended:
                self._emit_first(len(self.unread), kind)
                return False
            self._emit_first(len(self.unread) - self._overlap_with(marker), kind)
            yield
        self._emit_first(found_at, kind)
        self.unread = self.unread[len(marker) :]
        return True

    def emit_rest(self, kind: PartKind) -> Steps[None]:
        while (yield from self.has_more()):
            self._emit_first(len(self.unread), kind)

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

    def skip(self, text: str) -> Steps[bool]:
        """Consumes `text`, and the white space before it, if it comes next."""
        found = yield from self.next_is(text)
        if found:
            self.unread = self.unread.lstrip()[len(text) :]
        return found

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

    def _emit_first(self, length: int, kind: PartKind) -> None:
        self.emit(kind, self.unread[:length])
        self.unread = self.unread[length:]

    def _overlap_with(self, marker: str) -> int:
        """The length of the longest tail of the unread text that could begin the marker."""
        lengths = reversed(range(len(marker)))
        return next(length for length in lengths if self.unread.endswith(marker[:length]))
