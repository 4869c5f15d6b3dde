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

import json
import string
from collections.abc import Sequence
from typing import Any

from pdspec.text.conversation import Tool
from pdspec.text.parts import NAME_CHARACTERS, PartKind, Scanner, Steps
from pdspec.text.tools.base import ToolFormat
from pdspec.text.tools.json_calls import read_json_calls
from pdspec.text.tools.rules import Rules

Schema = dict[str, Any]

_FUNCTION = "<function="
_END_FUNCTION = "</function>"
_PARAMETER = "<parameter="
_END_PARAMETER = "</parameter>"

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the template writes them in a history
_JSON_TYPES = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": int | float,
    "array": list,
    "object": dict,
}
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "allOf", "not"}
_OBJECT_LIMITS = {"anyOf", "oneOf", "allOf", "$ref", "patternProperties", "minProperties", "maxProperties"}
_DEFINITIONS = ("$defs", "definitions")


class Qwen3Coder(ToolFormat):
    name = "qwen3_coder"
    aliases = ("qwen3_xml",)
    opener = "<tool_call>"
    closer = "</tool_call>"
    template_sign = _PARAMETER
    priority = 2  # its template has Hermes's sign too

    def calls_rule(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        calls = [_function_rule(rules, tool) for tool in tools if _fits_xml(tool)]
        if others := [tool for tool in tools if not _fits_xml(tool)]:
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
            lines += [f"{_PARAMETER}{key}>", value if isinstance(value, str) else _dumps(value), _END_PARAMETER]
        return "\n".join([*lines, _END_FUNCTION, self.closer])


def _read_parameters(scanner: Scanner, parameters: Schema) -> Steps[None]:
    """Emits a JSON object, all but its closing brace. A string is emitted as it comes."""
    properties = parameters.get("properties")
    ends = (f"\n{_END_PARAMETER}", _END_PARAMETER)
    separator = ""
    scanner.emit(PartKind.ARGUMENTS, "{")
    while (yield from scanner.take(_PARAMETER)):
        key = yield from scanner.take_until((">",))
        if key is None:
            return
        scanner.emit(PartKind.ARGUMENTS, f"{separator}{_dumps(key)}: ")
        separator = ", "
        if (yield from scanner.has_more()):
            scanner.unread = scanner.unread.removeprefix("\n")

        options = _options(properties.get(key) if isinstance(properties, dict) else None, parameters)
        is_json = scanner.constrained and not _is_written_raw(options)
        if not is_json and all(option.get("type") == "string" for option in options):
            scanner.emit(PartKind.ARGUMENTS, '"')
            if (yield from scanner.read_until(ends, lambda text: scanner.emit(PartKind.ARGUMENTS, _dumps(text)[1:-1]))):
                scanner.emit(PartKind.ARGUMENTS, '"')
        elif (value := (yield from scanner.take_until(ends[:1] if is_json else ends))) is not None:
            scanner.emit(PartKind.ARGUMENTS, value if is_json else _as_json(value, options))


def _as_json(text: str, options: list[Schema]) -> str:
    """The text is a string, unless it spells a value of another type that the schema allows."""
    spelling = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(spelling)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return _dumps(text)
    types = [option.get("type") for option in options]
    if "string" in types and not any(isinstance(value, _JSON_TYPES.get(str(kind), ())) for kind in types):
        return _dumps(text)
    return spelling


def _options(schema: Any, root: Schema, depth: int = 4) -> list[Schema]:
    """The alternatives of a schema, each of one type, or of none where that is not known."""
    if not isinstance(schema, dict) or not depth:
        return [{}]
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "oneOf")}
    branches = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(reference := schema.get("$ref"), str):
        table, _, name = reference.removeprefix("#/").partition("/")
        branches = [root[table].get(name) if isinstance(root.get(table), dict) else None]
    elif isinstance(types := schema.get("type"), list):
        branches = [{"type": kind} for kind in types]
    if branches and isinstance(branches, list):
        return [
            rest | {"type": None} | option for branch in branches[:8] for option in _options(branch, root, depth - 1)
        ]
    values = _values(schema)
    if values and "type" not in schema and all(isinstance(value, str) for value in values):
        return [schema | {"type": "string"}]
    return [schema]


def _values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def _is_written_raw(options: list[Schema]) -> bool:
    """Under a grammar, any other value is written as JSON, even a string."""
    strings = [option for option in options if option.get("type") != "null"]
    return all(option.get("type") == "string" and not _STRING_LIMITS & option.keys() for option in strings)


def _fits_xml(tool: Tool) -> bool:
    """Whether the schema is a list of named parameters, each of which can be followed alone."""
    schema = tool.parameters or {}
    properties = schema.get("properties")
    if tool.syntax or _OBJECT_LIMITS & schema.keys() or properties is None:
        return False
    if not properties and schema.get("additionalProperties"):
        return False
    has_plain_keys = not any(">" in key for key in properties)
    refers_outside = any(reference in json.dumps(schema) for reference in ('"#"', '"#/properties'))
    return has_plain_keys and not refers_outside and set(schema.get("required", ())) <= properties.keys()


def _function_rule(rules: Rules, tool: Tool) -> str:
    schema = tool.parameters or {}
    pieces = [rules.literal(f"{_FUNCTION}{tool.name}>\n")]
    for key, parameter in schema["properties"].items():
        if parameter is not False:
            head = rules.literal(f"{_PARAMETER}{key}>\n")
            optional = "" if key in schema.get("required", ()) else "?"
            pieces.append(rf'({head} {_value_rule(rules, parameter, schema)} "\n"){optional}')
    return " ".join([*pieces, rules.literal(_END_FUNCTION)])


def _value_rule(rules: Rules, parameter: Any, root: Schema) -> str:
    """A value, and the tag that ends it."""
    options = _options(parameter, root)
    end = rules.literal(f"\n{_END_PARAMETER}")
    if not _is_written_raw(options):
        own = parameter if isinstance(parameter, dict) else {}
        return f"{rules.json_value(own | {table: root[table] for table in _DEFINITIONS if table in root})} {end}"
    choices: list[str] = []
    for option in options:
        values = ["null"] if option["type"] == "null" else _values(option)
        if values is None:
            return rules.text_then(_END_PARAMETER)
        choices += [f"{value}\n{_END_PARAMETER}" for value in values if isinstance(value, str)]
    return rules.one_of(map(rules.literal, choices))


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


FORMAT = Qwen3Coder()
