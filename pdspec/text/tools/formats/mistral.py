"""Mistral: [TOOL_CALLS], and then a JSON list of calls, or in newer models `name[ARGS]{...}` for each call."""

import json
import secrets
import string
from collections.abc import Sequence
from typing import Any

from pdspec.text.conversation import Tool
from pdspec.text.parts import NAME_CHARACTERS, PartKind, Scanner, Steps
from pdspec.text.template_traits import SHORT_ID_LENGTH
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.json_calls import read_json_arguments, read_json_calls
from pdspec.text.tools.rules import Rules

_ARGS = "[ARGS]"
_CALL_ID = "[CALL_ID]"  # some models put this, and an id, before the arguments


class Mistral(ToolFormat):
    name = "mistral"
    opener = "[TOOL_CALLS]"
    inner_markers = (_ARGS, _CALL_ID)
    template_sign = opener

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        listed = rules.json_list(rules.json_call(tools), parallel)
        id = f"({rules.marker(_CALL_ID)} /[A-Za-z0-9]{{{SHORT_ID_LENGTH}}}/)?"
        named = rules.one_of(
            f"{rules.literal(tool.name)} {id} {rules.marker(_ARGS)} {rules.json_arguments(tool)}" for tool in tools
        )
        return f'" "? {listed} | {self.repeated(rules, named, parallel)}'

    def read_calls(self, scanner: Scanner) -> Steps[None]:
        written = self.opener + (yield from scanner.take_run(string.whitespace))
        name = yield from scanner.take_run(NAME_CHARACTERS)
        if not name:
            yield from read_json_calls(scanner, written, self.closer)
            return
        written += name + (yield from scanner.take(_CALL_ID))
        written += yield from scanner.take_run(NAME_CHARACTERS)
        written += yield from scanner.take(_ARGS)
        if (yield from scanner.next_is("{")) and scanner.begin_call(name):
            yield from read_json_arguments(scanner)
        else:
            scanner.emit(PartKind.CONTENT, written)

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{self.opener}{name}{_ARGS}{json.dumps(arguments, ensure_ascii=False)}"

    def new_call_id(self, name: str, index: int) -> str:
        return secrets.token_hex(SHORT_ID_LENGTH)[:SHORT_ID_LENGTH]


FORMAT = Mistral()
