"""Brings the keywords of older drafts and of OpenAPI to those of draft 2020-12, and checks their values."""

from collections.abc import Callable
from typing import Any

from pdspec.text.schemas.tree import Node, SchemaError

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


def _list_of(is_member: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_member, value))


_is_schema = _is(dict, bool)
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# What a value must be, the test for that, and the keywords that take such a value.
_SHAPES: list[tuple[str, Callable[[Any], bool], str]] = [
    ("a JSON type or a list of them", lambda value: value in _TYPES or _list_of(_TYPES.__contains__)(value), "type"),
    ("a count", lambda value: type(value) is int and value >= 0, " ".join(_COUNTS) + " minContains maxContains"),
    ("a number", _is(int, float), "minimum maximum exclusiveMinimum exclusiveMaximum"),
    ("a number other than 0", lambda value: _is(int, float)(value) and value != 0, "multipleOf"),
    ("a string", _is(str), "pattern format $ref $dynamicRef $recursiveRef"),
    ("a boolean", _is(bool), "uniqueItems"),
    ("a list", _is(list), "enum"),
    ("a list of strings", _list_of(_is(str)), "required"),
    ("an object", _is(dict), "dependencies dependentRequired dependentSchemas"),
    ("a schema", _is_schema, "not if then else items contains unevaluatedItems"),
    ("a schema", _is_schema, "additionalProperties unevaluatedProperties propertyNames"),
    ("a list of schemas", _list_of(_is_schema), "allOf anyOf oneOf prefixItems"),
    (
        "an object of schemas",
        lambda value: isinstance(value, dict) and all(map(_is_schema, value.values())),
        "properties patternProperties",
    ),
    ("anything", lambda _: True, "const discriminator"),
]
_SHAPE_OF = {keyword: (shape, test) for shape, test, keywords in _SHAPES for keyword in keywords.split()}


def respell(node: Node, where: str) -> None:
    """Unknown keywords go too. They mean nothing, but beside a recursive `$ref` they make llguidance fail."""
    _modernise(node)
    is_nullable = node.get("nullable") is True
    for keyword, value in list(node.items()):
        if keyword not in _SHAPE_OF or (value is None and keyword != "const"):
            del node[keyword]
            continue
        shape, test = _SHAPE_OF[keyword]
        if not test(value):
            raise SchemaError(f"is invalid: {keyword} at {where} must be {shape}")
    if is_nullable and isinstance(node.get("type"), str):
        node["type"] = [node["type"], "null"]


def _modernise(node: Node) -> None:
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        node["items"] = node.get("additionalItems")
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool):
            node[exclusive] = node.pop(bound, None) if node[exclusive] else None
    if isinstance(node.get("required"), bool):  # as OpenAPI marks a parameter
        del node["required"]
    for keyword in _COUNTS:
        count = node.get(keyword)
        if isinstance(count, float) and count.is_integer():
            node[keyword] = int(count)
