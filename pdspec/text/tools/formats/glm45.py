"""GLM-4.5. A string is written raw, so only the tool's schema says what type a value has.

<tool_call>lookup
<arg_key>query</arg_key>
<arg_value>green tea</arg_value>
</tool_call>

GLM-4.7 leaves out the line breaks. A JSON call between the outer tags is read too. A grammar asks for one where tags
cannot follow the schema.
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

_KEY = "<arg_key>"
_END_KEY = "</arg_key>"
_VALUE = "<arg_value>"
_END_VALUE = "</arg_value>"
_BREAK = r'"\n"?'


class Glm45(ToolFormat):
    name = "glm45"
    aliases = ("glm", "glm47")
    opener = "<tool_call>"
    closer = "</tool_call>"
    inner_markers = (_KEY, _END_KEY, _VALUE, _END_VALUE)
    template_sign = _KEY
    priority = 2  # its template has Hermes's sign too

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        calls = [_call_rule(rules, tool) for tool in tools if fits_tags(tool)]
        if others := [tool for tool in tools if not fits_tags(tool)]:
            calls.append(f"{_BREAK} {rules.json_call(others)}")
        call = f"{rules.one_of(calls)} {_BREAK} {rules.marker(self.closer)}"
        if not parallel:
            return call
        return f"{call} ({_BREAK} {rules.marker(self.opener)} {call})*"

    def read_calls(self, scanner: Scanner) -> Steps[None]:
        if (yield from scanner.next_is("{")):
            yield from read_json_calls(scanner, self.opener, self.closer)
            return
        space = yield from scanner.take_run(string.whitespace)
        name = yield from scanner.take_run(NAME_CHARACTERS)
        if not ((yield from scanner.next_is_any((_KEY, self.closer))) and scanner.begin_call(name)):
            scanner.emit(PartKind.CONTENT, self.opener + space + name)
            return
        yield from _read_arguments(scanner, scanner.tools[name].parameters or {})
        if (yield from scanner.take(self.closer)):
            scanner.emit(PartKind.ARGUMENTS, "}")
        yield from scanner.skip_space()

    def write_call(self, name: str, arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return super().write_call(name, arguments)
        lines = [self.opener + name]
        for key, value in arguments.items():
            lines.append(f"{_KEY}{key}{_END_KEY}")
            lines.append(f"{_VALUE}{write_value(value)}{_END_VALUE}")
        return "\n".join([*lines, self.closer])


def _read_arguments(scanner: Scanner, parameters: Schema) -> Steps[None]:
    """Emits a JSON object, all but its closing brace."""
    separator = ""
    scanner.emit(PartKind.ARGUMENTS, "{")
    while (yield from scanner.take(_KEY)):
        key = yield from scanner.take_until((_END_KEY,))
        if key is None or not (yield from scanner.take(_VALUE)):
            return
        scanner.emit(PartKind.ARGUMENTS, separator)
        separator = ", "
        yield from read_argument(scanner, key, parameters, (_END_VALUE,))


def _call_rule(rules: Rules, tool: Tool) -> str:
    schema = tool.parameters or {}
    pieces = [rules.literal(tool.name)]
    for key, parameter in schema["properties"].items():
        if parameter is not False:
            head = f"{_BREAK} {rules.marker(_KEY)} {rules.literal_then(key, _END_KEY)}"
            value = f"{_BREAK} {rules.marker(_VALUE)} {value_rule(rules, parameter, schema, _END_VALUE)}"
            optional = "" if key in schema.get("required", ()) else "?"
            pieces.append(f"({head} {value}){optional}")
    return " ".join(pieces)


FORMAT = Glm45()
