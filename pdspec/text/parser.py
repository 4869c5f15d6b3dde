"""Splits a chat response into reasoning, content and tool calls as it arrives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from pdspec.text import channels
from pdspec.text.conversation import Tool
from pdspec.text.parts import Part, PartKind, Scanner, Steps
from pdspec.text.thoughts import THINK, ThoughtFormat
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.json_calls import read_json_calls


class Thought(Enum):
    NONE = auto()
    POSSIBLE = auto()  # the response may open one
    OPEN = auto()  # the prompt has opened one


class Calls(Enum):
    """Where a response may have tool calls."""

    ANYWHERE = auto()
    OR_CONTENT = auto()  # it is either calls or content, since the content has a grammar
    ONLY = auto()  # it is a JSON list of calls, unless the model has channels


@dataclass(frozen=True, slots=True)
class ParserOptions:
    """What a response may hold beside content."""

    thought: Thought = Thought.NONE
    thought_format: ThoughtFormat = THINK
    separate_thought: bool = True
    channels: bool = False  # the response is a run of messages, as gpt-oss writes it
    continues: bool = False  # the prompt ends inside the assistant's turn
    tool_format: ToolFormat | None = None  # None where no call is looked for
    tools: Mapping[str, Tool] = field(default_factory=dict)
    calls: Calls = Calls.ANYWHERE
    parallel_calls: bool = True  # otherwise later calls are dropped
    first_call_index: int = 0  # among the conversation's calls
    constrained: bool = False  # a grammar makes each call follow its schema

    @property
    def markers(self) -> list[str]:
        """What the parser looks for, and so must be kept in the text even if it is a special token."""
        if self.channels:
            return list(channels.MARKERS)
        markers = []
        if self.thought is not Thought.NONE:
            markers += [self.thought_format.opener, self.thought_format.closer]
        if self.tool_format:
            markers += [*self.tool_format.openers, self.tool_format.closer, *self.tool_format.inner_markers]
        return markers


class ResponseParser:
    def __init__(self, options: ParserOptions) -> None:
        self._thinking = options.thought is Thought.OPEN
        self._options = options
        self._scanner = Scanner(options.tools, options.parallel_calls, options.constrained)
        self._channels: channels.ChannelReader | None = None
        if options.channels:
            answer_has_grammar = options.calls is Calls.OR_CONTENT
            self._channels = channels.ChannelReader(self._scanner, options.separate_thought, answer_has_grammar)
            self._steps = self._channels.read(in_answer=options.continues)
        else:
            self._steps = self._parse()

    @property
    def thinking(self) -> bool:
        return self._channels.thinking if self._channels else self._thinking

    def push(self, text: str, last: bool = False) -> list[Part]:
        """The parts that are now certain."""
        self._scanner.feed(text, last)
        next(self._steps, None)
        return self._scanner.take_parts()

    def _parse(self) -> Steps[None]:
        yield from self._read_thought()
        answer_closer = yield from self._open_answer()
        if self._options.tool_format:
            yield from self._read_calls(self._options.tool_format, answer_closer)
        elif answer_closer:
            yield from self._scanner.emit_until((answer_closer,), PartKind.CONTENT)
        yield from self._scanner.emit_rest(PartKind.CONTENT)

    def _read_thought(self) -> Steps[None]:
        scanner = self._scanner
        options = self._options
        thought_format = options.thought_format
        if options.thought is Thought.POSSIBLE:
            self._thinking = yield from scanner.next_is(thought_format.opener)
        if not self._thinking:
            return
        if not options.separate_thought:
            closer = yield from self._emit_thought(PartKind.CONTENT)
            scanner.emit(PartKind.CONTENT, closer)
            return
        if options.thought is Thought.POSSIBLE:
            yield from scanner.take(thought_format.opener)
        yield from scanner.skip_space()
        yield from self._emit_thought(PartKind.REASONING)
        if options.constrained:
            yield from scanner.take_run("\n")  # any other space belongs to the content's grammar
        else:
            yield from scanner.skip_space()

    def _emit_thought(self, kind: PartKind) -> Steps[str]:
        """Returns the thought's closer, if the model wrote it."""
        options = self._options
        closer = options.thought_format.closer
        ends: tuple[str, ...] = (closer,)
        if options.tool_format and options.tool_format.ends_thought and not options.constrained:
            ends += (options.tool_format.opener,)
        end = yield from self._scanner.emit_until(ends, kind)
        self._thinking = False
        if end == closer:
            return closer
        self._scanner.put_back(end)
        return ""

    def _open_answer(self) -> Steps[str]:
        """Drops what the model writes before an answer of free text. Returns the tag that is to end the answer."""
        options = self._options
        thought_format = options.thought_format
        is_continued = options.continues and options.thought is Thought.NONE
        if options.calls is not Calls.ANYWHERE or is_continued or not options.separate_thought:
            return ""
        if thought_format.lead:
            yield from self._scanner.take_run(thought_format.lead)
        if thought_format.answer_opener and (yield from self._scanner.take(thought_format.answer_opener)):
            return thought_format.answer_closer
        return ""

    def _read_calls(self, tool_format: ToolFormat, answer_closer: str) -> Steps[None]:
        scanner = self._scanner
        calls = self._options.calls
        if calls is Calls.ONLY:
            yield from read_json_calls(scanner, "", tool_format.closer, only_calls=True)
        elif tool_format.bare_calls and (yield from scanner.next_is("{")):
            yield from read_json_calls(scanner, "", tool_format.closer)
        if calls is Calls.OR_CONTENT and not (yield from scanner.next_is_any(tool_format.openers)):
            return
        markers = tuple(filter(None, [*tool_format.openers, answer_closer]))
        while marker := (yield from scanner.emit_until(markers, PartKind.CONTENT)):
            if marker == tool_format.opener:
                yield from tool_format.read_calls(scanner)
            elif marker != answer_closer:
                yield from read_json_calls(scanner, marker, tool_format.closer)
