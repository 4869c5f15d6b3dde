"""What a tool format must say about itself."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from pdspec.text.conversation import Tool
from pdspec.text.parts import Scanner, Steps
from pdspec.text.tools.json_calls import read_json_calls
from pdspec.text.tools.rules import Rules


class ToolFormat(ABC):
    """How one line of models writes a call. By default it is a JSON object with a name and arguments."""

    name: str  # a value of --tool-call-parser, and what a worker tells the balancer
    aliases: tuple[str, ...] = ()  # other values of that flag
    opener: str
    closer = ""
    inner_markers: tuple[str, ...] = ()  # others that may be special tokens
    arguments_key = "arguments"
    bare_calls = False  # whether a response may begin with a JSON call, and no opener

    # Without the flag, the format is the one whose sign is in the chat template.
    template_sign: str
    priority = 0  # the highest wins where several are

    @abstractmethod
    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """A Lark expression for all that follows the first opener, where each call follows its schema."""

    def read_calls(self, scanner: Scanner) -> Steps[None]:
        """Reads what follows an opener. What turns out to be no call must be emitted as content."""
        yield from read_json_calls(scanner, self.opener, self.closer)

    def write_call(self, name: str, arguments: Any) -> str:
        """For a chat template that cannot."""
        call = json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        return f"{self.opener}\n{call}\n{self.closer}".rstrip()

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def repeated(self, rules: Rules, call: str, parallel: bool, separator: str = "") -> str:
        """For `calls_rule`, where each call has an opener of its own."""
        call = rules.rule(call)
        if not parallel:
            return call
        between = rules.literal(separator) if separator else ""
        return f"{call} ({between} {rules.marker(self.opener)} {call})*"
