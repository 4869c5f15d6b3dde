"""Qwen3-Coder's XML. A string is written raw, so only the tool's schema says what type a value has.

<tool_call>
<function=lookup>
<parameter=query>
green tea
</parameter>
</function>
</tool_call>

A JSON call between the same tags is read too. A grammar asks for one where XML cannot follow the schema.
"""

import string
from collections.abc import Sequence
from typing import Any

from pdspec.text.conversation import Tool
from pdspec.text.parts import NAME_CHARACTERS, PartKind, Scanner, Steps
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.json_calls import read_json_calls
from pdspec.text.tools.raw_values import Schema, fits_tags, read_argument, value_rule, write_value
from pdspec.text.tools.rules import Rules

_FUNCTION = "<function="
_END_FUNCTION = "</function>"
_PARAMETER = "<parameter="
_END_PARAMETER = "</parameter>"


class Qwen3Coder(ToolFormat):
    name = "qwen3_coder"
    aliases = ("qwen3_xml",)
    opener = "<tool_call>"
    closer = "</tool_call>"
    template_sign = _PARAMETER
    priority = 2  # its template has Hermes's sign too

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        calls = [_function_rule(rules, tool) for tool in tools if fits_tags(tool)]
        if others := [tool for tool in tools if not fits_tags(tool)]:
            calls.append(rules.json_call(others))
        call = rf'"\n" {rules.one_of(calls)} "\n" {rules.marker(self.closer)}'
        return self.repeated(rules, call, parallel, "\n")

    def read_calls(self, scanner: Scanner) -> Steps[None]:
        if not (yield from scanner.next_is(_FUNCTION)):
            yield from read_json_calls(scanner, self.opener, self.closer)
            return
        written = self.opener
        while head := (yield from scanner.take(_FUNCTION)):
            name = yield from scanner.take_run(NAME_CHARACTERS)
            bracket = yield from scanner.take(">")
            if not (bracket and scanner.begin_call(name)):
                scanner.emit(PartKind.CONTENT, written + head + name + bracket)
                return
            written = ""
            yield from _read_parameters(scanner, scanner.tools[name].parameters or {})
            if (yield from scanner.take(_END_FUNCTION)) or (yield from scanner.next_is(self.closer)):
                scanner.emit(PartKind.ARGUMENTS, "}")
        yield from scanner.take(self.closer)
        yield from scanner.take_run(string.whitespace)

    def write_call(self, name: str, arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return super().write_call(name, arguments)
        lines = [self.opener, f"{_FUNCTION}{name}>"]
        for key, value in arguments.items():
            lines += [f"{_PARAMETER}{key}>", write_value(value), _END_PARAMETER]
        return "\n".join([*lines, _END_FUNCTION, self.closer])


def _read_parameters(scanner: Scanner, parameters: Schema) -> Steps[None]:
    """Emits a JSON object, all but its closing brace."""
    separator = ""
    scanner.emit(PartKind.ARGUMENTS, "{")
    while (yield from scanner.take(_PARAMETER)):
        key = yield from scanner.take_until((">",))
        if key is None:
            return
        scanner.emit(PartKind.ARGUMENTS, separator)
        separator = ", "
        if (yield from scanner.has_more()):
            scanner.unread = scanner.unread.removeprefix("\n")
        yield from read_argument(scanner, key, parameters, (f"\n{_END_PARAMETER}", _END_PARAMETER))


def _function_rule(rules: Rules, tool: Tool) -> str:
    schema = tool.parameters or {}
    pieces = [rules.literal(f"{_FUNCTION}{tool.name}>\n")]
    for key, parameter in schema["properties"].items():
        if parameter is not False:
            head = rules.literal(f"{_PARAMETER}{key}>\n")
            optional = "" if key in schema.get("required", ()) else "?"
            value = value_rule(rules, parameter, schema, _END_PARAMETER, padding="\n")
            pieces.append(rf'({head} {value} "\n"){optional}')
    return " ".join([*pieces, rules.literal(_END_FUNCTION)])


FORMAT = Qwen3Coder()
