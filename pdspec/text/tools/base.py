"""What a tool format must say about itself."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from pdspec.text.conversation import Call, Conversation, Tool
from pdspec.text.parts import Scanner, Steps
from pdspec.text.tools.json_calls import read_json_calls
from pdspec.text.tools.rules import Rules


class ToolFormat(ABC):
    """How one line of models writes a call. By default it is a JSON object with a name and arguments."""

    name: str  # a value of --tool-call-parser, and what a worker tells the balancer
    aliases: tuple[str, ...] = ()  # other values of that flag
    opener: str
    other_openers: tuple[str, ...] = ()  # that a call in JSON may follow instead
    closer = ""
    inner_markers: tuple[str, ...] = ()  # others that may be special tokens
    arguments_key = "arguments"
    bare_calls = False  # whether a response may begin with a JSON call, and no opener
    channels = False  # whether a response is a run of messages, which `text/channels.py` reads
    ends_thought = False  # whether the opener ends a thought that the model has left open
    stop_markers: tuple[str, ...] = ()  # tokens that end a response, even if the checkpoint does not list them
    thought_key = "reasoning_content"  # where the chat template looks for a turn's thought

    # Without the flag, the format is the one whose sign is in the chat template.
    template_sign: str
    priority = 0  # the highest wins where several are

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers)

    @abstractmethod
    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """A Lark expression for all that follows the first opener, where each call follows its schema."""

    def is_suggested_by(self, template: str) -> bool:
        return self.template_sign in template

    def is_written_by(self, template: str) -> bool:
        """Whether the template writes a history's calls in this format. It need not list the tools."""
        return "tool_calls" in template and self.is_suggested_by(template)

    def adapt(self, conversation: Conversation) -> Conversation:
        """Changes what the model, or its chat template, needs in another form."""
        return conversation

    def read_calls(self, scanner: Scanner) -> Steps[None]:
        """Reads what follows an opener. What turns out to be no call must be emitted as content."""
        yield from read_json_calls(scanner, self.opener, self.closer)

    def write_call(self, name: str, arguments: Any) -> str:
        """For a chat template that cannot."""
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return f"{self.opener}\n{call}\n{self.closer}".rstrip()

    def write_calls(self, calls: Sequence[Call]) -> str:
        """All of one turn's."""
        return "\n".join(self.write_call(call.name, call.arguments) for call in calls)

    def first_call_index(self, conversation: Conversation) -> int:
        """Of the response's first call, among those of the conversation."""
        return sum(len(turn.calls) for turn in conversation.turns)

    def new_call_id(self, name: str, index: int) -> str:
        return f"call_{secrets.token_hex(12)}"

    def repeated(self, rules: Rules, call: str, parallel: bool, separator: str = "") -> str:
        """For `calls_rule`, where each call has an opener of its own."""
        call = rules.rule(call)
        if not parallel:
            return call
        between = rules.literal(separator) if separator else ""
        return f"{call} ({between} {rules.marker(self.opener)} {call})*"
