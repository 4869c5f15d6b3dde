"""Splits a chat response into reasoning, content and tool calls as it arrives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from pdspec.text.conversation import Tool
from pdspec.text.parts import Part, PartKind, Scanner, Steps
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.json_calls import read_json_calls

THINK = "<think>"
END_THINK = "</think>"


class Thought(Enum):
    NONE = auto()
    POSSIBLE = auto()  # the response may open one
    OPEN = auto()  # the prompt has opened one


class Calls(Enum):
    """Where a response may have tool calls."""

    ANYWHERE = auto()
    OR_CONTENT = auto()  # it is either calls or content, since the content has a grammar
    ONLY = auto()  # it is a JSON list of calls, whatever the model's format


@dataclass(frozen=True, slots=True)
class ParserOptions:
    """What a response may hold beside content."""

    thought: Thought = Thought.NONE
    separate_thought: bool = True
    tool_format: ToolFormat | None = None  # None where no call is looked for
    tools: Mapping[str, Tool] = field(default_factory=dict)
    calls: Calls = Calls.ANYWHERE
    parallel_calls: bool = True  # otherwise later calls are dropped
    constrained: bool = False  # a grammar makes each call follow its schema

    @property
    def markers(self) -> list[str]:
        """What the parser looks for, and so must be kept in the text even if it is a special token."""
        markers = []
        if self.thought is not Thought.NONE:
            markers += [THINK, END_THINK]
        if self.tool_format:
            markers += [self.tool_format.opener, self.tool_format.closer, *self.tool_format.inner_markers]
        return markers


class ResponseParser:
    def __init__(self, options: ParserOptions) -> None:
        self.thinking = options.thought is Thought.OPEN
        self._options = options
        self._scanner = Scanner(options.tools, options.parallel_calls, options.constrained)
        self._steps = self._parse()

    def push(self, text: str, last: bool = False) -> list[Part]:
        """The parts that are now certain."""
        self._scanner.feed(text, last)
        next(self._steps, None)
        return self._scanner.take_parts()

    def _parse(self) -> Steps[None]:
        yield from self._read_thought()
        if self._options.tool_format:
            yield from self._read_calls(self._options.tool_format)
        yield from self._scanner.emit_rest(PartKind.CONTENT)

    def _read_thought(self) -> Steps[None]:
        scanner = self._scanner
        options = self._options
        if options.thought is Thought.POSSIBLE:
            self.thinking = yield from scanner.next_is(THINK)
        if not self.thinking:
            return
        if not options.separate_thought:
            if (yield from scanner.emit_until(END_THINK, PartKind.CONTENT)):
                scanner.emit(PartKind.CONTENT, END_THINK)
            self.thinking = False
            return
        if options.thought is Thought.POSSIBLE:
            yield from scanner.take(THINK)
        yield from scanner.skip_space()
        yield from scanner.emit_until(END_THINK, PartKind.REASONING)
        self.thinking = False
        if options.constrained:
            yield from scanner.take_run("\n")  # any other space belongs to the content's grammar
        else:
            yield from scanner.skip_space()

    def _read_calls(self, tool_format: ToolFormat) -> Steps[None]:
        scanner = self._scanner
        calls = self._options.calls
        if calls is Calls.ONLY:
            yield from read_json_calls(scanner, "", tool_format.closer, only_calls=True)
        elif tool_format.bare_calls and (yield from scanner.next_is("{")):
            yield from read_json_calls(scanner, "", tool_format.closer)
        if calls is Calls.OR_CONTENT and not (yield from scanner.next_is(tool_format.opener)):
            return
        while (yield from scanner.emit_until(tool_format.opener, PartKind.CONTENT)):
            yield from tool_format.read_calls(scanner)
