"""Reads gpt-oss's responses, which are runs of messages in OpenAI's harmony format.

The prompt ends with `<|start|>assistant`, and a response goes on like this, without the line breaks:

<|channel|>analysis<|message|>A thought<|end|>
<|start|>assistant<|channel|>commentary<|message|>A remark for the user<|end|>
<|start|>assistant<|channel|>commentary to=functions.lookup <|constrain|>json<|message|>{"query": "tea"}<|call|>

An answer is on the channel `final`, and ends with <|return|>. The recipient of a call may also come before its channel.
"""

import re

from pdspec.text.parts import PartKind, Scanner, Steps
from pdspec.text.thoughts import THINK
from pdspec.text.tools.json_calls import read_json_arguments

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)  # the other two are stop tokens

ASSISTANT = f"{START}assistant"
FUNCTIONS = "functions."  # begins the recipient of a call
EMPTY_THOUGHT = f"{CHANNEL}analysis{MESSAGE}{END}{ASSISTANT}"

_HEADER_STARTS = (START, CHANNEL, CONSTRAIN, MESSAGE, "to=")
# Where the model leaves out a message's end, the next header ends it.
_BODY_ENDS = (END, START, CHANNEL)
_HEADER_WORDS = re.compile(r"(?:\s|<\|\w+\|>|to=[^\s<]*|assistant|analysis|commentary|final|json)*")
_RECIPIENT = re.compile(r"to=([^\s<]+)")


class ChannelReader:
    def __init__(self, scanner: Scanner, separate_thought: bool, answer_has_grammar: bool) -> None:
        self.thinking = False
        self._scanner = scanner
        self._separate_thought = separate_thought
        self._answer_has_grammar = answer_has_grammar
        self._previous: PartKind | None = None  # what the last message with any text was

    def read(self, in_answer: bool) -> Steps[None]:
        """`in_answer` says that the prompt ends inside a message on the final channel."""
        scanner = self._scanner
        if in_answer:
            yield from self._read_answer()
        while (yield from scanner.has_more()):
            if (yield from scanner.next_is_any(_HEADER_STARTS)):
                yield from self._read_message()
            else:
                yield from self._read_body(PartKind.CONTENT)

    def _read_header(self) -> Steps[str]:
        """Empty if the response is cut short in it."""
        pieces: list[str] = []
        is_complete = yield from self._scanner.read_until((MESSAGE,), pieces.append)
        text = "".join(pieces)
        if is_complete:
            return text
        # A header that runs on into several words has only lacked its end.
        body = _HEADER_WORDS.sub("", text, count=1)
        if " " not in body:
            return ""
        self._scanner.put_back(body)
        return text.removesuffix(body)

    def _read_message(self) -> Steps[None]:
        header = yield from self._read_header()
        if recipient := _RECIPIENT.search(header):
            yield from self._read_call(recipient[1])
        elif f"{CHANNEL}analysis" in header:
            yield from self._read_thought()
        else:
            yield from self._read_answer()

    def _read_answer(self) -> Steps[None]:
        """One that follows a grammar may spell out a marker, as in a JSON string."""
        scanner = self._scanner
        if self._answer_has_grammar and not (yield from scanner.next_is(END)):
            yield from scanner.emit_rest(PartKind.CONTENT)
        else:
            yield from self._read_body(PartKind.CONTENT)

    def _read_thought(self) -> Steps[None]:
        scanner = self._scanner
        self.thinking = True
        if self._separate_thought:
            yield from self._read_body(PartKind.REASONING)
        else:
            # The chat template refuses content with channels in it, so a client could not send those back.
            scanner.emit(PartKind.CONTENT, THINK.opener)
            if (yield from self._emit_body(PartKind.CONTENT)):
                scanner.emit(PartKind.CONTENT, THINK.closer)
            self._previous = PartKind.REASONING
        self.thinking = False

    def _read_call(self, recipient: str) -> Steps[None]:
        """What is no call of a listed tool stays content, after its recipient."""
        scanner = self._scanner
        if (yield from scanner.next_is("{")) and scanner.begin_call(recipient.removeprefix(FUNCTIONS)):
            yield from read_json_arguments(scanner)
            self._previous = PartKind.CALL
        else:
            scanner.put_back(f"to={recipient} ")
        yield from self._read_body(PartKind.CONTENT)

    def _read_body(self, kind: PartKind) -> Steps[None]:
        """A line break parts two messages of one kind."""
        scanner = self._scanner
        is_empty = (yield from scanner.next_is_any(_BODY_ENDS)) or not scanner.unread
        if not is_empty:
            if self._previous is kind:
                scanner.emit(kind, "\n")
            self._previous = kind
        yield from self._emit_body(kind)

    def _emit_body(self, kind: PartKind) -> Steps[bool]:
        """False if the response ends first."""
        end = yield from self._scanner.emit_until(_BODY_ENDS, kind)
        if end != END:
            self._scanner.put_back(end)
        return bool(end)
