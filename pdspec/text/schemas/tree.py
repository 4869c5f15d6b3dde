"""Where a schema holds other schemas. Any other value, such as that of `const`, is data."""

from collections.abc import Iterator
from typing import Any

Node = dict[str, Any]  # a schema other than `true` and `false`

NEVER: Node = {"enum": []}  # `false`, as a node
COMBINERS = ("$ref", "anyOf", "oneOf", "allOf")
REF_PREFIX = "#/$defs/"
DEFINITIONS = ("$defs", "definitions")
_HOLD_BY_NAME = {*DEFINITIONS, "properties", "patternProperties", "dependentSchemas", "dependencies"}
_HOLD_ONE_OR_A_LIST = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}


class SchemaError(Exception):
    """Its text follows the words "the schema"."""


def children(node: Node, where: str) -> Iterator[tuple[Node, str]]:
    """Each with its JSON pointer. Malformed ones are skipped."""
    for keyword, value in node.items():
        members: dict[str, Any] = {}
        if keyword in _HOLD_BY_NAME and isinstance(value, dict):
            members = {f"/{_escaped(name)}": member for name, member in value.items()}
        elif keyword in _HOLD_ONE_OR_A_LIST and isinstance(value, list):
            members = {f"/{index}": member for index, member in enumerate(value)}
        elif keyword in _HOLD_ONE_OR_A_LIST:
            members = {"": value}
        for step, member in members.items():
            if isinstance(member, dict):
                yield member, f"{where}/{keyword}{step}"


def walk(node: Any, where: str = "#") -> Iterator[tuple[Node, str]]:
    """Parents first. The caller may change a node, and the walk goes on with the children that it has then."""
    stack = [(node, where)] if isinstance(node, dict) else []
    while stack:
        node, where = stack.pop()
        yield node, where
        stack += reversed(list(children(node, where)))


def referent(definitions: Node, node: Node) -> Any:
    """What the node's `$ref` names, in a self-contained schema."""
    return definitions[node["$ref"].removeprefix(REF_PREFIX)]


def replace(node: Node, contents: Node) -> None:
    node.clear()
    node.update(contents)


def _escaped(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")
