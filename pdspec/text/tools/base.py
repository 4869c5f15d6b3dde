"""What a tool format must say about itself."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass

from pdspec.text.parts import Scanner, Steps
from pdspec.text.tools.json_calls import read_json_calls


@dataclass(frozen=True, slots=True)
class CallSymbols:
    """Lark expressions from which a format builds its grammar."""

    text: str  # any text
    text_then_opener: str  # any text, up to and including the first opener
    opener: str
    closer: str
    call: str  # one call of a listed tool as a JSON object, following the tool's schema


class ToolFormat(ABC):
    """How one line of models writes a call. By default it is a JSON object with a name and arguments."""

    name: str  # a value of --tool-call-parser, and what a worker tells the balancer
    aliases: tuple[str, ...] = ()  # other values of that flag
    opener: str
    closer = ""
    arguments_key = "arguments"

    # Without the flag, the format is the one whose sign is in the chat template.
    template_sign: str
    priority = 0  # the highest wins where several are

    @abstractmethod
    def strict_rule(self, symbols: CallSymbols, parallel: bool) -> str:
        """A Lark expression for a response that is any text, but whose calls follow their schemas."""

    def read_calls(self, scanner: Scanner) -> Steps[None]:
        """Reads what follows an opener. What turns out to be no call must be emitted as content."""
        yield from read_json_calls(scanner, self.opener, self.closer)

    def read_bare_calls(self, scanner: Scanner) -> Steps[None]:
        """Reads any calls that begin the response without an opener. Most formats have none."""
        yield from ()

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"
