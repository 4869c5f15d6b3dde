"""What can be told of the values of a self-contained schema. Each answer errs towards allowing more."""

import itertools
import json
from collections.abc import Iterable
from typing import Any

from pdspec.text.schemas.tree import Node, referent

_LISTS = ("anyOf", "oneOf", "allOf")
_ALL_TYPES = {"null", "boolean", "number", "string", "array", "object"}


def alternatives(definitions: Node, schema: Any) -> list[Node]:
    """Nodes of which each of the schema's values matches at least one."""
    found = []
    for node in reachable(definitions, [schema]):
        if "$ref" not in node and not any(node.get(keyword) for keyword in _LISTS):
            found.append(node)
        elif node.keys() & {"const", "enum", "properties"} and node is schema:
            return [node]  # it says more than its parts are likely to
    return found


def reachable(definitions: Node, schemas: Iterable[Any]) -> list[Node]:
    """The schemas, and all those that apply to the same value through references and combinations."""
    seen: dict[int, Node] = {}
    stack = list(schemas)[::-1]
    while stack:
        node = stack.pop()
        if node is True:
            node = {}
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen[id(node)] = node
        if "$ref" in node:
            stack.append(referent(definitions, node))
        for keyword in _LISTS:
            if isinstance(node.get(keyword), list):
                stack += reversed(node[keyword])
    return list(seen.values())


def types(node: Node) -> set[str]:
    """An integer counts as a number."""
    named = node.get("type", _ALL_TYPES)
    if isinstance(named, str):
        named = [named]
    return {"number" if name == "integer" else name for name in named}


def values(definitions: Node, schema: Any) -> dict[str, Any] | None:
    """Each under a key that equal values share, or None unless the schema lists scalars."""
    found = {}
    for node in alternatives(definitions, schema):
        if "const" in node:
            listed = [node["const"]]
        elif "enum" in node:
            listed = node["enum"]
        elif node.get("type") == "boolean":
            listed = [True, False]
        elif node.get("type") == "null":
            listed = [None]
        else:
            return None
        for value in listed:
            if isinstance(value, dict | list):
                return None
            is_whole = isinstance(value, float) and value.is_integer()
            found[json.dumps(int(value) if is_whole else value)] = value
    return found


def are_exclusive(definitions: Node, branches: list[Any]) -> bool:
    """Whether it is plain that no value matches two branches, by their types, their values or a tag."""
    if _differ_in_value(definitions, branches):
        return True
    options = [alternatives(definitions, branch) for branch in branches]
    for kind in _ALL_TYPES:
        rivals = [[node for node in nodes if kind in types(node)] for nodes in options]
        rivals = [nodes for nodes in rivals if nodes]
        if len(rivals) > 1 and not (kind == "object" and _differ_in_a_tag(definitions, rivals)):
            return False
    return True


def _differ_in_value(definitions: Node, schemas: list[Any]) -> bool:
    keys: list[str] = []
    for schema in schemas:
        listed = values(definitions, schema)
        if listed is None:
            return False
        keys += listed
    return len(keys) == len(set(keys))


def _differ_in_a_tag(definitions: Node, rivals: list[list[Node]]) -> bool:
    required = [set(node.get("required", ())) for node in itertools.chain(*rivals)]
    for tag in set.intersection(*required):
        tags = [{"anyOf": [node.get("properties", {}).get(tag, True) for node in nodes]} for nodes in rivals]
        if _differ_in_value(definitions, tags):
            return True
    return False
