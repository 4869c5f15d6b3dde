"""Splits a chat response into reasoning, content and tool calls as it arrives."""

from collections.abc import Collection
from dataclasses import dataclass

from pdspec.text.parts import Part, PartKind, Scanner, Steps
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.json_calls import read_json_calls

THINK = "<think>"
END_THINK = "</think>"


@dataclass(frozen=True, slots=True)
class ParserOptions:
    """What a response may hold beside content."""

    may_think: bool = False
    starts_in_thought: bool = False  # the prompt has opened the thought already
    tool_format: ToolFormat | None = None  # None where no call is looked for
    tool_names: Collection[str] = ()
    only_calls: bool = False  # a grammar makes the response a JSON list of calls
    max_calls: int | None = None  # later calls are dropped

    @property
    def needs_parser(self) -> bool:
        return self.may_think or self.tool_format is not None

    @property
    def markers(self) -> list[str]:
        """What the parser looks for, and so must be kept in the text even if it is a special token."""
        markers = []
        if self.may_think:
            markers += [THINK, END_THINK]
        if self.tool_format:
            markers += [self.tool_format.opener, self.tool_format.closer]
        return markers


class ResponseParser:
    def __init__(self, options: ParserOptions) -> None:
        self._options = options
        self._scanner = Scanner(options.tool_names, options.max_calls)
        self._steps = self._parse()

    def push(self, text: str, last: bool = False) -> list[Part]:
        """The parts that are now certain."""
        self._scanner.feed(text, last)
        next(self._steps, None)
        return self._scanner.take_parts()

    def _parse(self) -> Steps[None]:
        yield from self._read_reasoning()
        if self._options.tool_format:
            yield from self._read_calls(self._options.tool_format)
        yield from self._scanner.emit_rest(PartKind.CONTENT)

    def _read_reasoning(self) -> Steps[None]:
        scanner = self._scanner
        thinking = self._options.starts_in_thought
        if not thinking and self._options.may_think:
            thinking = yield from scanner.skip(THINK)
        if thinking:
            yield from scanner.skip_space()
            yield from scanner.emit_until(END_THINK, PartKind.REASONING)
            yield from scanner.skip_space()

    def _read_calls(self, tool_format: ToolFormat) -> Steps[None]:
        scanner = self._scanner
        if self._options.only_calls:
            yield from read_json_calls(scanner, "", tool_format.closer, constrained=True)
        else:
            yield from tool_format.read_bare_calls(scanner)
        while (yield from scanner.emit_until(tool_format.opener, PartKind.CONTENT)):
            yield from tool_format.read_calls(scanner)
