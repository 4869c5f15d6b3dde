"""Rewrites the keywords of arrays and objects."""

import copy
import itertools
import json
from typing import Any

from pdspec.text.schemas import patterns, unions, width
from pdspec.text.schemas.document import Document, compile_problem
from pdspec.text.schemas.tree import NEVER, Node

_PROPERTY_COUNTS = ("minProperties", "maxProperties")
# A set is enforced by listing each order of each subset.
_MAX_SET_LISTS = 65  # all those of four values
_MAX_SET_CHARS = 4 << 10


def rewrite_unique_items(document: Document, node: Node, where: str) -> None:
    if not node.pop("uniqueItems", False) or "array" not in unions.types(node) or node.get("maxItems", 2) < 2:
        return
    lists = _lists_without_repeats(document, node)
    if lists is None:
        document.give_up("uniqueItems", where)
    else:
        node["enum"] = lists


def _lists_without_repeats(document: Document, node: Node) -> list[list[Any]] | None:
    values = unions.values(document.definitions, node.get("items", True))
    if values is None or node.get("type") != "array" or node.keys() & {"prefixItems", "enum"}:
        return None
    longest = min(len(values), node.get("maxItems", len(values)))
    lengths = range(node.get("minItems", 0), longest + 1)
    orders = itertools.chain.from_iterable(itertools.permutations(values.values(), length) for length in lengths)
    lists = [list(order) for order in itertools.islice(orders, _MAX_SET_LISTS + 1)]
    if len(lists) > _MAX_SET_LISTS or len(json.dumps(lists)) > _MAX_SET_CHARS:
        return None
    return lists


def rewrite_property_names(document: Document, node: Node, where: str) -> None:
    key = _key_schema(document, node.pop("propertyNames", True))
    if not key:
        return
    value = node.get("additionalProperties", True)
    names = None
    if key.keys() in ({"enum"}, {"const"}):
        names = unions.values(document.definitions, key)
    if "patternProperties" in node:
        document.give_up("propertyNames", where)
    elif names is not None:
        if isinstance(value, dict):  # a copy for each name would grow exponentially with nesting
            value = {"$ref": document.define(value, f"{where}/additionalProperties")}
        listed = node.get("properties", {})
        # pydantic lists the keys of an IntEnum as numbers.
        spelled = [str(name) for name in names.values() if type(name) in (str, int)]
        node["properties"] = {name: listed.get(name, copy.copy(value)) for name in spelled}
        node["additionalProperties"] = False
    elif "properties" not in node and (pattern := _key_pattern(key)):
        node["patternProperties"] = {pattern: value}
        node["additionalProperties"] = False
    else:
        document.give_up("propertyNames", where)


def _key_schema(document: Document, schema: Any) -> Node:
    """Without what holds of any name."""
    if schema is False:
        return NEVER
    nodes = unions.reachable(document.definitions, [schema])
    plain = [node for node in nodes if node.keys() != {"$ref"}]
    key = dict(plain[0]) if plain else dict(NEVER)
    if key.get("type") == "string" or (key.get("type") == "integer" and key.keys() & {"enum", "const"}):
        key.pop("type", None)
    if key.get("format") in patterns.ANNOTATING_FORMATS or "pattern" in key:
        key.pop("format", None)
    return key


def _key_pattern(key: Node) -> str | None:
    """One pattern that llguidance compiles, if that says all."""
    pattern: str | None = None
    if key.keys() == {"pattern"}:
        pattern = key["pattern"]
    elif key.keys() == {"format"}:
        pattern = patterns.FORMAT_PATTERNS.get(key["format"])
    elif key.keys() <= {"minLength", "maxLength"}:
        pattern = rf"^[\s\S]{{{key.get('minLength', 0)},{key.get('maxLength', '')}}}$"
    if pattern is None or compile_problem({"type": "object", "patternProperties": {pattern: True}}):
        return None
    return pattern


def rewrite_object(document: Document, node: Node, where: str) -> None:
    if "patternProperties" in node:
        probe = {"type": "object", "patternProperties": dict.fromkeys(node["patternProperties"], True)}
        if problem := compile_problem(probe):
            document.give_up("patternProperties", where, problem)
            values = [*node.pop("patternProperties").values(), node.get("additionalProperties", True)]
            node["additionalProperties"] = {"anyOf": values}
    if node.keys() & _PROPERTY_COUNTS:
        outline = {"type": "object", "required": node.get("required", [])}
        outline |= {"additionalProperties": node.get("additionalProperties") is not False}
        for keyword in ("properties", "patternProperties"):
            outline[keyword] = dict.fromkeys(node.get(keyword, ()), True)
        counts = {keyword: node[keyword] for keyword in _PROPERTY_COUNTS if keyword in node}
        if "minProperties" in node and width.too_wide(outline | counts, {}):  # too slow even to try
            document.drop(node, "minProperties", where, width.PROBLEM)
        document.keep_what_compiles(node, where, outline, _PROPERTY_COUNTS)
