"""Arguments that stand between tags, one by one. A string is written raw, so only the schema gives a value its type."""

import json
from typing import Any

from pdspec.text.conversation import Tool
from pdspec.text.parts import PartKind, Scanner, Steps
from pdspec.text.tools.rules import Rules

Schema = dict[str, Any]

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


def write_value(value: Any) -> str:
    return value if isinstance(value, str) else _dumps(value)


def read_argument(scanner: Scanner, key: str, parameters: Schema, ends: tuple[str, ...]) -> Steps[None]:
    """Emits a member of a JSON object. A string is emitted as it comes.

    Its value runs to one of `ends`. Where a grammar has it written as JSON, only the first counts.
    """

    def emit_escaped(text: str) -> None:
        scanner.emit(PartKind.ARGUMENTS, _dumps(text)[1:-1])

    scanner.emit(PartKind.ARGUMENTS, f"{_dumps(key)}: ")
    properties = parameters.get("properties")
    options = _options(properties.get(key) if isinstance(properties, dict) else None, parameters)
    is_json = scanner.constrained and not _is_written_raw(options)
    if not is_json and all(option.get("type") == "string" for option in options):
        scanner.emit(PartKind.ARGUMENTS, '"')
        if (yield from scanner.read_until(ends, emit_escaped)):
            scanner.emit(PartKind.ARGUMENTS, '"')
    elif (value := (yield from scanner.take_until(ends[:1] if is_json else ends))) is not None:
        scanner.emit(PartKind.ARGUMENTS, value if is_json else _as_json(value, options))


def fits_tags(tool: Tool) -> bool:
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


def value_rule(rules: Rules, parameter: Any, root: Schema, closer: str, padding: str = "") -> str:
    """A value, its padding, and the tag that ends it."""
    options = _options(parameter, root)
    if not _is_written_raw(options):
        own = parameter if isinstance(parameter, dict) else {}
        definitions = {table: root[table] for table in _DEFINITIONS if table in root}
        return f"{rules.json_value(own | definitions)} {rules.literal_then(padding, closer)}"
    choices: list[str] = []
    for option in options:
        values = ["null"] if option["type"] == "null" else _values(option)
        if values is None:
            return rules.text_then(closer)
        choices += [rules.literal_then(value + padding, closer) for value in values if isinstance(value, str)]
    return rules.one_of(choices)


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


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
